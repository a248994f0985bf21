"""Chooses the optimizer that updates a core in backward, by one rule for sharded and unsharded tables."""

import inspect
from collections.abc import Mapping
from typing import Any

import torchrec.optim
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import Tensor, optim

from flowtt_torchrec import internals

Choice = tuple[type[optim.Optimizer], dict[str, Any]]

# TorchRec's classes that only name an FBGEMM optimizer.
_FBGEMM_NAMES = {
    torchrec.optim.SGD: EmbOptimType.EXACT_SGD,
    torchrec.optim.Adagrad: EmbOptimType.EXACT_ADAGRAD,
    torchrec.optim.Adam: EmbOptimType.ADAM,
    torchrec.optim.LarsSGD: EmbOptimType.LARS_SGD,
    torchrec.optim.LAMB: EmbOptimType.LAMB,
    torchrec.optim.PartialRowWiseLAMB: EmbOptimType.PARTIAL_ROWWISE_LAMB,
    torchrec.optim.PartialRowWiseAdam: EmbOptimType.PARTIAL_ROWWISE_ADAM,
}
_FBGEMM_DEFAULTS = {"lr": 0.01, "eps": 1e-8, "weight_decay": 0.0, "betas": (0.9, 0.999)}
# FBGEMM options that change the update and have no counterpart for cores.
_UNSUPPORTED = (
    "gradient_clipping",
    "max_norm",
    "global_weight_decay",
    "counter_based_regularization",
    "cowclip_regularization",
)


def choose_optimizer(table: str, core: Tensor, fused_params: Mapping[str, Any] | None) -> Choice | None:
    """The class and arguments that update a sharded `core` in backward, or None if it is to get `.grad`."""
    tags = internals.tagged_arguments(core)
    if len(tags) > 1:
        raise ValueError(f"table {table!r}: a sharded core takes one in-backward optimizer, got {len(tags)}")
    if tags:
        return _choose(table, *tags[0], fused_params or {})
    return _choose(table, None, {}, fused_params) if fused_params and names_optimizer(fused_params) else None


def names_optimizer(fused_params: Mapping[str, Any]) -> bool:
    return not fused_params.keys().isdisjoint(("optimizer", "learning_rate", "lr"))


def stand_in(table: str, kind: type[optim.Optimizer], arguments: Mapping[str, Any]) -> Choice | None:
    """What updates an unsharded core in place of the in-backward optimizer `kind`, or None if `kind` can."""
    if kind in (*_FBGEMM_NAMES, torchrec.optim.RowWiseAdagrad):
        return _choose(table, kind, arguments, {})
    return None


def _choose(
    table: str, kind: type[optim.Optimizer] | None, arguments: Mapping[str, Any], fused_params: Mapping[str, Any]
) -> Choice:
    """The rule: `kind` and `arguments` come from `apply_optimizer_in_backward`, and win over `fused_params`."""
    shared, own = _torch_names(fused_params), _torch_names(arguments)
    options = shared | own
    for option in _UNSUPPORTED:
        if options.get(option):
            raise ValueError(f"table {table!r}: the FBGEMM option {option!r} is not available for TT cores")
    if options.get("weight_decay_mode", WeightDecayMode.NONE) not in (WeightDecayMode.NONE, WeightDecayMode.L2):
        raise ValueError(f"table {table!r}: weight_decay_mode must be NONE or L2 for TT cores")
    if kind is None:
        return _like_fbgemm(table, options.get("optimizer", EmbOptimType.EXACT_SGD), options)
    if kind in _FBGEMM_NAMES:
        return _like_fbgemm(table, _FBGEMM_NAMES[kind], options)
    if kind is torchrec.optim.RowWiseAdagrad:
        # A core has no rows to share an accumulator.
        return optim.Adagrad, _accepted(optim.Adagrad, options)
    # TorchRec adds "optimizer" to the arguments, which dense tables may share with the cores.
    own.pop("optimizer", None)
    return kind, _accepted(kind, {k: v for k, v in shared.items() if k in _FBGEMM_DEFAULTS}) | own


def _torch_names(options: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {"lr" if name == "learning_rate" else name: value for name, value in options.items()}
    if "beta1" in renamed or "beta2" in renamed:
        renamed["betas"] = (renamed.pop("beta1", 0.9), renamed.pop("beta2", 0.999))
    return renamed


def _accepted(optimizer: type[optim.Optimizer], options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in inspect.signature(optimizer).parameters if name in options}


def _like_fbgemm(table: str, kind: EmbOptimType, options: Mapping[str, Any]) -> Choice:
    """The update rule of FBGEMM's optimizer `kind`: its defaults, and weight decay only where it applies one."""
    values = {name: options.get(name, default) for name, default in _FBGEMM_DEFAULTS.items()}
    if kind in (EmbOptimType.SGD, EmbOptimType.EXACT_SGD):
        return optim.SGD, {"lr": values["lr"]}
    if kind == EmbOptimType.ADAM:
        return optim.AdamW, values
    if kind in (EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD):
        decays = kind == EmbOptimType.EXACT_ROWWISE_ADAGRAD and options.get("weight_decay_mode") == WeightDecayMode.L2
        return optim.Adagrad, _accepted(optim.Adagrad, values if decays else values | {"weight_decay": 0.0})
    raise ValueError(
        f"table {table!r}: FBGEMM's {kind.name} is not available for TT cores. "
        "Give them a torch.optim class with apply_optimizer_in_backward."
    )
