"""Chooses the optimizer that updates a TT table's parameters in backward.

A sharded table follows the FBGEMM rule that TorchRec would have given the dense table. An unsharded one is stepped by
the class that it was given, as the dense one was. For 8-bit hot rows, a row rule then stands for that optimizer.
"""

import inspect
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
import torchrec.optim
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import Tensor, optim

from flowtt_torchrec import internals
from flowtt_torchrec.modules.fbgemm_options import check_options, gradient_bound
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.ops.decay import share_decay, shrinks
from flowtt_torchrec.ops.member import DecoupledAdagrad
from flowtt_torchrec.ops.row_rules import ROW_RULES

# TorchRec's classes that cannot step, and only name an FBGEMM rule.
_PLACEHOLDERS: dict[type, EmbOptimType] = {
    torchrec.optim.SGD: EmbOptimType.EXACT_SGD,
    torchrec.optim.Adagrad: EmbOptimType.EXACT_ADAGRAD,
    torchrec.optim.Adam: EmbOptimType.ADAM,
    torchrec.optim.LarsSGD: EmbOptimType.LARS_SGD,
    torchrec.optim.LAMB: EmbOptimType.LAMB,
    torchrec.optim.PartialRowWiseLAMB: EmbOptimType.PARTIAL_ROWWISE_LAMB,
    torchrec.optim.PartialRowWiseAdam: EmbOptimType.PARTIAL_ROWWISE_ADAM,
}
# The rule that sharding puts in the place of each class.
_RULES: dict[type, EmbOptimType] = {
    optim.SGD: EmbOptimType.EXACT_SGD,
    optim.Adagrad: EmbOptimType.EXACT_ADAGRAD,
    optim.Adam: EmbOptimType.ADAM,
    torchrec.optim.RowWiseAdagrad: EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    **_PLACEHOLDERS,
}
_FBGEMM_DEFAULTS: dict[str, Any] = {"lr": 0.01, "eps": 1e-8, "weight_decay": 0.0, "betas": (0.9, 0.999)}


class Choice(NamedTuple):
    """An optimizer for some of the parameters of TT tables.

    Attributes:
        kind: its class.
        arguments: those of its constructor. Their weight decay is that of a row.
        decay_factors: how many parameters share a row's weight decay. 0 if the rule has none.
    """

    kind: type[optim.Optimizer]
    arguments: dict[str, Any]
    decay_factors: int

    def build(self, parameters: Iterable[Any]) -> optim.Optimizer:
        """The optimizer of `parameters`, which may be parameter groups."""
        optimizer = self.kind(parameters, **self.arguments)
        share_decay(optimizer, self.decay_factors)
        return optimizer

    def set_hyper_parameters(self, group: dict[str, Any], values: Mapping[str, Any]) -> None:
        """Change a parameter group of this optimizer. `values` have FBGEMM's names."""
        for name in group.keys() & values.keys() - {"weight_decay"}:
            group[name] = values[name]
        if "betas" in group:
            first, second = group["betas"]
            group["betas"] = (values.get("beta1", first), values.get("beta2", second))
        if "weight_decay" in group and "weight_decay" in values and self.decay_factors:
            group["weight_decay"] = values["weight_decay"]


def choose_optimizer(
    name: str, table: TTTable, parameter: Tensor, fused_params: Mapping[str, Any] | None
) -> Choice | None:
    """What updates a parameter of the sharded table `name` in backward, or None if it is to get `.grad`."""
    choice = _choose_like_torchrec(name, table, parameter, fused_params)
    return _by_rows(choice) if choice and _is_packed(table, parameter) else choice


def _choose_like_torchrec(
    name: str, table: TTTable, parameter: Tensor, fused_params: Mapping[str, Any] | None
) -> Choice | None:
    kind, arguments = _tag_of(name, parameter)
    shared = _torch_names(fused_params or {})
    own = _torch_names(arguments)
    factors = _factors(table, parameter)
    check_options(name, shared)
    if kind is None:
        return _like_fbgemm(name, shared.get("optimizer", EmbOptimType.EXACT_SGD), shared, {}, factors)
    # TorchRec writes the rule into the arguments, which dense tables may share with the cores.
    rule = own.pop("optimizer", None)
    if kind not in _RULES:
        filled = {option: value for option, value in _with_betas(shared).items() if option in _FBGEMM_DEFAULTS}
        return _choice(kind, _accepted(kind, filled) | own, factors)
    check_options(name, own, also_known=inspect.signature(kind).parameters)
    if rule is None or kind not in _PLACEHOLDERS:
        rule = _RULES[kind]
    return _like_fbgemm(name, rule, shared, own, factors)


def has_default_optimizer(parameter: Tensor, fused_params: Mapping[str, Any] | None) -> bool:
    """Whether the job has said nothing of how to update `parameter`, which leaves it with FBGEMM's default."""
    named = (fused_params or {}).keys() & {"optimizer", "learning_rate", "lr"}
    return not named and not internals.tagged_arguments(parameter)


def table_options(name: str, table: TTTable, fused_params: Mapping[str, Any] | None) -> dict[str, Any]:
    """FBGEMM's options for the table's lookup: `fused_params`, and over them its in-backward optimizer's arguments."""
    each = [{**(fused_params or {}), **_tag_of(name, parameter)[1]} for parameter in table.parameters()]
    _common_bound(name, each)
    return each[0]


def unsharded_gradient_bound(name: str, table: TTTable) -> float | None:
    """The `max_gradient` of an unsharded table whose in-backward optimizers ask for `gradient_clipping`, or None."""
    tags = chain.from_iterable(map(internals.tagged_arguments, table.parameters()))
    return _common_bound(name, [arguments for kind, arguments in tags if kind in _RULES])


def _common_bound(name: str, each: Iterable[Mapping[str, Any]]) -> float | None:
    bounds = {gradient_bound(name, options) for options in each}
    if len(bounds) > 1:
        raise ValueError(f"table {name!r}: gradient_clipping acts on its output, so all its parameters need the same")
    return next(iter(bounds), None)


def fitted(name: str, table: TTTable, parameter: Tensor) -> None:
    """Make the in-backward optimizers of a parameter of an unsharded table fit it. A second call changes nothing."""
    (optimizers,) = internals.tagged_optimizers([parameter])
    factors = _factors(table, parameter)
    for place, (_, arguments) in enumerate(internals.tagged_arguments(parameter)):
        given = optimizers[place]
        choice = _stand_in(name, type(given), _torch_names(arguments), factors)
        if choice is not None and _is_packed(table, parameter):
            choice = _by_rows(choice)
        elif type(given) in ROW_RULES and _is_packed(table, parameter):
            choice = _row_rule(type(given), given.defaults, factors)
        if choice is not None:
            # Both hold the same group, so a scheduler that already has the given optimizer keeps working.
            optimizers[place] = choice.build(getattr(given, "param_groups", [parameter]))
        else:
            share_decay(given, _choice(type(given), given.defaults, factors).decay_factors)


def _is_packed(table: TTTable, parameter: Tensor) -> bool:
    return bool(table.hot_width) and parameter is table.hot.weight


def _by_rows(choice: Choice) -> Choice:
    """The row rule that stands for `choice`, or `choice` itself if its class has none."""
    if choice.kind not in ROW_RULES:
        return choice
    # The class checks the arguments, and fills in its defaults.
    options = choice.kind([torch.zeros(1, device="cpu")], **choice.arguments).defaults
    return _row_rule(choice.kind, options, choice.decay_factors)


def _row_rule(kind: type, options: dict[str, Any], factors: int) -> Choice:
    if kind is DecoupledAdagrad:
        options = options | {"decoupled_weight_decay": True}
    return Choice(ROW_RULES[kind], options, factors)


def _stand_in(name: str, kind: type, arguments: dict[str, Any], factors: int) -> Choice | None:
    """What steps an unsharded core in place of the class `kind`, or None if that class can."""
    if kind not in _PLACEHOLDERS and kind is not torchrec.optim.RowWiseAdagrad:
        return None
    check_options(name, arguments, also_known=inspect.signature(kind).parameters)
    if kind is torchrec.optim.RowWiseAdagrad:
        # A core has no rows to share an accumulator.
        return _choice(optim.Adagrad, _accepted(optim.Adagrad, arguments), factors)
    choice = _like_fbgemm(name, _PLACEHOLDERS[kind], {}, arguments, factors)
    assert choice is not None
    return choice


def _like_fbgemm(
    name: str, rule: EmbOptimType, shared: Mapping[str, Any], own: Mapping[str, Any], factors: int
) -> Choice | None:
    """FBGEMM's `rule` with its defaults, and with weight decay only where it applies one. `own` wins over `shared`."""
    options = _with_betas({**_FBGEMM_DEFAULTS, **shared, **own})
    if rule == EmbOptimType.NONE:
        return None
    if rule == EmbOptimType.ADAM:
        return _choice(optim.AdamW, _accepted(optim.AdamW, options), factors)
    if rule in (EmbOptimType.SGD, EmbOptimType.EXACT_SGD):
        # FBGEMM's SGD ignores a momentum. These two arguments, which FBGEMM does not take, ask for PyTorch's.
        if not (options.get("nesterov") or options.get("dampening")):
            options.pop("momentum", None)
        return _without_decay(optim.SGD, options)
    if rule == EmbOptimType.EXACT_ADAGRAD:
        return _without_decay(optim.Adagrad, options)
    if rule != EmbOptimType.EXACT_ROWWISE_ADAGRAD:
        raise ValueError(
            f"table {name!r}: FBGEMM's {rule.name} is not available for TT cores. "
            "Give them a torch.optim class with apply_optimizer_in_backward."
        )
    mode = WeightDecayMode(options.get("weight_decay_mode", WeightDecayMode.NONE))
    if mode == WeightDecayMode.NONE:
        return _without_decay(optim.Adagrad, options)
    if mode == WeightDecayMode.L2:
        return _choice(optim.Adagrad, _accepted(optim.Adagrad, options), factors)
    if mode == WeightDecayMode.DECOUPLE:
        return _choice(DecoupledAdagrad, _accepted(optim.Adagrad, options), factors)
    raise ValueError(f"table {name!r}: weight_decay_mode must be NONE, L2 or DECOUPLE for TT cores, got {mode.name}")


def _choice(kind: type[optim.Optimizer], arguments: dict[str, Any], factors: int) -> Choice:
    if shrinks(kind, arguments):
        return Choice(kind, arguments, factors)
    return Choice(kind, arguments, 1)


def _without_decay(kind: type[optim.Optimizer], options: Mapping[str, Any]) -> Choice:
    return Choice(kind, _accepted(kind, options) | {"weight_decay": 0.0}, 0)


def _factors(table: TTTable, parameter: Tensor) -> int:
    """A row is the product of all cores, plus its hot row."""
    if table.hot_rows and parameter is table.hot.weight:
        return 1
    return len(table.cores)


def _tag_of(name: str, parameter: Tensor) -> tuple[type[optim.Optimizer] | None, Mapping[str, Any]]:
    tags = internals.tagged_arguments(parameter)
    if len(tags) > 1:
        raise ValueError(f"table {name!r}: a sharded core takes one in-backward optimizer, got {len(tags)}")
    if tags:
        return tags[0]
    return None, {}


def _torch_names(options: Mapping[str, Any]) -> dict[str, Any]:
    renamed = dict(options)
    if "learning_rate" in renamed:
        renamed["lr"] = renamed.pop("learning_rate")
    return renamed


def _with_betas(options: dict[str, Any]) -> dict[str, Any]:
    """FBGEMM takes the two betas one by one."""
    if "beta1" not in options and "beta2" not in options:
        return options
    first, second = options.get("betas", _FBGEMM_DEFAULTS["betas"])
    return options | {"betas": (options.get("beta1", first), options.get("beta2", second))}


def _accepted(kind: type[optim.Optimizer], options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in inspect.signature(kind).parameters if name in options}
