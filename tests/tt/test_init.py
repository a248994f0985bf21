import math

import pytest
import torch

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagConfig
from flowtt_torchrec.tt.init import INITS, init_cores
from flowtt_torchrec.tt.rebuild import rebuild
from flowtt_torchrec.tt.shape import TTShape
from tests.conftest import CUDA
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


@pytest.mark.parametrize("init", INITS)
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


@pytest.mark.parametrize("init", INITS)
@pytest.mark.parametrize("place", ["cpu", CUDA])
@pytest.mark.parametrize(
    ("p", "q", "ranks", "mean"),
    [
        ((1, 1, 1), (1, 1, 1), (1, 1), 0.0),
        ((4, 1, 3), (2, 2, 2), (128, 3), 0.0),
        ((3, 50, 2), (1, 16, 1), (2, 1), 0.0),
        ((5, 6, 7), (2, 3, 4), (2, 2), -0.5),
    ],
)
def test_cores_of_any_shape_have_the_exact_deviation(p, q, ranks, mean, place, init):
    shape = TTShape(math.prod(p), math.prod(q), p, q, ranks)
    cores = [torch.empty(size, device=place) for size in shape.core_shapes]
    init_cores(cores, shape, 0.05, mean, init)
    assert (rebuild(cores, shape) - mean).square().mean().sqrt().item() == pytest.approx(0.05, rel=1e-4)


@pytest.mark.parametrize("init", ["uniform", "grouped", "smooth"])
def test_an_unknown_init_is_refused(init):
    with pytest.raises(ValueError, match="tt_init must be one of"):
        rebuilt(num_embeddings=10, tt_init=init)
