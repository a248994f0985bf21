import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchrec import DataType

from flowtt_torchrec import TTEmbeddingBagConfig, TTEmbeddingConfig
from flowtt_torchrec.tt.shape import TTShape, group_factors


@given(st.integers(1, 2**40), st.integers(1, 4096))
def test_automatic_factors_cover_the_table_with_little_padding(rows, dim):
    shape = TTShape.choose(rows, dim, 8)
    assert rows <= math.prod(shape.p) < rows + shape.p[1] * shape.p[2]
    assert (max(shape.p) - 1) ** 3 < rows
    assert dim <= math.prod(shape.q) <= 1.34 * dim


@pytest.mark.parametrize(
    ("dim", "q"), [(16, (2, 2, 4)), (32, (2, 4, 4)), (96, (4, 4, 6)), (128, (4, 4, 8)), (192, (4, 6, 8))]
)
def test_common_dimensions_factor_exactly(dim, q):
    assert TTShape.choose(1000, dim, 8).q == q


def test_cores_are_shaped_p_r_q_r():
    shape = TTShape.choose(1000, 24, (5, 7), p=[8, 10, 13], q=[2, 3, 4])
    assert shape.core_shapes == [(8, 1, 2, 5), (10, 5, 3, 7), (13, 7, 4, 1)]
    assert shape.numel == 80 + 1050 + 364


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_embeddings": 0}, "num_embeddings must be an integer from 1"),
        ({"num_embeddings": 2**40 + 1}, "num_embeddings must be an integer from 1"),
        ({"embedding_dim": 4097}, "embedding_dim must be an integer from 1 to 4096"),
        ({"tt_ranks": 0}, "tt_ranks must be an integer from 1 to 128"),
        ({"tt_ranks": 129}, "tt_ranks must be an integer from 1 to 128"),
        ({"tt_ranks": 8.5}, "tt_ranks must be an integer"),
        ({"tt_ranks": [1, 8, 8, 1]}, "tt_ranks must have 1 to 3 entries"),
        ({"tt_p_shapes": [10, 10, 9]}, "hold 900 rows, fewer than 1000"),
        ({"tt_p_shapes": [1000]}, "tt_p_shapes must have 2 to 4 entries"),
        ({"tt_p_shapes": [100, 10], "tt_ranks": [8, 8]}, "tt_ranks must have 1 entries"),
        ({"tt_ranks": [8], "embedding_dim": 257}, "2 cores hold at most 256 columns"),
        ({"tt_q_shapes": [4, 8, 1, 1]}, "the first two of four tt_q_shapes must multiply to at most 16"),
        ({"tt_p_shapes": [300, 300, 1, 1]}, "the first two of four tt_p_shapes must multiply to at most 65536"),
        ({"data_type": DataType.INT8}, "data_type must be FP32, FP16 or BF16"),
        ({"tt_q_shapes": [2, 2, 2]}, "hold 8 columns, fewer than 16"),
        ({"tt_q_shapes": [1, 1, 17]}, "tt_q_shapes must be an integer from 1 to 16"),
        ({"weight_init_min": 1.0, "weight_init_max": 0.5}, "weight_init_min 1.0 is above"),
    ],
)
def test_impossible_config_fails_at_construction_naming_the_table(change, message):
    with pytest.raises(ValueError, match=f"table 'item': .*{message}"):
        TTEmbeddingBagConfig(**{"name": "item", "num_embeddings": 1000, "embedding_dim": 16, **change})


@pytest.mark.parametrize(
    ("dim", "pooled", "sequence"),
    [(128, (4, 4, 8), (4, 4, 8)), (256, (4, 8, 8), (4, 4, 16)), (512, (8, 8, 8), (4, 8, 16))],
)
def test_only_wide_sequence_tables_have_a_wide_last_factor(dim, pooled, sequence):
    assert (TTEmbeddingBagConfig(1000, dim).tt_shape.q, TTEmbeddingConfig(1000, dim).tt_shape.q) == (pooled, sequence)


@pytest.mark.parametrize("rows", [1, 17, 40_981, 2**31, 2**36])
def test_a_group_size_gives_factors_that_hold_the_rows_within_the_kernels_limit(rows):
    shape = TTShape.choose(rows, 16, 1, group_factors(rows, 16))
    assert shape.p[2] == min(rows, 16) and shape.p[0] >= shape.p[1]
