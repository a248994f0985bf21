import math

import pytest
import torch
from torchrec import EmbeddingBagConfig

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagConfig, grouped_config
from flowtt_torchrec.tt.init import init_cores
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


@pytest.mark.parametrize("init", ["sampled_gaussian", "grouped", "smooth"])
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


@pytest.mark.parametrize("init", ["grouped", "smooth"])
def test_rows_start_alike_within_a_prefix_group(init):
    groups = rebuilt(num_embeddings=1000, tt_init=init).view(100, 10, 16)
    assert groups.std(1).mean() < 0.15 * groups.std(0).mean()


def ordered_cores():
    torch.manual_seed(0)
    table = grouped_config(EmbeddingBagConfig(32 * 32 * 16, 32, "t"))
    return list(TTEmbeddingBagCollection([table]).embedding_bags["t"].cores), table.tt_shape


def test_neighbouring_groups_of_a_grouped_config_start_alike_under_one_first_digit():
    groups = rebuild(*ordered_cores()).view(32, 32, 16, 32).mean(2)
    assert torch.cosine_similarity(groups[:, 1:], groups[:, :-1], dim=-1).mean() > 0.9
    assert torch.cosine_similarity(groups[:, 16:], groups[:, :16], dim=-1).mean() < 0.5
    assert torch.cosine_similarity(groups[1:], groups[:-1], dim=-1).mean().abs() < 0.1


def test_a_step_for_one_row_of_a_grouped_config_moves_its_neighbours_and_not_distant_rows():
    cores, shape = ordered_cores()
    before = rebuild(cores, shape)
    torch.einsum("xa,ayb,b->", cores[0][5, 0], cores[1][10], cores[2][0, :, 0, 0]).backward()
    torch.optim.SGD(cores, lr=0.01).step()
    moved = (rebuild(cores, shape) - before).view(32, 32, -1).mean(2).abs()
    assert moved[5, 11] > 0.8 * moved[5, 10]
    assert moved[5, 25] < 0.3 * moved[5, 10]
    assert moved[6:].max() < 0.05 * moved[5, 10]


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
def test_smooth_cores_of_any_shape_have_the_exact_deviation(p, q, ranks, mean, place):
    shape = TTShape(math.prod(p), math.prod(q), p, q, ranks)
    cores = [torch.empty(size, device=place) for size in shape.core_shapes]
    init_cores(cores, shape, 0.1, mean, "smooth")
    assert (rebuild(cores, shape) - mean).square().mean().sqrt().item() == pytest.approx(0.1, rel=1e-4)


def test_an_unknown_init_is_refused():
    with pytest.raises(ValueError, match="tt_init must be one of"):
        rebuilt(num_embeddings=10, tt_init="uniform")
