import math

import pytest
import torch

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagConfig
from tests.reference import rows_of


def rebuilt(**config):
    table = TTEmbeddingBagConfig(name="t", embedding_dim=16, **config)
    cores = TTEmbeddingBagCollection([table]).embedding_bags["t"].cores
    return rows_of(cores, torch.linspace(0, table.num_embeddings - 1, min(table.num_embeddings, 2000)).round())


@pytest.mark.parametrize("rank", [8, 16, 32, 64])
@pytest.mark.parametrize("rows", [3, 1500, 10_000_000])
def test_default_deviation_is_that_of_a_dense_table(rank, rows):
    table = rebuilt(num_embeddings=rows, tt_ranks=rank)
    assert table.square().mean().sqrt().item() == pytest.approx(math.sqrt(1 / (3 * rows)), rel=0.1)


@pytest.mark.parametrize(("low", "high"), [(-0.5, 0.5), (0.0, 1.0), (-3.0, -1.0), (2.0, 2.0), (0.0, 0.0)])
def test_init_range_sets_mean_and_deviation(low, high):
    table = rebuilt(num_embeddings=2000, tt_ranks=16, weight_init_min=low, weight_init_max=high)
    assert table.mean().item() == pytest.approx((low + high) / 2, abs=0.02)
    assert table.std().item() == pytest.approx((high - low) / math.sqrt(12), rel=0.02, abs=1e-6)


def test_custom_init_fn_sets_the_deviation():
    table = rebuilt(num_embeddings=2000, init_fn=lambda weight: torch.nn.init.normal_(weight, std=0.25))
    assert table.std().item() == pytest.approx(0.25, rel=0.03)


@pytest.mark.parametrize("init", ["sampled_gaussian", "grouped"])
@pytest.mark.parametrize("rank", [8, 64])
def test_every_init_reaches_the_deviation(init, rank):
    table = rebuilt(num_embeddings=1500, tt_ranks=rank, tt_init=init)
    assert table.square().mean().sqrt().item() == pytest.approx(math.sqrt(1 / 4500), rel=1e-3)


def test_sampled_gaussian_cores_have_no_values_near_zero():
    table = TTEmbeddingBagConfig(1500, 16, "t", tt_init="sampled_gaussian")
    for core in TTEmbeddingBagCollection([table]).parameters():
        # The tails beyond 2 have a root mean square of 2.397.
        assert (core.abs().min() / core.square().mean().sqrt()).item() == pytest.approx(2 / 2.397, rel=0.03)
        assert (core > 0).float().mean().item() == pytest.approx(0.5, abs=0.08)


def test_grouped_rows_start_alike_within_a_prefix_group_only():
    groups = rebuilt(num_embeddings=1000, tt_init="grouped").view(100, 10, 16)
    assert groups.std(1).mean() < 0.15 * groups.std(0).mean()


def test_an_unknown_init_is_refused():
    with pytest.raises(ValueError, match="tt_init must be one of"):
        rebuilt(num_embeddings=10, tt_init="uniform")
