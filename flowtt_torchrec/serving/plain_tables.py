"""The TT embeddings outside any collection. A frozen model calls them as they are, and stores their state dicts."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from flowtt_torchrec import internals
from flowtt_torchrec.modules.collection import TTCollection, tables_of
from flowtt_torchrec.modules.table import TTTable

# The children of a table whose tensors only its state dict gives in full.
_PARTS = ("cores", "hot")


def plain_tables(model: nn.Module) -> dict[str, TTTable]:
    """By their paths."""
    collections = [module for module in model.modules() if isinstance(module, TTCollection)]
    held = {table for collection in collections for table in tables_of(collection).values()}
    return {path: each for path, each in model.named_modules() if isinstance(each, TTTable) and each not in held}


def parts_of(table: TTTable) -> list[nn.Module]:
    return [child for name, child in table.named_children() if name in _PARTS]


def stored_state(model: nn.Module) -> dict[str, Tensor]:
    """The entries of those parts, with each table's definition and order."""
    state = {}
    for path, table in plain_tables(model).items():
        for key, value in table.state_dict().items():
            if key.partition(".")[0] in (*_PARTS, "definition", "order"):
                state[f"{path}.{key}"] = internals.plain(value)
    return state


def restore_state(model: nn.Module, saved: Mapping[str, Tensor], device: torch.device) -> None:
    """Load what `stored_state` gave. The tables may be on the meta device."""
    keys = list(stored_state(model))
    for path, table in plain_tables(model).items():
        for part in parts_of(table):
            part.to_empty(device=device)
        own = {key.removeprefix(f"{path}."): saved[key] for key in keys if key.startswith(f"{path}.")}
        table.load_state_dict(own, strict=False)
