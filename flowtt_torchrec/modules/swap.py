"""What swapping collections takes in either direction."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import nn
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection

from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection

Model = TypeVar("Model", bound=nn.Module)


def stock_fields(table: EmbeddingBagConfig) -> dict[str, Any]:
    return {field.name: getattr(table, field.name) for field in dataclasses.fields(EmbeddingBagConfig)}


def find_collections(model: nn.Module, kind: type[Model], if_sharded: str) -> list[Model]:
    """The modules of `kind` in an unsharded model. `if_sharded` says what to do instead."""
    if any(isinstance(module, ShardedModule) for module in model.modules()):
        raise ValueError(f"the model is already sharded; {if_sharded}")
    collections = [module for module in model.modules() if isinstance(module, kind)]
    if not collections:
        raise ValueError(f"{type(model).__name__} holds no {kind.__name__}")
    return collections


def refuse_subclasses(collections: Iterable[nn.Module]) -> None:
    for collection in collections:
        if type(collection) not in (EmbeddingBagCollection, TTEmbeddingBagCollection):
            raise ValueError(f"the model holds a {type(collection).__name__}, whose own methods would be lost")


def replace_modules(model: Model, replacements: Mapping[Any, Any]) -> Model:
    """Put each replacement wherever `model` holds its key. Returns `model`, or its own replacement."""
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and module in replacements:
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, replacements[module])
    return replacements.get(model, model)
