"""An order that is attached to a table."""

import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from flowtt_torchrec import (
    TTEmbeddingBagCollection,
    TTEmbeddingBagConfig,
    compress,
    decompress,
    load_fbtt,
    order_from_table,
)
from flowtt_torchrec.modules.config import table_bytes
from tests.reference import assert_close, doubles, rows_of

ROWS = 300
IDS = torch.arange(ROWS)


def config(order, **options):
    return TTEmbeddingBagConfig(ROWS, 16, "t", feature_names=["f"], tt_ranks=8, tt_order=order, **options)


def look_up(bags, ids=IDS):
    device = next(bags.parameters()).device
    return bags(KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids)).to(device)).values()


def test_an_id_reads_and_trains_the_row_that_the_order_names(device):
    order = torch.randperm(2000)
    shape = {"tt_p_shapes": (19, 18, 6), "tt_q_shapes": (4, 8, 1), "tt_ranks": (28, 1)}
    table = TTEmbeddingBagConfig(2000, 32, "t", feature_names=["f"], tt_order=order, **shape)
    bags = TTEmbeddingBagCollection([table]).to(device)
    cores = doubles(core.cpu() for core in bags.parameters())
    actual, expected = look_up(bags), rows_of(cores, order[IDS])
    assert_close(actual, expected)
    actual.square().sum().backward()
    expected.square().sum().backward()
    for core, reference in zip(bags.parameters(), cores, strict=True):
        assert_close(core.grad, reference.grad)


def test_a_meta_model_keeps_its_order():
    order = torch.randperm(ROWS)
    bags = TTEmbeddingBagCollection([config(order)], device=torch.device("meta")).to_empty(device="cpu")
    bags.reset_parameters()
    assert_close(look_up(bags), rows_of(list(bags.parameters()), order))


def test_a_state_dict_brings_its_order_and_leaves_the_config_alone():
    saved, table = TTEmbeddingBagCollection([config(torch.randperm(ROWS))]), config(IDS.int())
    loaded = TTEmbeddingBagCollection([table])
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(look_up(loaded), look_up(saved))
    assert table.tt_order.tolist() == IDS.tolist()


@pytest.mark.parametrize(("saved", "loaded"), [(IDS, None), (None, IDS)])
def test_an_order_on_one_side_only_is_refused(saved, loaded):
    state = TTEmbeddingBagCollection([config(saved)]).state_dict()
    with pytest.raises(ValueError, match="and a tt_order"):
        TTEmbeddingBagCollection([config(loaded)]).load_state_dict(state, strict=False)


@pytest.mark.parametrize(
    ("order", "message"),
    [(IDS[1:], "must be 300"), (IDS.float(), "must be (300 )?int"), (IDS + 1, "1 to 300"), (IDS.clamp(1), "has row 0")],
)
def test_an_order_must_be_a_permutation_in_a_config_and_in_a_state_dict(order, message):
    with pytest.raises(ValueError, match=message):
        config(order)
    bags = TTEmbeddingBagCollection([config(IDS)])
    with pytest.raises(ValueError, match=message):
        bags.load_state_dict(bags.state_dict() | {"embedding_bags.t.order": order})


def test_the_order_counts_in_the_size():
    assert table_bytes(config(IDS)) == table_bytes(config(None)) + 4 * ROWS


def test_decompress_applies_the_order():
    bags = TTEmbeddingBagCollection([config(torch.randperm(ROWS))])
    assert_close(look_up(decompress(bags)), look_up(bags))


def test_fbtt_cores_are_not_loaded_under_an_order():
    bags = TTEmbeddingBagCollection([config(IDS)])
    state = {f"tt_cores.{k}": core.detach().flatten(1) for k, core in enumerate(bags.parameters())}
    with pytest.raises(ValueError, match="has a tt_order"):
        load_fbtt(state, bags, {"": "t"})


def test_an_order_learned_from_the_weights_makes_conversion_closer():
    dense = EmbeddingBagCollection([EmbeddingBagConfig(1000, 16, "t", feature_names=["f"])])
    weight = dense.embedding_bags["t"].weight
    weight.data = torch.randn(10, 16)[torch.randperm(1000) % 10]
    errors = []
    for orders in None, {"t": order_from_table(weight, group_size=100)}:
        bags = compress(
            dense, min_rows=1, tt_ranks=(20, 4), group_size=100, orders=orders, report=lambda _, e: errors.append(e)
        )
    assert errors[0] > 0.5 and errors[1] < 0.01
    assert_close(look_up(bags), weight[IDS], 0.01)
    fitted = compress(dense, min_rows=1, max_bytes=9000, orders=orders, from_weights=False)
    assert sum(value.nbytes for key, value in fitted.state_dict().items() if "definition" not in key) <= 9000
    with pytest.raises(ValueError, match=r"orders has \['other'\]"):
        compress(dense, min_rows=1, tt_ranks=2, orders={"other": IDS})
