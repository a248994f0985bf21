"""What an error advises when the saved tables are not the model's."""

import os
from collections.abc import Container
from typing import Any

from torch import nn

# What the keys of a sharded table's optimizer state start with, after the table's own path.
OPTIMIZER_ENTRIES = "optimizer_state."


def like_advice(folder: str | os.PathLike[str] | None = None) -> str:
    """The sentence that ends such an error. Without `folder`, the tables were saved in a state dict."""
    if folder is None:
        source = "state_dict"
    else:
        source = repr(os.fspath(folder))
    return f"To build the tables that were saved, run this before any sharding: model = compress(model, like={source})"


def is_of_a_table(key: str) -> bool:
    """Whether a key of a state dict belongs to a TT table, or to any table of a collection."""
    return not {"embedding_bags", "embeddings", "cores"}.isdisjoint(key.split("."))


def take_optimizer_entries(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove those of the table at `prefix` from `state`, and return them without the prefix."""
    keys = [key for key in state if key.startswith(prefix + OPTIMIZER_ENTRIES)]
    return {key.removeprefix(prefix): state.pop(key) for key in keys}


def is_optimizer_entry(key: str) -> bool:
    return f".{OPTIMIZER_ENTRIES}cores." in key or f".{OPTIMIZER_ENTRIES}hot." in key


class _KeyWithAdvice(str):
    """A key of a state dict, which is followed by advice when PyTorch formats it into an error.

    Only the outermost `load_state_dict` knows whether it is strict, so a module cannot raise an error of its own for
    a missing key. Callers that pass `strict=False` get a key that is equal to the plain one.
    """

    def __format__(self, specification: str) -> str:
        return f"{super().__format__(specification)} ({self._explanation()}. {like_advice()})"

    def _explanation(self) -> str:
        if self.endswith("weight"):
            return "the table was saved as TT cores, but is dense in the model"
        return "the table was saved dense, but is TT cores in the model; load_dense(model, state_dict) fits them"


def explain_dense_or_tt(_module: nn.Module, keys: Any) -> None:
    """A post hook for `load_state_dict`: adds advice to the first table that is dense on only one of the two sides."""
    if any(isinstance(key, _KeyWithAdvice) for key in keys.missing_keys):
        return
    unexpected = set(keys.unexpected_keys)
    for place, key in enumerate(keys.missing_keys):
        for in_model, saved in ("weight", "cores.0"), ("cores.0", "weight"):
            if f".{key}".endswith(f".{in_model}") and key.removesuffix(in_model) + saved in unexpected:
                keys.missing_keys[place] = _KeyWithAdvice(key)
                return


def check_given_together(keys: Container[str], index_key: str, weight_key: str) -> None:
    """Refuse a state dict that has hot rows without their index, or an index without its rows."""
    if (index_key in keys) != (weight_key in keys):
        raise ValueError(f"{index_key} and {weight_key} belong together, but only one of them is given")
