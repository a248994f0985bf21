"""Optimizer state by parameter name, in one form whichever optimizer holds it.

The same dense table is updated by FBGEMM under one plan and by `torch.optim` under another, and they name its state
differently. A checkpoint uses FBGEMM's names.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torchrec.optim.fused import FusedOptimizer, FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper

from flowtt_torchrec.distributed.checkpoint.reader import Reader
from flowtt_torchrec.distributed.table import FusedCoreOptimizer, ShardedTTTable
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.internals import fbgemm_steps, set_fbgemm_steps, tagged_optimizers, wrapped_optimizer
from flowtt_torchrec.modules.collection import TTCollection
from flowtt_torchrec.modules.in_backward import fit_optimizers
from flowtt_torchrec.modules.plain_table import PlainTable

_FIRST_MOMENT = "momentum1"
# These classes differ only in their weight decay, and sharding may put one in the place of the other.
_SAME_STATE: dict[str | None, str] = {"AdamW": "Adam", "DecoupledAdagrad": "Adagrad"}


@dataclass
class Slot:
    """The state of one parameter in one optimizer."""

    name: str
    parameter: Any
    optimizer: Optimizer
    is_dense_table: bool
    # Whether it has FBGEMM's default rule, which the job has not asked for, and which has no state.
    is_default: bool

    @property
    def rule(self) -> str:
        """The name of the optimizer's class. Dense tables have none, since the plan picks theirs."""
        return "" if self.is_dense_table else type(self.optimizer).__name__

    def values(self) -> dict[str, Any]:
        """The state under its names in a checkpoint; all but FBGEMM's step count share the optimizer's memory."""
        values = {}
        for kind, value in self.optimizer.state.get(self.parameter, {}).items():
            if self.is_dense_table and kind in ("sum", "exp_avg"):
                kind, value = _FIRST_MOMENT, value.squeeze(1)  # A row-wise sum is a column.
            if value is not None:
                values[kind.rpartition(".")[2]] = value  # FBGEMM puts the table's name first.
        steps = fbgemm_steps(self.optimizer)
        if steps is not None:
            values["step"] = torch.tensor(steps, dtype=torch.float64, device="cpu")
        return values

    def targets(self, reader: Reader, rule: str | None, saved: dict[str, str]) -> dict[str, Any]:
        """What to read into, by key, given the checkpoint's `rule` and its key for each kind of state."""
        if self.is_default:
            return {}
        values = self.values()
        if not self.is_dense_table and rule is None and not self.parameter.requires_grad:
            return {}  # The first release gave a frozen core no optimizer.
        if not self.is_dense_table and _SAME_STATE.get(rule, rule) != _SAME_STATE.get(self.rule, self.rule):
            raise self._mismatch(rule or "no optimizer", self.rule)
        if not values and not isinstance(self.optimizer, FusedOptimizer):
            # Most optimizers make their state in the first step.
            return {key: self._new_state(reader, kind, key) for kind, key in saved.items()}
        if self.is_dense_table and not saved and self._starts_without_state():
            return {}
        # Some rules have a step count only in torch.optim, and older checkpoints lack FBGEMM's.
        if self.is_dense_table and (values.keys() ^ saved.keys()) - {"step"}:
            raise self._mismatch(f"the optimizer state {sorted(saved)}", str(sorted(values)))
        return {saved[kind]: value for kind, value in values.items() if kind in saved}

    def adopt(self, loaded: dict[str, Any]) -> None:
        """Take those of the loaded values, by kind, that were not read in place."""
        if fbgemm_steps(self.optimizer) is not None:
            if "step" in loaded:
                set_fbgemm_steps(self.optimizer, int(loaded["step"]))
            return
        present = self.values()
        new = {kind: value for kind, value in loaded.items() if present.get(kind) is not value}
        if self.is_dense_table and present:
            return
        if self.is_dense_table and _FIRST_MOMENT in new:
            new["exp_avg" if "exp_avg_sq" in new else "sum"] = new.pop(_FIRST_MOMENT)
            new["step"] = torch.tensor(float(new.get("step", 0)), device=self._device_of("step"))
        if new:
            self.optimizer.state.setdefault(self.parameter, {}).update(new)

    def drop_unsaved(self, rule: str | None, saved: Collection[str]) -> None:
        """Drop the kinds of state that have come into being since the save, as most do in the first step."""
        if self.is_dense_table:
            is_comparable = not saved and self._starts_without_state()
        else:
            is_comparable = rule is not None and not isinstance(self.optimizer, FusedOptimizer)
        if not is_comparable:
            return
        state = self.optimizer.state.get(self.parameter, {})
        for kind in list(state):
            if kind.rpartition(".")[2] not in saved:
                del state[kind]

    def _new_state(self, reader: Reader, kind: str, key: str) -> Any:
        """Under FSDP, a state with an entry for each weight is split over the ranks as the parameter is."""
        if isinstance(self.parameter, DTensor) and reader.size(key) == tuple(self.parameter.shape):
            return torch.zeros_like(self.parameter)
        return reader.empty(key, self._device_of(kind))

    def _starts_without_state(self) -> bool:
        """Of a dense table. FBGEMM and the Adagrads make its state when they are built."""
        state = self.optimizer.state.get(self.parameter, {})
        return not isinstance(self.optimizer, FusedOptimizer) and "sum" not in state

    def _device_of(self, kind: str) -> torch.device:
        on_device = any(group.get("fused") or group.get("capturable") for group in self.optimizer.param_groups)
        return self.parameter.device if kind != "step" or on_device else torch.device("cpu")

    def _mismatch(self, saved: str, current: str) -> InputError:
        return InputError(
            f"{self.name} was saved with {saved}, but now has {current}. "
            "To load only the weights, pass optimizer_state=False."
        )


def find_slots(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[Slot]:
    """This rank's slots in the model's fused and in-backward optimizers, and in `optimizers`."""
    for module in model.modules():
        # After a call without a backward pass, FSDP may still show other parameters than the optimizers hold.
        if isinstance(module, FSDPModule):
            module.reshard()
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    elsewhere = [table for table in model.modules() if isinstance(table, ShardedTTTable) and not table.is_local]
    stand_ins = {id(core) for table in elsewhere for core in table.parameters()}
    bare = {id(table.cores[0]) for table in model.modules() if isinstance(table, PlainTable) and not table.collection()}
    first_cores = [name for key, name in names.items() if name.endswith(".cores.0") and key not in bare]
    with_cores = {name.rsplit(".", 3)[0] for name in first_cores}
    slots: dict[int, Slot] = {}
    fit_optimizers(model)
    tagged = [each for own in tagged_optimizers(model.parameters()) for each in own]
    others = [("", each) for each in (*tagged, *optimizers) if not isinstance(each, FusedOptimizer)]
    fused = list(_fused_optimizers(model, ""))
    defaults = {id(core) for _, optimizer in fused for core in _cores_under_the_default_rule(optimizer)}
    for prefix, optimizer in (*fused, *others):
        for key, parameter, holder in _holders(optimizer, prefix):
            is_placeholder = id(parameter) in stand_ins or (id(parameter) in names and parameter.numel() == 0)
            if id(parameter) in slots or is_placeholder:
                continue
            name = names.get(id(parameter), key)
            if not name:
                raise ValueError(f"{type(holder).__name__} holds a parameter that is not in the model")
            slots[id(parameter)] = Slot(
                name, parameter, holder, _is_dense_table(name, with_cores), id(parameter) in defaults
            )
    return list(slots.values())


def _cores_under_the_default_rule(optimizer: Optimizer) -> Iterator[Any]:
    if isinstance(optimizer, CombinedOptimizer):
        for _, part in optimizer.optimizers:
            yield from _cores_under_the_default_rule(part)
    elif isinstance(optimizer, FusedCoreOptimizer):
        yield from optimizer.unnamed.intersection(optimizer.holders)


def _is_dense_table(name: str, with_cores: set[str]) -> bool:
    """Among sequence tables, only those beside a TT table count: the others' state has always had its own names."""
    *path, kind = name.split(".")
    return kind == "weight" and (path[-2:-1] == ["embedding_bags"] or ".".join(path[:-1]) in with_cores)


def _fused_optimizers(module: nn.Module, path: str) -> Iterator[tuple[str, Optimizer]]:
    if isinstance(module, FusedOptimizerModule) and not isinstance(module, TTCollection):
        yield path, module.fused_optimizer
    else:
        for name, child in module.named_children():
            yield from _fused_optimizers(child, _join(path, name))


def _holders(optimizer: Optimizer, prefix: str) -> Iterator[tuple[str, Any, Optimizer]]:
    """Each parameter with its key, if it has one, and the optimizers that hold it, the innermost first."""
    if isinstance(optimizer, CombinedOptimizer):
        for key, part in optimizer.optimizers:
            yield from _holders(part, _join(prefix, key))
    elif isinstance(optimizer, KeyedOptimizer):
        if isinstance(optimizer, OptimizerWrapper):
            # A wrapper's own parameters, such as the warm-up counter, can show up among the wrapped one's.
            held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            yield from (each for each in _holders(wrapped_optimizer(optimizer), prefix) if id(each[1]) in held)
        for key, parameter in optimizer.params.items():
            holder = wrapped_optimizer(optimizer) if isinstance(optimizer, KeyedOptimizerWrapper) else optimizer
            if isinstance(optimizer, FusedCoreOptimizer):
                holder = optimizer.holders[parameter]
            yield _join(prefix, key), parameter, holder
    else:
        yield from (("", parameter, optimizer) for group in optimizer.param_groups for parameter in group["params"])


def _join(prefix: str, name: str) -> str:
    return ".".join(filter(None, (prefix, name)))
