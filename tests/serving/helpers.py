import numpy as np
import torch
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

from flowtt_torchrec import TTEmbeddingBagCollection
from flowtt_torchrec.ops.cuda.graph import Capacity
from flowtt_torchrec.serving.collection import FrozenCollection
from flowtt_torchrec.serving.tables import CACHED, Engine, Form
from tests.modules.helpers import tt

KEYS = ("unused", "item", "country", "friend", "user")
ROWS = 3000


def trained(weighted=False, **options):
    """One family, with an order and padded columns; dense tables of two widths; shared keys and shared tables."""
    pooling = PoolingType.SUM if weighted else PoolingType.MEAN
    tables = [
        tt("user", ROWS, 16, ["user", "friend"], tt_order=torch.randperm(ROWS)),
        EmbeddingBagConfig(ROWS, 8, "country", feature_names=["country", "user"], pooling=pooling),
        tt("item", ROWS + 500, 12, ["item", "friend"], tt_q_shapes=(2, 2, 4), pooling=pooling),
        EmbeddingBagConfig(ROWS, 136, "wide", feature_names=["item"]),
    ]
    return TTEmbeddingBagCollection(tables, weighted, **options)


def requests(count=1, size=6, longest=4, weighted=False, hot=0, dtype=torch.int64):
    """Most ids lie just above `hot`."""
    batches = []
    for _ in range(count):
        lengths = torch.randint(longest + 1, (len(KEYS) * size,), dtype=torch.int32)
        ids = ((torch.rand(int(lengths.sum())) ** 6 * ROWS).long() + hot) % ROWS
        batches.append(
            KeyedJaggedTensor(list(KEYS), ids.to(dtype), torch.rand(len(ids)) if weighted else None, lengths)
        )
    return batches


def in_forms(model, device, kinds, dtype=torch.float32, graph=None, cached=np.r_[0:ROWS:3], keys=KEYS):
    """`model` with the given form for each table. `graph` is the batch size and the ids of a graph."""
    frozen = FrozenCollection(model, device, dtype)
    forms = [Form(kind, cached if kind == CACHED else None) for kind in kinds]
    stored = [frozen.tables.build(table, form) for table, form in enumerate(forms)]
    keys = tuple(keys.index(name) for table in model.embedding_bag_configs() for name in table.feature_names)
    frozen.engine = Engine(frozen.tables, forms, stored, graph and Capacity(*graph, keys, model.is_weighted()))
    return frozen


def assert_same_output(served, model, features, device, tolerance=1e-5):
    """Feature by feature, so that a small table's error cannot hide behind a large one's values."""
    with torch.no_grad():
        actual, expected = served(features.to(device)), model(features)
    assert (actual.keys(), actual.length_per_key()) == (expected.keys(), expected.length_per_key())
    assert actual.values().device == device
    for key in expected.keys():  # noqa: SIM118
        assert (actual[key].cpu() - expected[key]).norm() <= tolerance * expected[key].norm(), key
