import copy
import io

import pytest
import torch
from torchrec import KeyedJaggedTensor, PoolingType

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagConfig
from tests.modules.helpers import mixed_tables, random_features, stock_twin, tt
from tests.reference import assert_close

KAGGLE_ROWS = [
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
]  # fmt: skip


@pytest.mark.parametrize("weighted", [False, True])
def test_output_is_that_of_a_stock_collection_with_the_rebuilt_tables(device, weighted):
    tables = mixed_tables(PoolingType.SUM if weighted else PoolingType.MEAN)
    collection = TTEmbeddingBagCollection(tables, weighted, device)
    features = random_features("cpu", weighted=weighted)
    actual, expected = collection(features.to(device)), stock_twin(collection)(features)
    assert (actual.keys(), actual.length_per_key()) == (expected.keys(), expected.length_per_key())
    assert_close(actual.values(), expected.values())


def test_keys_may_come_in_another_order_on_each_call(device):
    collection = TTEmbeddingBagCollection([tt("a", 200, 16, ["a"]), tt("b", 200, 16, ["b"])], device=device)
    for keys in ["a", "b"], ["b", "other", "a"], ["a", "b"]:
        features = random_features("cpu", keys)
        assert_close(collection(features.to(device)).values(), stock_twin(collection)(features).values())


def test_variable_batches_with_inverse_indices_match_stock(device):
    collection = TTEmbeddingBagCollection(mixed_tables(), device=device)
    keys, sizes = ["item", "country", "friend", "user"], [2, 4, 1, 3]
    lengths = torch.randint(1, 4, (sum(sizes),))
    features = KeyedJaggedTensor(
        keys,
        torch.randint(200, (int(lengths.sum()),)),
        lengths=lengths,
        stride_per_key_per_rank=[[size] for size in sizes],
        inverse_indices=(keys, torch.stack([torch.randint(size, (5,)) for size in sizes])),
    )
    assert_close(collection(features.to(device)).values(), stock_twin(collection)(features).values())


def test_missing_feature_is_named():
    with pytest.raises(KeyError, match="no feature 'friend'"):
        TTEmbeddingBagCollection(mixed_tables())(random_features("cpu", ["item", "country", "user"]))


def test_every_kaggle_table_works_at_rank_32(device):
    tables = [TTEmbeddingBagConfig(rows, 16, f"t{i}", tt_ranks=32) for i, rows in enumerate(KAGGLE_ROWS)]
    collection = TTEmbeddingBagCollection(tables, device=device)
    ids = torch.tensor(KAGGLE_ROWS) - 1
    features = KeyedJaggedTensor([table.name for table in tables], ids, lengths=torch.ones_like(ids))
    rows = collection(features.to(device)).values().view(26, 16)
    assert rows.isfinite().all() and rows.ne(0).all()


def test_meta_construction_allocates_nothing_and_can_be_materialized(device):
    collection = TTEmbeddingBagCollection([tt("huge", 2**40, 128, ["f"], ranks=32)], device=torch.device("meta"))
    assert all(parameter.is_meta for parameter in collection.parameters())
    collection = TTEmbeddingBagCollection(mixed_tables(), device=torch.device("meta")).to_empty(device=device)
    collection.reset_parameters()
    features = random_features("cpu")
    assert_close(collection(features.to(device)).values(), stock_twin(collection)(features).values())


def test_state_keys_and_shapes():
    state = TTEmbeddingBagCollection(mixed_tables()[1:]).state_dict()
    assert {key: tuple(value.shape) for key, value in state.items() if ".cores." in key or "weight" in key} == {
        "embedding_bags.country.weight": (200, 8),
        "embedding_bags.item.cores.0": (7, 1, 2, 4),
        "embedding_bags.item.cores.1": (7, 4, 2, 6),
        "embedding_bags.item.cores.2": (7, 6, 3, 1),
    }


@pytest.mark.parametrize("assign", [False, True])
def test_saved_state_loads_into_a_collection_that_has_run(device, assign):
    source, target = (TTEmbeddingBagCollection(mixed_tables(), device=device) for _ in range(2))
    features, file = random_features(device), io.BytesIO()
    target(features)
    torch.save(source.state_dict(), file)
    file.seek(0)
    target.load_state_dict(torch.load(file, weights_only=True), assign=assign)
    assert torch.equal(target(features).values(), source(features).values())


def test_autocast_keeps_full_precision(device):
    collection, features = TTEmbeddingBagCollection(mixed_tables(), device=device), random_features(device)
    expected = collection(features).values()
    expected_gradients = torch.autograd.grad(expected.square().sum(), list(collection.parameters()))
    with torch.autocast(device.type, torch.bfloat16):
        actual = collection(features).values()
        gradients = torch.autograd.grad(actual.square().sum(), list(collection.parameters()))
    assert actual.dtype == torch.float32
    for pair in zip([actual, *gradients], [expected, *expected_gradients], strict=True):
        assert_close(*pair)


def test_deepcopy_is_independent_and_moves_between_devices(device):
    original, features = TTEmbeddingBagCollection(mixed_tables(), device=device), random_features("cpu")
    expected = original(features.to(device)).values()
    duplicate = copy.deepcopy(original)
    original.reset_parameters()
    assert torch.equal(duplicate(features.to(device)).values(), expected)
    assert_close(duplicate.to("cpu")(features).values(), expected)


def test_inference_mode_then_training(device):
    collection, features = TTEmbeddingBagCollection(mixed_tables(), device=device), random_features(device)
    with torch.inference_mode():
        expected = collection(copy.deepcopy(features)).values()
    actual = collection(features).values()
    actual.sum().backward()
    assert_close(actual, expected)
    assert all(parameter.grad.any() for parameter in collection.parameters())
