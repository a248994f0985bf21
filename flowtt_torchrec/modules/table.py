"""The parameters of one TT table."""

import functools
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from flowtt_torchrec.modules.definition import check_definition, encode_definition
from flowtt_torchrec.modules.order import checked_order
from flowtt_torchrec.tt.shape import TTShape


class TTTable(nn.Module):
    """Holds `cores.<k>`, uninitialized. Its collection fills them and looks up all tables in one call."""

    def __init__(self, shape: TTShape, device: torch.device | None = None, order: Tensor | None = None) -> None:
        super().__init__()
        self.shape = shape
        # Not buffers: materializing a meta model would zero them.
        self.definition = encode_definition(shape, order is not None)
        self.order = None if order is None else order.clone()
        self.cores = nn.ParameterList(
            torch.empty(core, dtype=torch.float32, device=device) for core in shape.core_shapes
        )

    @property
    def order_bytes(self) -> int:
        return 0 if self.order is None else self.order.nbytes

    def order_on(self, device: torch.device) -> Tensor | None:
        """The order, which follows the cores to `device` when they are first used there."""
        if self.order is not None and self.order.device != device:
            if device.type == "meta":
                return self.order.to(device)
            self.order = self.order.to(device)
        return self.order

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A copy, because distributed checkpoints are read into the tensors of a state dict.
        destination[f"{prefix}definition"] = self.definition.clone()
        if self.order is not None:
            destination[f"{prefix}order"] = self.order.to("cpu", copy=True)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *args: Any
    ) -> None:
        if (saved := state_dict.pop(key := f"{prefix}definition", None)) is not None:
            check_definition(key, saved, self.definition)
        if self.order is not None:
            if (saved := state_dict.pop(key := f"{prefix}order", None)) is None:
                missing.append(key)
            else:
                # In place, as captured graphs hold its address; it may have moved under inference mode.
                with torch.inference_mode():
                    self.order.copy_(checked_order(key, saved, self.shape.rows))
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *args)

    def extra_repr(self) -> str:
        shape = self.shape
        ordered = "" if self.order is None else ", ordered"
        return f"{shape.rows}, {shape.dim}, p={shape.p}, q={shape.q}, ranks={shape.ranks}{ordered}"


class TableCores(Sequence[Any]):
    """The cores of some `TTTable`s, in order, as they are during one step.

    Listing those of 788 tables takes as long as grouping their ids. So it is put off until the kernels need more than
    the first core, by when the GPU is busy, and it reads the modules' own dictionaries.
    """

    def __init__(self, bags: nn.ModuleDict, names: list[str]) -> None:
        self._bags: dict[str, Any] = bags._modules
        self._names = names

    def _cores_of(self, names: list[str]) -> list[torch.Tensor]:
        lists = map(itemgetter("cores"), map(attrgetter("_modules"), map(self._bags.__getitem__, names)))
        return list(chain.from_iterable(map(dict.values, map(attrgetter("_parameters"), lists))))

    @functools.cached_property
    def _all(self) -> list[torch.Tensor]:
        return self._cores_of(self._names)

    def __getitem__(self, index: Any) -> Any:
        return self._cores_of(self._names[:1])[0] if index == 0 else self._all[index]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)
