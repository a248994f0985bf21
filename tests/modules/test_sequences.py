"""`TTEmbeddingCollection` beside the stock class."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as in_backward
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)

from flowtt_torchrec import (
    TTEmbeddingBagCollection,
    TTEmbeddingBagConfig,
    TTEmbeddingCollection,
    TTEmbeddingConfig,
    compress,
    decompress,
    prepare_for_inference,
)
from flowtt_torchrec.serving.collection import FrozenCollection
from flowtt_torchrec.serving.tables import CACHED, DENSE, HOST, TT, Engine, Form
from tests.modules.helpers import random_features
from tests.reference import assert_close, hashed, rows_of


def tt(name, rows, features, dim=16, **more):
    more = {"weight_init_min": -1.0, "weight_init_max": 1.0, "tt_ranks": 8, **more}
    return TTEmbeddingConfig(rows, dim, name, feature_names=features, **more)


def mixed(dim=16, **user):
    return [
        tt("user", 500, ["user", "friend"], dim, **user),
        EmbeddingConfig(200, dim, "country", feature_names=["country", "user"]),
        tt("item", 300, ["item", "friend"], dim, tt_order=torch.randperm(300)),
    ]


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for key, right in expected.items():
        own = actual[key]
        assert own.values().dtype == right.values().dtype and own.values().is_contiguous()
        assert_close(own.values(), right.values())
        assert torch.equal(own.lengths().cpu(), right.lengths()) and torch.equal(own.offsets().cpu(), right.offsets())
        assert (own.weights_or_none() is None) == (right.weights_or_none() is None)
        assert own.weights_or_none() is None or torch.equal(own.weights().cpu(), right.weights())


def loss(collection, features):
    return sum(each.values().sin().sum() * (1 + place) for place, each in enumerate(collection(features).values()))


@pytest.mark.parametrize(("dim", "need_indices"), [(16, False), (14, True)])
def test_the_output_is_the_stock_one(device, dim, need_indices):
    collection = TTEmbeddingCollection(mixed(dim), device, need_indices)
    stock, features = decompress(copy.deepcopy(collection).cpu()), random_features("cpu")
    assert type(stock) is EmbeddingCollection and isinstance(collection, EmbeddingCollection)
    assert_same(collection(features.to(device)), stock(features))
    assert "embeddings.item.cores.2" in collection.state_dict()


@pytest.mark.parametrize("keys", [("item",), ("item", "user"), ("user", "item")])
def test_gradients_and_the_in_backward_update(device, keys):
    plain = TTEmbeddingCollection([tt(key, 300, [key]) for key in sorted(keys)], device)
    fused, exact = copy.deepcopy(plain), copy.deepcopy(plain).cpu().double()
    features = random_features(device, keys)
    in_backward(torch.optim.SGD, fused.parameters(), {"lr": 0.5})
    loss(plain, features).backward()
    loss(fused, features).backward()
    ids = features.to(torch.device("cpu"))
    rows = (rows_of(list(exact.embeddings[key].cores), ids[key].values()) for key in sorted(keys))
    sum(each.sin().sum() * (1 + place) for place, each in enumerate(rows)).backward()
    for core, stepped, right in zip(plain.parameters(), fused.parameters(), exact.parameters(), strict=True):
        assert_close(core.grad, right.grad)
        assert_close(stepped, right - 0.5 * right.grad)


@pytest.mark.parametrize(
    "features",
    [
        KeyedJaggedTensor(["a", "b"], torch.arange(0), lengths=torch.zeros(4).int()),
        KeyedJaggedTensor(["b", "a"], torch.arange(5).int(), offsets=torch.tensor([0, 0, 0, 2, 5])),
        KeyedJaggedTensor(
            ["a", "b"], torch.arange(6), lengths=torch.tensor([1, 2, 3]), stride_per_key_per_rank=[[1], [2]]
        ),
    ],
    ids=["no ids", "an empty key", "variable batches"],
)
def test_unusual_batches(device, features):
    collection = TTEmbeddingCollection([tt("item", 300, ["a", "b"])], device)
    assert_same(collection(features.to(device)), decompress(copy.deepcopy(collection).cpu())(features))


def test_bad_input_gets_the_errors_of_pooled_tables():
    collection = TTEmbeddingCollection([tt("item", 300, ["a"])])
    with pytest.raises(IndexError, match="table 'item': id 300 is out of range"):
        collection(KeyedJaggedTensor(["a"], torch.tensor([300]), lengths=torch.tensor([1])))
    for keys, lengths in (["a"], [3]), (["a", "b"], [2, 1]):
        with pytest.raises(ValueError, match="the batch is malformed"):
            collection(KeyedJaggedTensor(keys, torch.tensor([1, 2]), lengths=torch.tensor(lengths)))
    with pytest.raises(KeyError, match="the input has no feature 'a'"):
        collection(KeyedJaggedTensor(["b"], torch.tensor([1]), lengths=torch.tensor([1])))
    with pytest.raises(ValueError, match="table 'item': embedding_dim must be"):
        tt("item", 300, ["a"], dim=5000)
    with pytest.raises(ValueError, match="table 'item' was saved with num_embeddings=299"):
        collection.load_state_dict(TTEmbeddingCollection([tt("item", 299, ["a"])]).state_dict())
    with pytest.raises(ValueError, match=r"but the model has .* and tt_hash_ids"):
        TTEmbeddingCollection([tt("item", 300, ["a"], tt_hash_ids=True)]).load_state_dict(collection.state_dict())


def test_a_billion_rows_on_the_meta_device_take_megabytes():
    collection = TTEmbeddingCollection([tt("item", 10**9, ["history"], 512, tt_ranks=32)], torch.device("meta"))
    assert all(core.is_meta for core in collection.parameters())
    assert sum(core.nbytes for core in collection.parameters()) < 40e6


def test_it_can_be_pickled_and_compiled(device):
    torch.compiler.reset()
    collection, features = (
        TTEmbeddingCollection([tt("item", 300, ["item"], 14)], device),
        random_features(device, ["item"]),
    )
    torch.save(collection, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loss(torch.compile(twin, fullgraph=True, backend="aot_eager"), features).backward()
    loss(collection, features).backward()
    for core, other in zip(collection.parameters(), twin.parameters(), strict=True):
        assert_close(other.grad, core.grad)


@pytest.mark.parametrize("data_type", [DataType.FP16, DataType.BF16])
@pytest.mark.parametrize(
    ("kind", "config"), [(TTEmbeddingCollection, TTEmbeddingConfig), (TTEmbeddingBagCollection, TTEmbeddingBagConfig)]
)
def test_16_bit_tables_give_the_stock_output_type(kind, config, data_type):
    collection, features = kind([config(300, 16, "item", data_type, tt_ranks=8)]), random_features("cpu")
    stock = decompress(collection)
    own, right = (
        (out["item"] if torch.is_tensor(out["item"]) else out["item"].values())
        for out in (collection(features), stock(features))
    )
    assert own.dtype == right.dtype and next(stock.parameters()).dtype == torch.float16
    assert_close(own, right, 1e-3)


def both_kinds():
    bags = EmbeddingBagCollection([EmbeddingBagConfig(60_000, 16, "user")], device=torch.device("meta"))
    tables = [EmbeddingConfig(60_000, 16, "item", DataType.FP16), EmbeddingConfig(200, 16, "country")]
    return nn.ModuleDict({"bags": bags, "rows": EmbeddingCollection(tables, torch.device("meta"), need_indices=True)})


def test_compress_swaps_sequences_unless_told_not_to():
    assert type(compress(both_kinds(), sequences=False)["rows"]) is EmbeddingCollection
    model = compress(both_kinds(), max_bytes=200_000)
    assert (type(model["bags"]), type(model["rows"])) == (TTEmbeddingBagCollection, TTEmbeddingCollection)
    stored = sum(value.nbytes for key, value in model.state_dict().items() if not key.endswith("definition"))
    assert model["rows"].need_indices() and 150_000 < stored <= 200_000


def test_compress_fits_the_weights_of_a_sequence_table():
    stock, features = decompress(TTEmbeddingCollection([tt("item", 4096, ["item"])])), random_features("cpu")
    expected = stock(features)
    assert_same(compress(stock, min_rows=1, tt_ranks=8, report=lambda *_: None)(features), expected)


def test_raw_ids_reach_their_hashed_rows(device):
    collection = TTEmbeddingCollection([tt("item", 300, ["item"], tt_hash_ids=True)], device, need_indices=True)
    ids = torch.tensor([-(2**63), 2**63 - 1, 7, 7])
    out = collection(KeyedJaggedTensor(["item"], ids, lengths=torch.tensor([4])).to(device))["item"]
    assert_close(out.values(), rows_of([core.cpu() for core in collection.parameters()], hashed(ids, 300)))
    assert out.weights().tolist() == ids.tolist()
    with pytest.raises(ValueError, match="table 'item' has tt_hash_ids"):
        decompress(collection)


@pytest.mark.parametrize("kinds", [(TT, DENSE, TT), (CACHED, HOST, DENSE), (DENSE, HOST, CACHED)])
@pytest.mark.parametrize("dim", [16, 14])
def test_every_frozen_form(device, kinds, dim):
    trained, features = TTEmbeddingCollection(mixed(dim, tt_hash_ids=True, tt_ranks=(4, 8, 8))), random_features("cpu")
    frozen = FrozenCollection(trained, device, torch.float32)
    forms = [Form(kind, torch.arange(0, 300, 2).numpy() if kind == CACHED else None) for kind in kinds]
    frozen.engine = Engine(frozen.tables, forms, [frozen.tables.build(*each) for each in enumerate(forms)])
    with torch.no_grad():
        assert_same(frozen(features.to(device)), trained(features))


def test_prepare_for_inference(device):
    trained, samples = TTEmbeddingCollection(mixed(tt_hash_ids=True), need_indices=True), [random_features("cpu")] * 2
    served, features = prepare_for_inference(trained, samples, gpu_bytes=1e9, device=device), random_features("cpu")
    assert list(served.rebalance().tables) == ["user", "country", "item"]
    with torch.no_grad():
        assert_same(served(features), trained(features))
