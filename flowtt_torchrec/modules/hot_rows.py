"""The module that holds a table's hot rows in fp32."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from flowtt_torchrec import internals
from flowtt_torchrec.modules.labels import Labels, averaging_error
from flowtt_torchrec.modules.mismatch import check_given_together, like_advice
from flowtt_torchrec.ops import addends, hot


class HotRows(internals.ModuleWithState):
    """Holds `weight`, an addend for each slot, and `index`, which says which of `table_rows` rows each belongs to.

    The weight knows its index, so that the index follows wherever the weight is copied or averaged (ops/addends.py).
    """

    __jit_unused_properties__ = ("index", "parts")

    def __init__(self, slots: int, dim: int, table_rows: int, device: torch.device | None) -> None:
        super().__init__()
        self.slots = slots
        self.table_rows = table_rows
        self.weight = nn.Parameter(torch.zeros(slots, dim, dtype=torch.float32, device=device))
        # Not a buffer: DDP would send it to the other ranks in every call, and `to_empty` would fill it with noise.
        self.stored_index = torch.zeros(hot.index_words(slots), dtype=torch.int64, device=device)
        self.follow_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.follow_parameters()

    @property
    def index(self) -> Tensor:
        return self.index_beside(self.weight)

    def index_beside(self, weight: Tensor) -> Tensor:
        """It follows the weight to its device, and is empty when it leaves the meta device."""
        index = self.stored_index
        if index.device != weight.device:
            with torch.inference_mode(False):  # Or it could not be changed later.
                if index.is_meta:
                    self.stored_index = torch.zeros_like(index, device=weight.device)
                else:
                    self.stored_index = index.to(weight.device)
        addends.attach(weight, self.stored_index)
        return self.stored_index

    @property
    def parts(self) -> hot.Index:
        return hot.Index.of(self.index, self.slots)

    def stored_tensors(self) -> dict[str, Tensor]:
        """The memory behind each of its entries in a state dict."""
        return {"weight": self.weight.detach(), "index": self.index}

    def held(self) -> tuple[Tensor, Tensor]:
        """The hot rows, and their fp32 addends."""
        rows, slots = self.parts.held()
        return rows, internals.plain(self.weight)[slots].float()

    def keep(self, rows: Tensor, values: Tensor) -> Tensor:
        """Make the distinct `rows` the only hot ones. Returns the addends that they get, which are `values`."""
        hot.fill(self.weight, self.parts, rows, values)
        return values

    def drop(self, rows: Tensor) -> None:
        hot.drop(internals.plain(self.weight), self.parts, rows)

    def follow_parameters(self) -> None:
        index = self.index
        if isinstance(self.weight, addends.HotWeight) and self.weight.is_cpu and self.weight.is_shared():
            index.share_memory_()  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.zero_()
        self.index.zero_()

    def save_state(self, state: dict[str, Any], prefix: str) -> None:
        key = f"{prefix}index"
        state[key] = Labels.of(key, self.index, functools.partial(_check_index, key, self.slots, self.table_rows))

    def load_state(self, state: dict[str, Any], prefix: str, missing: list[str]) -> None:
        key = f"{prefix}index"
        weight_key = f"{prefix}weight"
        check_given_together(state, key, weight_key)
        if key not in state:
            missing.append(key)
            return
        saved = state.pop(key)
        carried = addends.slots_of(state[weight_key])
        if carried is not None:
            state[weight_key] = internals.plain(state[weight_key])
            if carried.is_blended:
                # An average of several state dicts has arranged its addends by this one.
                saved = carried.index
        if saved.is_floating_point():
            raise averaging_error(key)
        _check_index(key, self.slots, self.table_rows, saved)
        if self.weight.is_meta:  # The weight is about to be assigned.
            self.stored_index = saved.clone()
        else:
            self.index.data.copy_(saved)

    def extra_repr(self) -> str:
        return f"{self.slots}, {self.weight.shape[-1]}"


def _check_index(key: str, slots: int, table_rows: int, saved: Tensor) -> None:
    if saved.shape != (hot.index_words(slots),) or saved.dtype != torch.int64:
        raise ValueError(f"{key} is damaged, or is not the index of {slots} hot rows. {like_advice()}")
    if slots and not saved.is_meta and not hot.Index.of(saved.clone(), slots).is_sound(table_rows):
        raise ValueError(f"{key} is damaged, or is an average of several indexes, which names other rows")
