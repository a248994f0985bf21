import pytest
import torch
from torch.profiler import profile

from flowtt_torchrec.tt.init import largest_deviation
from flowtt_torchrec.tt.rebuild import rebuild, relative_error
from flowtt_torchrec.tt.shape import TTShape
from flowtt_torchrec.tt.svd import tt_svd
from tests.reference import assert_close, rows_of


def table_of(cores, shape):
    return rows_of([core.double() for core in cores], torch.arange(shape.rows))[:, : shape.dim]


def random_table(shape):
    return table_of([torch.randn(size) for size in shape.core_shapes], shape).float()


@pytest.mark.parametrize(("rows", "dim"), [(1, 1), (3, 16), (125, 16), (101, 13), (500, 96)])
@pytest.mark.parametrize("spare", [0, 5])
def test_any_table_is_exact_at_full_rank_and_above(rows, dim, spare):
    factors = TTShape.choose(rows, dim, 1)
    shape = TTShape.choose(rows, dim, [factors.p[k] * factors.q[k] + spare for k in (0, 2)])
    table = torch.randn(rows, dim)
    cores = tt_svd(table, shape)
    assert [core.shape for core in cores] == shape.core_shapes
    assert_close(table_of(cores, shape), table, 1e-6)


@pytest.mark.parametrize("rows", [1000, 999, 950, 905, 901, 640])
def test_a_table_of_low_rank_is_recovered_wherever_its_rows_end(rows):
    shape = TTShape(rows, 16, (10, 10, 10), (2, 2, 4), (4, 6))
    table = random_table(shape)
    assert_close(table_of(tt_svd(table, shape), shape), table)


@pytest.mark.parametrize("ranks", [(5,), (3, 6, 5), (40, 6, 5)])
def test_two_and_four_cores_recover_a_table_of_their_ranks(ranks):
    shape = TTShape.choose(1296, 16, ranks)
    table = random_table(shape)
    assert_close(rebuild(tt_svd(table, shape), shape), table)


@pytest.mark.parametrize("rows", [1000, 903])
def test_the_error_is_within_the_bound_of_the_discarded_singular_values(rows):
    shape = TTShape(rows, 16, (10, 10, 10), (2, 2, 4), (4, 6))
    table = random_table(shape) + 2 * torch.randn(rows, 16)
    padded = torch.cat([table, torch.zeros(1000 - rows, 16)]).view(10, 10, 10, 2, 2, 4).permute(0, 3, 1, 4, 2, 5)
    tails = torch.linalg.svdvals(padded.reshape(20, -1))[4:], torch.linalg.svdvals(padded.reshape(-1, 40))[6:]
    cores = tt_svd(table, shape)
    error = (table_of(cores, shape) - table).norm()
    assert error <= torch.cat(tails).norm()
    assert relative_error(cores, shape, table) == pytest.approx(float(error / table.norm()), rel=1e-5)


def test_spare_channels_get_gradients():
    shape = TTShape.choose(125, 16, 32)
    cores = [core.requires_grad_() for core in tt_svd(1e-3 * torch.randn(125, 16), shape)]
    table_of(cores, shape).sum().backward()
    assert cores[1].grad.all()


def test_a_table_of_zeros_stays_zero():
    shape = TTShape.choose(90, 8, 4)
    cores = tt_svd(torch.zeros(90, 8), shape)
    assert not table_of(cores, shape).any()
    assert relative_error(cores, shape, torch.zeros(90, 8)) == 0


def test_no_copy_of_the_table_is_made():
    shape = TTShape.choose(60_000, 64, 8)
    table = torch.randn(60_000, 64)
    with profile(profile_memory=True) as run:
        relative_error(tt_svd(table, shape), shape, table)
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    assert 0 < peak < table.nbytes / 2


def test_rebuilding_leaves_out_the_padding():
    shape = TTShape(130, 13, (7, 5, 6), (2, 2, 4), (3, 5))
    cores = [torch.randn(size) for size in shape.core_shapes]
    assert_close(rebuild(cores, shape), table_of(cores, shape))


def test_an_order_undoes_a_shuffle_of_the_rows():
    shape = TTShape(950, 16, (10, 10, 10), (2, 2, 4), (4, 6))
    order = torch.randperm(950, dtype=torch.int32)
    table = random_table(shape)[order]
    cores = tt_svd(table, shape, order)
    assert_close(table_of(cores, shape)[order], table)
    assert_close(rebuild(cores, shape, order), table)
    assert relative_error(cores, shape, table, order) < 1e-5


@pytest.mark.parametrize("ranks", [(5,), (4, 6), (3, 6, 5)])
def test_only_a_poor_fit_of_large_weights_is_scaled_down(ranks):
    shape = TTShape.choose(4096, 16, ranks)
    structured, noise = random_table(shape), torch.randn(4096, 16)
    assert_close(rebuild(tt_svd(structured, shape), shape), structured)
    small = rebuild(tt_svd(noise / 100, shape), shape)
    assert_close(small, 10 * rebuild(tt_svd(noise / 1000, shape), shape), 1e-4)
    large = rebuild(tt_svd(noise * 100, shape), shape)
    assert_close(large / large.norm(), small / small.norm(), 1e-4)
    assert 0.5 < large.square().mean().sqrt() / largest_deviation(shape) < 1.001
