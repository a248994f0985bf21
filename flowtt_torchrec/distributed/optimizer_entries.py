"""The optimizer state of a sharded TT table, as further entries of its state dict.

An in-backward optimizer is no part of the job's own, so many jobs never save its state, and resume without it.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from flowtt_torchrec import internals
from flowtt_torchrec.modules.mismatch import OPTIMIZER_ENTRIES
from flowtt_torchrec.ops.row_rules import RowRule


class Form(NamedTuple):
    size: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool

    def empty(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu" if self.is_cpu else "meta")


class OptimizerEntries:
    """Their keys are `optimizer_state.<parameter>.<kind>`, such as `optimizer_state.cores.0.sum`.

    Args:
        holders: the optimizer of each parameter that this rank steps in backward.

    Attributes:
        forms: of each entry. A rank that does not own the table must be given the owner's.
    """

    def __init__(self, name: str, table: nn.Module, holders: Mapping[Tensor, optim.Optimizer]) -> None:
        self._name = name
        self._parameters = dict(table.named_parameters())
        self._holders = holders
        self.forms = {key: Form(tuple(each.shape), each.dtype, each.is_cpu) for key, each in self.tensors().items()}
        late = [holders[each] for each in self._parameters.values() if each in holders and self._is_late(each)]
        if late:
            warnings.warn(
                f"table {name!r}: {type(late[0]).__name__} makes its state in the first step, so the model's state "
                "dict leaves it out. save_checkpoint keeps it",
                stacklevel=2,
            )

    def tensors(self) -> dict[str, Tensor]:
        """This rank's, on the optimizer's own memory. A shard needs a dimension, so a single number gets one."""
        tensors = {}
        for name, parameter in self._parameters.items():
            for kind, value in self._state_of(parameter).items():
                if isinstance(value, Tensor):
                    tensors[f"{OPTIMIZER_ENTRIES}{name}.{kind}"] = torch.atleast_1d(internals.plain(value))
        return tensors

    def fits(self, given: Mapping[str, Any]) -> bool:
        """Whether `given` is the state of the same optimizer. It warns if that is the state of another."""
        sizes = {key: tuple(value.size()) for key, value in given.items()}
        is_alike = sizes == {key: form.size for key, form in self.forms.items()}
        if given and not is_alike:
            message = f"table {self._name!r}: the state dict has the state of another optimizer, which is not loaded"
            warnings.warn(message, stacklevel=2)
        return is_alike

    def _state_of(self, parameter: Tensor) -> Mapping[str, Any]:
        holder = self._holders.get(parameter)
        return {} if holder is None else holder.state.get(parameter, {})

    def _is_late(self, parameter: Tensor) -> bool:
        """Whether its optimizer will have state, but has none yet."""
        holder = self._holders[parameter]
        if self._state_of(parameter) or isinstance(holder, RowRule):
            return False
        return not isinstance(holder, optim.SGD) or bool(holder.defaults["momentum"])
