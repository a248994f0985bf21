"""The parameters of one TT table."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import nn

from flowtt_torchrec.modules.definition import check_definition, encode_definition
from flowtt_torchrec.tt.shape import TTShape


class TTTable(nn.Module):
    """Holds `cores.<k>`, uninitialized. Its collection fills them and looks up all tables in one call."""

    def __init__(self, shape: TTShape, device: torch.device | None = None) -> None:
        super().__init__()
        self.shape = shape
        # Not a buffer: materializing a meta model would zero it.
        self.definition = encode_definition(shape)
        self.cores = nn.ParameterList(
            torch.empty(core, dtype=torch.float32, device=device) for core in shape.core_shapes
        )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A copy, because distributed checkpoints are read into the tensors of a state dict.
        destination[f"{prefix}definition"] = self.definition.clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (saved := state_dict.pop(key := f"{prefix}definition", None)) is not None:
            check_definition(key, saved, self.definition)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        shape = self.shape
        return f"{shape.rows}, {shape.dim}, p={shape.p}, q={shape.q}, ranks={shape.ranks}"


def gather_cores(tables: Iterable[Any]) -> list[torch.Tensor]:
    """The cores of `TTTable`s, in order. This runs every step; at 788 tables, attribute access takes milliseconds."""
    lists = map(itemgetter("cores"), map(attrgetter("_modules"), tables))
    return list(chain.from_iterable(map(dict.values, map(attrgetter("_parameters"), lists))))
