"""The module that holds a table's hot rows, and the rule for which calls may change them."""

from typing import Any

import torch
from torch import Tensor, nn

from flowtt_torchrec import internals
from flowtt_torchrec.ops import hot


class HotRows(internals.ModuleWithState):
    """Holds `weight`, an addend for each slot, and `index`, which says which of `table_rows` rows each belongs to."""

    __jit_unused_properties__ = ("index", "parts")

    def __init__(self, slots: int, dim: int, table_rows: int, device: torch.device | None) -> None:
        super().__init__()
        self.slots, self.table_rows = slots, table_rows
        self.weight = nn.Parameter(torch.zeros(slots, dim, dtype=torch.float32, device=device))
        # Not a buffer: DDP would send it to the other ranks, and `to_empty` would fill it with noise.
        self.stored_index = torch.zeros(hot.index_words(slots), dtype=torch.int64, device=device)

    @property
    def index(self) -> Tensor:
        return self.index_beside(self.weight)

    def index_beside(self, weight: Tensor) -> Tensor:
        """It follows the weight to its device, and is empty when it leaves the meta device."""
        if self.stored_index.device != (device := weight.device):
            with torch.inference_mode(False):  # Or it could not be changed later.
                index = self.stored_index
                self.stored_index = torch.zeros_like(index, device=device) if index.is_meta else index.to(device)
        return self.stored_index

    @property
    def parts(self) -> hot.Index:
        return hot.Index.of(self.index, self.slots)

    def follow_parameters(self) -> None:
        _ = self.index

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.zero_()
        self.index.zero_()

    def save_state(self, state: dict[str, Any], prefix: str) -> None:
        state[f"{prefix}index"] = self.index

    def load_state(self, state: dict[str, Any], prefix: str, missing: list[str]) -> None:
        saved = state.pop(key := f"{prefix}index", None)
        if (saved is None) != (f"{prefix}weight" not in state):
            raise ValueError(f"{key} and {prefix}weight belong together, but only one of them is given")
        if saved is None:
            missing.append(key)
            return
        fits, is_void = (
            (saved.shape, saved.dtype) == (self.stored_index.shape, torch.int64),
            saved.is_meta or not self.slots,
        )
        if not fits or not (is_void or hot.Index.of(saved.clone(), self.slots).is_sound(self.table_rows)):
            raise ValueError(f"{key} is damaged, or is not the index of {self.slots} hot rows")
        if self.weight.is_meta:  # The weight is about to be assigned.
            self.stored_index = saved.clone()
        else:
            self.index.data.copy_(saved)

    def extra_repr(self) -> str:
        return f"{self.slots}, {self.weight.shape[-1]}"


class UpkeepRule:
    """Says which calls get an upkeep: those that train, and once for each batch."""

    def __init__(self) -> None:
        self._counted = False

    def is_due(self) -> bool:
        # Activation checkpointing repeats a call in backward. The first one had gradients, unless it is reentrant.
        repeats = internals.backward_pass_id() >= 0
        if not repeats:
            self._counted = torch.is_grad_enabled()
        return torch.is_grad_enabled() and not (repeats and self._counted)
