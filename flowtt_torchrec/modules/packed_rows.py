"""The module that holds a table's hot rows in 8 bits."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from flowtt_torchrec import internals
from flowtt_torchrec.modules.labels import Labels, averaging_error
from flowtt_torchrec.modules.mismatch import check_given_together, like_advice
from flowtt_torchrec.ops import hot, next_index, packed, packed_weight
from flowtt_torchrec.ops.addends import slots_of


class PackedRows(internals.ModuleWithState):
    """Holds `codes` and `index`, as ops/packed.py lays them out, for a table of `table_rows` rows.

    The parameter `weight` stands for their values (ops/packed_weight.py). A state dict has the codes under its name.
    Under FSDP the parameter is a sharded working copy, which is rounded into the codes after each step.
    """

    __jit_unused_properties__ = ("index", "parts", "rows")
    saves_parameters = False

    def __init__(self, slots: int, width: int, table_rows: int, device: torch.device | None) -> None:
        super().__init__()
        self.slots = slots
        self.table_rows = table_rows
        # Not buffers: DDP would send them to the other ranks in every call, and `to_empty` would fill them with noise.
        self.stored_index = torch.zeros(packed.index_words(slots), dtype=torch.int64, device=device)
        self.codes = torch.zeros(slots, width, dtype=torch.int8, device=device)
        self.weight = packed_weight.weight_of(self.stored_index, self.codes, torch.float32, requires_grad=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.follow_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, DTensor):
            vars(self)["_sharded_weight"] = value
        super().__setattr__(name, value)

    def sharded_weight(self) -> DTensor | None:
        """The working copy that `fully_shard` has made, which `weight` is not during a call."""
        return vars(self).get("_sharded_weight")

    @property
    def index(self) -> Tensor:
        return self.tensors_beside(self.weight)[0]

    @property
    def rows(self) -> packed.Rows:
        index, codes = self.tensors_beside(self.weight)
        return packed.Rows.of(codes, index)

    @property
    def parts(self) -> packed.Index:
        return self.rows.index

    def index_beside(self, weight: Tensor) -> Tensor:
        """For a lookup, which reads the codes and so must not be given other values in the place of `weight`."""
        index, codes = self.tensors_beside(weight)
        slots = slots_of(weight)
        if (slots is None or slots.codes is not codes) and not internals.is_under_fsdp(self):
            raise RuntimeError(
                f"the weight of 8-bit hot rows has been replaced by a {type(weight).__name__}, as functional_call "
                "does, but a lookup reads only their codes. Copy the values into hot.weight, or use hot_bits=32."
            )
        return index

    def tensors_beside(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The index and the codes. They follow the weight to its device, and are empty when it leaves meta."""
        device = weight.device
        if self.codes.device != device:
            with torch.inference_mode(False):  # Or they could not be changed later.
                move = torch.zeros_like if self.codes.is_meta else Tensor.to
                self.stored_index = move(self.stored_index, device=device)
                self.codes = move(self.codes, device=device)
        if not internals.is_under_fsdp(self):
            packed_weight.attach(weight, self.stored_index, self.codes)
        return self.stored_index, self.codes

    def stored_tensors(self) -> dict[str, Tensor]:
        """The memory behind each of its entries in a state dict."""
        index, codes = self.tensors_beside(self.weight)
        return {"weight": codes, "index": index}

    def held(self) -> tuple[Tensor, Tensor]:
        """The hot rows, and their fp32 addends to the first columns. Those may end with padding."""
        rows, slots = self.parts.held()
        return rows, self.rows.values(slots)

    def keep(self, rows: Tensor, addends: Tensor) -> Tensor:
        """Make the distinct `rows` the only hot ones, as far as they fit. Returns the addends that they get."""
        return self.rows.fill(rows, addends, hot.HALF_LIFE)

    def drop(self, rows: Tensor) -> None:
        self.rows.drop(rows)

    def converted(self, convert: Any, tensor: Tensor) -> Tensor:
        """Only the one value in the weight's own memory is moved or converted."""
        if tensor is not self.weight or not isinstance(tensor, packed_weight.PackedWeight):
            return super().converted(convert, tensor)
        value = internals.plain(tensor)[:1, :1].clone()
        result: Tensor = convert(value)
        if result.is_cpu and result.is_shared():
            for own in self.tensors_beside(tensor):
                own.share_memory_()  # type: ignore[no-untyped-call]
        return packed_weight.stand_in(tensor.shape, result.dtype, result.device)

    def follow_parameters(self) -> None:
        if isinstance(self.weight, DTensor):
            vars(self)["_sharded_weight"] = self.weight
        self.tensors_beside(self.weight)

    def reset_parameters(self) -> None:
        next_index.drop(self.index)
        for tensor in self.tensors_beside(self.weight):
            tensor.zero_()
        if internals.is_under_fsdp(self):
            self.weight.data.zero_()

    def save_state(self, state: dict[str, Any], prefix: str) -> None:
        for name, tensor in self.stored_tensors().items():
            check = functools.partial(_check, f"{prefix}{name}", tensor.shape, tensor.dtype, self.table_rows)
            state.setdefault(f"{prefix}{name}", Labels.of(f"{prefix}{name}", tensor, check))

    def load_state(self, state: dict[str, Any], prefix: str, missing: list[str]) -> None:
        key = f"{prefix}index"
        weight_key = f"{prefix}weight"
        check_given_together(state, key, weight_key)
        if key not in state:
            missing.append(key)
            return
        index = state.pop(key)
        codes = state[weight_key]
        if isinstance(codes, packed_weight.PackedValues):
            codes = codes.slots.codes
        for name, saved, own in (key, index, self.stored_index), (weight_key, codes, self.codes):
            if saved.is_floating_point():
                raise averaging_error(name)
            _check(name, own.shape, own.dtype, self.table_rows, saved)
        if self.weight.is_meta:  # The weight is about to be assigned.
            self.stored_index = internals.plain(index).clone()
            self.codes = internals.plain(codes).clone()
        else:
            next_index.drop(self.index)
            for own, saved in zip(self.tensors_beside(self.weight), (index, codes), strict=True):
                own.data.copy_(saved)
        if internals.is_under_fsdp(self):
            values = packed.Rows.of(self.codes, self.stored_index).values().to(self.weight.dtype)
            state[weight_key] = hot.sharded_like(self.weight, values)
            return
        # PyTorch copies this into the weight, which changes nothing, or puts it in the weight's place.
        state[weight_key] = packed_weight.weight_of(self.stored_index, self.codes, self.weight.dtype, True)

    def extra_repr(self) -> str:
        return f"{self.slots}, {self.codes.shape[-1]}, 8 bits"


def _check(key: str, shape: torch.Size, dtype: torch.dtype, table_rows: int, saved: Tensor) -> None:
    if saved.shape != shape or saved.dtype != dtype:
        raise ValueError(f"{key} is damaged, or does not belong to these 8-bit hot rows. {like_advice()}")
    has_slots = dtype == torch.int64 and len(saved) > packed.COUNTER_WORDS
    if has_slots and not saved.is_meta and not packed.Index.of(saved.contiguous()).is_sound(table_rows):
        raise ValueError(f"{key} is damaged, or is an average of several indexes, which names other rows")
