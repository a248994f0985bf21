import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType

from flowtt_torchrec import TTEmbeddingBagCollection, compress, decompress
from tests.conftest import CUDA
from tests.modules.helpers import mixed_tables, random_features, tt
from tests.reference import assert_close


def dense(rows=2000, **options):
    return EmbeddingBagCollection([EmbeddingBagConfig(rows, 16, "item", feature_names=["item"], **options)])


def weight(collection):
    return collection.embedding_bags["item"].weight


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_compress_starts_from_the_weights_and_is_exact_at_their_rank(device):
    trained = decompress(TTEmbeddingBagCollection([tt("item", 2000, 16, ["item"], ranks=6)], device=device))
    errors, batch = {}, random_features(device, rows=2000)
    swapped = compress(trained, min_rows=1, tt_ranks=6, report=errors.__setitem__)
    assert isinstance(swapped, TTEmbeddingBagCollection)
    assert_close(swapped(batch).values(), trained(batch).values())
    assert errors["item"] < 1e-5


def test_the_reported_error_is_that_of_the_exported_table():
    stock, errors = dense(), {}
    exported = decompress(compress(stock, min_rows=1, tt_ranks=12, report=errors.__setitem__))
    assert errors == {"item": pytest.approx(((weight(exported) - weight(stock)).norm() / weight(stock).norm()).item())}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("bound", "deviation"), [(0.3, 0.3 / 3**0.5), (3.0, 0.218)])
def test_an_untrained_model_can_start_at_random_with_the_spread_of_its_config_up_to_a_cap(bound, deviation):
    stock = dense(weight_init_min=-bound, weight_init_max=bound)
    swapped = compress(stock, min_rows=1, tt_ranks=8, from_weights=False)
    assert weight(decompress(swapped)).std().item() == pytest.approx(deviation, rel=0.02)


def test_weights_that_are_not_finite_are_refused_and_the_model_is_left_as_it_was():
    model = nn.ModuleList([dense(), dense()])
    weight(model[1]).data[1999, 3] = torch.nan
    with pytest.raises(ValueError, match="table 'item': the weights hold NaN"):
        compress(model, min_rows=1, tt_ranks=4)
    assert [type(module) for module in model] == [EmbeddingBagCollection] * 2


@pytest.mark.parametrize("weighted", [False, True])
def test_the_export_is_a_stock_collection_with_the_same_output(weighted):
    source = TTEmbeddingBagCollection(mixed_tables(PoolingType.SUM if weighted else PoolingType.MEAN), weighted).eval()
    source.embedding_bags["user"].requires_grad_(False)
    model, batch = nn.Sequential(source), random_features("cpu", weighted=weighted)
    assert decompress(model) is model
    (stock,) = model
    assert (type(stock), stock.device.type, stock.training) == (EmbeddingBagCollection, "cpu", False)
    assert {type(table) for table in stock.embedding_bag_configs()} == {EmbeddingBagConfig}
    assert [parameter.requires_grad for parameter in stock.parameters()] == [False, True, True]
    fresh = EmbeddingBagCollection(stock.embedding_bag_configs(), weighted)
    fresh.load_state_dict(stock.state_dict())
    assert fresh(batch).keys() == source(batch).keys()
    assert_close(fresh(batch).values(), source(batch).values())


def test_a_meta_collection_is_exported_without_allocating():
    stock = decompress(TTEmbeddingBagCollection([tt("item", 10**11, 16, ["item"])], device=torch.device("meta")))
    assert weight(stock).is_meta
    assert weight(stock).shape == (10**11, 16)


def test_a_model_without_tt_tables_cannot_be_exported():
    with pytest.raises(ValueError, match="holds no TTEmbeddingBagCollection"):
        decompress(dense())
