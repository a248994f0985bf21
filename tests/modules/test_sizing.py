"""The tables that `compress` chooses for a size."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig

from flowtt_torchrec import TTEmbeddingBagConfig, compress
from flowtt_torchrec.data.criteo import KAGGLE_TABLE_ROWS, MLPERF_ROWS
from flowtt_torchrec.modules.config import dense_bytes, table_bytes
from flowtt_torchrec.modules.sizing import choose_sizing


def tables_of(table_rows, dim, **fields):
    return [EmbeddingBagConfig(rows, dim, f"t{place}", **fields) for place, rows in enumerate(table_rows)]


def compressed(table_rows, dim, **arguments):
    """The TT configs, and how many times smaller the state dict has become."""
    stock = EmbeddingBagCollection(tables_of(table_rows, dim), device=torch.device("meta"))
    swapped = compress(stock, **arguments)
    stored = sum(value.nbytes for key, value in swapped.state_dict().items() if not key.endswith("definition"))
    configs = [table for table in swapped.embedding_bag_configs() if isinstance(table, TTEmbeddingBagConfig)]
    return configs, 4 * sum(table_rows) * dim / stored


@pytest.mark.parametrize(("size", "ratio"), [({"ratio": 30}, 30), ({"max_bytes": 10**9}, 104.5), ({}, 100)])
def test_tables_of_real_size_get_rank_32_and_half_width_hot_rows_in_the_other_bytes(size, ratio):
    configs, found = compressed(MLPERF_ROWS, 128, **size)
    assert ratio <= found < 1.001 * ratio
    assert {(table.tt_shape.ranks, table.hot_bits, table.hot_width) for table in configs} == {((32, 32), 8, 64)}
    most = max(table.hot_rows for table in configs)
    assert all(table.hot_rows == most or table.hot_rows >= table.num_embeddings for table in configs)


def test_no_size_keeps_rank_32_where_that_misses_100_times():
    (table,), found = compressed([100_000], 16)
    assert table.tt_shape.ranks == (32, 32) and not table.hot_rows and found < 100


@pytest.mark.parametrize("size", [{"tt_ranks": 32}, {"ratio": 30, "hot_share": 0}, {"hot_share": 0}])
def test_plain_cores_are_still_to_be_had(size):
    configs, _ = compressed(KAGGLE_TABLE_ROWS, 16, **size)
    assert {(table.tt_shape.ranks, table.hot_rows) for table in configs} == {((32, 32), 0)}


def test_a_table_under_50000_rows_is_compressed_where_the_ratio_needs_it_unless_min_rows_forbids():
    (table,), found = compressed([40_981, 20], 64, ratio=30)
    assert table.num_embeddings == 40_981 and 30 <= found < 30.1
    with pytest.raises(ValueError, match=r"cannot fit .* min_rows=50000"):
        compressed([40_981, 20], 64, ratio=30, min_rows=50_000)


def test_an_order_brings_its_group_size_and_more_bytes_for_cores():
    orders = {"t0": torch.randperm(60_000)}
    (ordered, other), found = compressed([60_000, 60_000], 64, ratio=30, orders=orders)
    assert (ordered.tt_shape.p[2], other.tt_shape.p[2]) == (16, 40) and found >= 30
    assert ordered.tt_ranks > compressed([60_000, 60_000], 64, ratio=30)[0][0].tt_ranks
    assert compressed([60_000], 64, ratio=30, orders=orders, group_size=8)[0][0].tt_shape.p[2] == 8


def test_without_an_order_the_bytes_beyond_those_of_30_times_go_to_hot_rows():
    (small,), _ = compressed([300_000], 32, ratio=30)
    (large,), found = compressed([300_000], 32, ratio=10)
    assert large.tt_ranks == small.tt_ranks < 32
    assert large.hot_rows > 3 * small.hot_rows
    assert 10 <= found < 10.01


def test_bytes_beyond_a_hot_row_for_every_id_go_to_the_rank_and_then_to_all_columns():
    (table,), found = compressed([100_000], 64, ratio=2)
    assert (table.tt_ranks, table.hot_rows, table.hot_width) == (32, 100_000, 64) and found > 2


def test_a_start_that_is_not_centred_gets_the_rank_that_it_needs():
    tables = tables_of([60_000], 16, weight_init_min=0.0, weight_init_max=0.1)
    swapped = compress(EmbeddingBagCollection(tables), ratio=500, from_weights=False)
    assert swapped.embedding_bags["t0"].shape.ranks == (2, 2)


@given(
    st.lists(st.integers(1, 10**4) | st.integers(1, 10**10), min_size=1, max_size=4),
    st.integers(1, 300),
    st.floats(1, 3000),
    st.sampled_from([None, 0, 0.5, 0.95]),
    st.sampled_from([DataType.FP32, DataType.FP16]),
)
def test_any_ratio_is_met_within_rank_32_or_refused(table_rows, dim, ratio, hot_share, data_type):
    tables = tables_of(table_rows, dim, data_type=data_type)
    try:
        sizing = choose_sizing(tables, ratio=ratio, hot_share=hot_share)
    except ValueError as error:
        assert "cannot fit" in str(error)
        return
    sizes = [table_bytes(sizing.config_for(table)) for table in tables]
    assert sizing.ranks <= 32 and sum(sizes) <= sum(map(dense_bytes, tables)) / ratio
    assert all(size <= dense_bytes(table) for size, table in zip(sizes, tables, strict=True))
