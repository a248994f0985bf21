"""Turns a model's TT tables back into dense tables in stock collections."""

import torch
from torch import nn
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection

from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection
from flowtt_torchrec.modules.swap import Model, find_collections, refuse_subclasses, replace_modules, stock_fields
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.tt.rebuild import rebuild


def decompress(model: Model) -> Model:
    """Replace every `TTEmbeddingBagCollection` in `model` with a stock one of equal output, and return the model.

    Each table is rebuilt on the device of its cores; dense tables keep their parameters.
    `model` is changed in place, unless it is itself a collection. On an error it is left as it was.
    """
    advice = "load its checkpoint into an unsharded model, and decompress that"
    collections = find_collections(model, TTEmbeddingBagCollection, advice)
    refuse_subclasses(collections)
    return replace_modules(model, {collection: _stock(collection) for collection in collections})


def _stock(collection: TTEmbeddingBagCollection) -> EmbeddingBagCollection:
    configs = [EmbeddingBagConfig(**stock_fields(table)) for table in collection.embedding_bag_configs()]
    stock = EmbeddingBagCollection(configs, collection.is_weighted(), torch.device("meta"))
    for name, table in collection.embedding_bags.items():
        if isinstance(table, TTTable):
            trains = any(core.requires_grad for core in table.cores)
            rows = rebuild(list(table.cores), table.shape, table.order)
            stock.embedding_bags[name].weight = nn.Parameter(rows, trains)
        else:
            stock.embedding_bags[name] = table
    # TorchRec remembers the device that it was built on, and copies no weights when it shards a meta collection.
    stock._device = collection.device
    return stock.train(collection.training)
