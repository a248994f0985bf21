"""Chooses a core's in-backward optimizer, by one rule for sharded and unsharded tables, and applies it unsharded."""

import inspect
import weakref
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch.distributed as dist
import torchrec.optim
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import Tensor, nn, optim

from flowtt_torchrec import internals
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.ops.update import CoreUpdate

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


def fit_optimizers(model: nn.Module) -> None:
    """Replace each in-backward optimizer of the model's unsharded cores that cannot step a core."""
    for path, table in model.named_modules():
        for core in table.parameters() if isinstance(table, TTTable) else ():
            _fit_optimizers(path.rpartition(".")[2], core)


def _fit_optimizers(table: str, core: Tensor) -> None:
    (optimizers,) = internals.tagged_optimizers([core])
    for place, (kind, arguments) in enumerate(internals.tagged_arguments(core)):
        if type(old := optimizers[place]) in (*_FBGEMM_NAMES, torchrec.optim.RowWiseAdagrad):
            kind, arguments = _choose(table, kind, arguments, {})
            # Both hold the same group, so a scheduler that already has the old optimizer keeps working.
            optimizers[place] = kind(getattr(old, "param_groups", [core]), **arguments)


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


class _Hook:
    """Stands among PyTorch's handles for the hook by which `update` steps a core, and keeps `update` alive."""

    def __init__(self, owner: "InBackwardUpdate", update: CoreUpdate, index: int) -> None:
        self.owner, self._update, handle = weakref.ref(owner), update, update.hooks[index]
        self.id, self.hooks_dict_ref, self.remove = handle.id, handle.hooks_dict_ref, handle.remove


class InBackwardUpdate:
    """Replaces the hooks that `apply_optimizer_in_backward` puts on each core with one update of all.

    `tables` has the name of each core's table. Pickled models name this class, and make it without arguments.
    """

    def __init__(self, tables: Sequence[str] = ()) -> None:
        self._tables = tables
        self._cores: list[Tensor] = []
        self._hooks_seen = -1
        self._setting: tuple[Any, ...] = ()
        self._optimizers: list[optim.Optimizer] = []
        self._update: CoreUpdate | None = None
        self._untagged: list[Tensor] = []

    def of(self, cores: list[Tensor]) -> CoreUpdate | None:
        """The update that takes the gradient of `cores` from a lookup, or None where it must pass through autograd.

        It must where something else may want it: `DistributedDataParallel`, a hook, or an optimizer outside.
        """
        alone = not (dist.is_initialized() and (dist.get_world_size() > 1 or internals.in_ddp_forward()))
        setting = (alone, cores[0].device, cores[0].dtype, len(cores))
        # This runs on every step, and the optimizers of hundreds of tables take milliseconds to list.
        same = setting == self._setting and all(map(is_, cores, self._cores))
        if not same or self._hooks_seen != internals.hooks_ever_registered():
            if not any(tags := internals.tagged_optimizers(cores)):
                return None
            if not same or list(chain.from_iterable(tags)) != self._optimizers:
                for index, core in enumerate(cores):
                    _fit_optimizers(self._tables[index], core)
                self._take_over(cores, tags, alone and len(set(map(id, cores))) == len(cores))
            self._cores, self._setting, self._optimizers = cores, setting, list(chain.from_iterable(tags))
            self._hooks_seen = internals.hooks_ever_registered()
        update = self._update
        if update is None or update.has_other_hooks() or internals.compiles_autograd():
            return None
        return None if any(core.requires_grad for core in self._untagged) else update

    def _take_over(self, cores: list[Tensor], tags: list[list[optim.Optimizer]], allowed: bool) -> None:
        optimizers = [
            list(own) if allowed and self._may_step(core) else [] for core, own in zip(cores, tags, strict=True)
        ]
        self._update = CoreUpdate(cores, optimizers) if any(optimizers) else None
        self._untagged = [core for core, own in zip(cores, optimizers, strict=True) if not own]
        for index in self._update.hooks if self._update else ():
            handles = internals.optimizer_hooks(cores[index])
            for handle in handles:
                handle.remove()
            handles[:] = [_Hook(self, self._update, index)]  # type: ignore[arg-type]

    def _may_step(self, core: Tensor) -> bool:
        """Whether a hook steps `core` now, other than that of a second collection which shares it."""
        live = [each for each in internals.optimizer_hooks(core) if each.id in (each.hooks_dict_ref() or ())]
        return bool(live) and all(not isinstance(each, _Hook) or each.owner() in (self, None) for each in live)
