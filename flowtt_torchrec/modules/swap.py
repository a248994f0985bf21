"""What swapping collections takes in either direction."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn
from torchrec.modules.embedding_configs import EmbeddingBagConfig

Model = TypeVar("Model", bound=nn.Module)


def stock_fields(table: EmbeddingBagConfig) -> dict[str, Any]:
    return {field.name: getattr(table, field.name) for field in dataclasses.fields(EmbeddingBagConfig)}


def replace_modules(model: Model, replacements: Mapping[Any, Any]) -> Model:
    """Put each replacement wherever `model` holds its key. Returns `model`, or its own replacement."""
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and module in replacements:
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, replacements[module])
    return replacements.get(model, model)
