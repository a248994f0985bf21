import pytest
import torch
from torch import nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagConfig, compress

pytestmark = pytest.mark.filterwarnings("ignore:.*cores fit its weights")

BATCH = KeyedJaggedTensor(["big", "small"], torch.tensor([59_999, 59_999, 3, 4]), lengths=torch.tensor([2, 0, 1, 1]))


def collection(big=60_000, device="cpu", kind=EmbeddingBagCollection, is_weighted=False, **options):
    tables = [
        EmbeddingBagConfig(name="big", num_embeddings=big, embedding_dim=16, feature_names=["big"], **options),
        EmbeddingBagConfig(name="small", num_embeddings=10, embedding_dim=16, feature_names=["small"]),
    ]
    return kind(tables, is_weighted, torch.device(device))


def huge_model():
    return nn.ModuleList([collection(10**7, "meta"), nn.Sequential(collection(10**9, "meta"))])


def stored_bytes(model):
    return sum(value.nbytes for key, value in model.state_dict().items() if not key.endswith("definition"))


def test_every_collection_is_swapped_in_place_and_nothing_is_allocated():
    model = huge_model()
    assert compress(model, tt_ranks=(8, 16)) is model
    assert model[1][0].embedding_bags["big"].cores[1].shape[1::2] == (8, 16)
    assert [type(table) for table in model[0].embedding_bag_configs()] == [TTEmbeddingBagConfig, EmbeddingBagConfig]
    assert all(parameter.is_meta for parameter in model.parameters())


def test_small_tables_keep_their_parameters_and_the_output_its_layout():
    stock = collection(pooling=PoolingType.MEAN)
    with pytest.warns(UserWarning, match="table 'big': its cores fit its weights with relative error 0.9"):
        swapped = compress(stock)
    assert swapped.embedding_bags["small"].weight is stock.embedding_bags["small"].weight
    before, after = stock(BATCH), swapped(BATCH)
    assert (after.keys(), after.length_per_key()) == (before.keys(), before.length_per_key())
    assert torch.equal(after["small"], before["small"])
    once = KeyedJaggedTensor(["big", "small"], torch.tensor([59_999]), lengths=torch.tensor([1, 0]))
    torch.testing.assert_close(after["big"][:1], swapped(once)["big"])
    assert after["big"][0].abs().sum() > 0


def test_weighting_mode_and_freezing_carry_over():
    swapped = compress(collection(is_weighted=True).eval().requires_grad_(False))
    assert swapped.is_weighted()
    assert not any(module.training for module in swapped.modules())
    assert not any(parameter.requires_grad for parameter in swapped.parameters())


def test_an_in_backward_optimizer_carries_over_to_the_cores():
    stock = collection()
    apply_optimizer_in_backward(torch.optim.SGD, stock.parameters(), {"lr": 0.1})
    swapped = compress(stock)
    before = swapped(BATCH)["big"].sum()
    before.backward()
    assert swapped(BATCH)["big"].sum() < before


@pytest.mark.parametrize("size", [{"ratio": 5000}, {"tt_ranks": 8}], ids=["ratio", "tt_ranks"])
def test_group_size_sets_the_last_row_factor_and_a_short_middle_one(size):
    model = compress(huge_model(), group_size=16, **size)
    assert [each.embedding_bags["big"].shape.p for each in (model[0], model[1][0])] == [
        (2233, 280, 16),
        (22354, 2796, 16),
    ]
    assert stored_bytes(model) * 5000 <= stored_bytes(huge_model())


def test_a_table_stays_dense_below_min_rows_or_where_cores_would_be_larger():
    assert "embedding_bags.small.weight" in compress(collection(), min_rows=1).state_dict()
    stock = collection()
    with pytest.warns(UserWarning, match="changed nothing"):
        assert compress(stock, min_rows=60_001) is stock


def test_a_second_call_keeps_the_cores_of_the_first():
    tables = [EmbeddingBagConfig(name=str(rows), num_embeddings=rows, embedding_dim=16) for rows in (60_000, 20_000)]
    first = compress(EmbeddingBagCollection(tables))
    second = compress(first, min_rows=10_000, tt_ranks=4)
    assert second.embedding_bags["60000"] is first.embedding_bags["60000"]
    assert second.embedding_bags["20000"].shape.ranks == (4, 4)


def test_a_collection_used_twice_stays_shared():
    shared = collection(device="meta")
    model = compress(nn.ModuleList([shared, shared]))
    assert isinstance(model[0], TTEmbeddingBagCollection)
    assert model[0] is model[1]


def test_a_half_precision_table_gets_fp32_cores():
    assert compress(collection(data_type=DataType.FP16)).embedding_bags["big"].cores[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tt_ranks": 8, "ratio": 10}, "only one of"),
        ({"ratio": 0.01}, "1 or more"),
        ({"max_bytes": 1000}, r"the least is \d+ bytes"),
        ({"tt_ranks": 0}, "table 'big'"),
        ({"group_size": 0}, "group_size must be an integer from 1"),
    ],
)
def test_an_impossible_size_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        compress(huge_model(), **options)


class Custom(EmbeddingBagCollection):
    pass


def tied():
    bags, head = collection(), nn.Linear(16, 60_000)
    head.weight = bags.embedding_bags["big"].weight
    return nn.ModuleList([bags, head])


@pytest.mark.parametrize(
    ("build", "message"),
    [(lambda: collection(kind=Custom), "is in a Custom"), (tied, "shares its weight")],
)
def test_a_table_that_cannot_be_swapped_is_named_and_the_model_is_left_as_it_was(build, message):
    model = nn.ModuleList([collection(), build()])
    with pytest.raises(ValueError, match=f"table 'big' {message}"):
        compress(model)
    assert not any(isinstance(module, TTEmbeddingBagCollection) for module in model.modules())


def test_a_model_without_tables_is_refused():
    with pytest.raises(ValueError, match="Linear holds no EmbeddingBagCollection"):
        compress(nn.Linear(1, 1))


@pytest.mark.parametrize("name", ["itep_embedding_modules.ITEP", "pec_embedding_modules.PEC"])
def test_a_wrapper_that_reaches_into_rows_is_refused(name):
    file, kind = name.split(".")
    wrapper = getattr(pytest.importorskip(f"torchrec.modules.{file}"), f"{kind}EmbeddingCollection")
    inner = EmbeddingCollection([EmbeddingConfig(10**6, 16, "item")], device=torch.device("meta"))
    model = wrapper(inner, *[nn.Identity()] * (kind == "ITEP"))
    with pytest.raises(ValueError, match=f"'item' is in a {kind}EmbeddingCollection"):
        compress(model)
