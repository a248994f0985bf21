import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

from flowtt_torchrec import TTEmbeddingBagConfig
from tests.reference import rows_of


def tt(name, rows, dim, features, ranks=8, **more):
    more = {"weight_init_min": -1.0, "weight_init_max": 1.0, **more}
    return TTEmbeddingBagConfig(rows, dim, name, feature_names=features, tt_ranks=ranks, **more)


def mixed_tables(pooling=PoolingType.MEAN):
    """Two shapes of TT table around a dense one; two features per table and two tables per feature."""
    return [
        tt("user", 500, 16, ["user", "friend"]),
        EmbeddingBagConfig(200, 8, "country", feature_names=["country", "user"]),
        tt("item", 300, 12, ["item", "friend"], ranks=(4, 6), pooling=pooling),
    ]


def random_features(device, keys=("unused", "item", "country", "friend", "user"), size=6, weighted=False, rows=200):
    lengths = torch.randint(4, (len(keys) * size,), dtype=torch.int32)
    values = torch.randint(rows, (int(lengths.sum()),))
    weights = torch.rand(len(values)) if weighted else None
    return KeyedJaggedTensor(list(keys), values, weights, lengths).to(device)


def stock_twin(collection):
    """A stock collection on the CPU that holds the rebuilt tables."""
    configs = [
        EmbeddingBagConfig(t.num_embeddings, t.embedding_dim, t.name, feature_names=t.feature_names, pooling=t.pooling)
        for t in collection.embedding_bag_configs()
    ]
    twin = EmbeddingBagCollection(configs, collection.is_weighted())
    for config in configs:
        bag = collection.embedding_bags[config.name]
        if hasattr(bag, "cores"):
            weight = rows_of([core.cpu() for core in bag.cores], torch.arange(config.num_embeddings))
        else:
            weight = bag.weight
        twin.embedding_bags[config.name].weight.data.copy_(weight.detach()[:, : config.embedding_dim])
    return twin
