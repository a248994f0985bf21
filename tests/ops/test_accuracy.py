"""Outputs and all gradients against the float64 reference, on every backend."""

import itertools

import pytest
import torch

from flowtt_torchrec.ops.layout import Feature
from flowtt_torchrec.tt.shape import TTShape
from tests.ops.cases import Case

DIMS, RANKS = [16, 32, 64, 96, 128], [8, 16, 32, 64]
# Emulation compiles each shape with g++, so it takes one rank per dimension.
EMULATED = [(16, 64), (32, 32), (64, 16), (96, 8), (128, 32)]
GRID = [
    pytest.param(backend, dim, rank, marks=[pytest.mark.gpu] if backend == "cuda" else [])
    for backend in ("cpu", "emulated", "cuda")
    for dim in DIMS
    for rank in RANKS
    if backend != "emulated" or (dim, rank) in EMULATED
]


@pytest.mark.parametrize(("device", "dim", "rank"), GRID, indirect=["device"])
def test_dimensions_ranks_and_id_distributions(device, dim, rank):
    rows, size = ((3_000_000, 5000), 1500) if device.type == "cuda" else ((3000, 50), 24)
    shapes = [TTShape.choose(each, dim, rank) for each in rows]
    for ids in "skewed", "uniform", "equal":
        for weighted in False, True:
            Case.draw(device, shapes, size=size, ids=ids, weighted=weighted).check()


@pytest.mark.parametrize(
    ("dim", "ranks", "q"),
    [
        (1, 1, None),
        (17, (5, 19), None),
        (192, (24, 40), None),
        (35, (3, 36), (1, 7, 5)),
        (512, (128, 128), (16, 2, 16)),
        (4096, (2, 3), None),
    ],
)
def test_awkward_shapes(device, dim, ranks, q):
    case = Case.draw(device, [TTShape.choose(150, dim, ranks, q=q)], size=12, ids="uniform", weighted=True)
    assert case.run().shape == (12, dim)
    case.check()


def test_tables_of_different_shapes_share_features_and_keys(device):
    shapes = [TTShape.choose(900, 32, 32), TTShape.choose(400, 96, 8), TTShape.choose(70, 32, 32)]
    shapes.append(TTShape.choose(10, 32, 32))  # has no feature
    features = [Feature(2, 3), Feature(0, 0), Feature(1, 0, mean=True), Feature(0, 3, mean=True), Feature(2, 0)]
    Case.draw(device, shapes, features, weighted=True).check()


def test_a_feature_may_cover_part_of_the_rows_and_columns(device):
    features = [Feature(0, 0, rows=range(300, 700)), Feature(0, 1, columns=range(8, 20)), Feature(0, 1, True)]
    Case.draw(device, [TTShape.choose(900, 32, 32)], features, weighted=True).check()


@pytest.mark.parametrize("ids_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("offsets_type", [torch.int32, torch.int64])
def test_index_types(device, ids_type, offsets_type):
    case = Case.draw(device, [TTShape.choose(900, 32, 32)])
    case.ids, case.lengths = case.ids.to(ids_type), case.lengths.to(offsets_type)
    case.check()


def test_ids_above_2_to_the_31(device):
    case = Case.draw(device, [TTShape.choose(2**40, 1, 1), TTShape.choose(3 * 2**30, 1, 1)], ids="uniform")
    case.ids[0] = 2**40 - 1
    assert case.ids[-30:].max() > 2**31
    case.check()


@pytest.mark.parametrize(("size", "longest"), [(5, 0), (0, 3)])
def test_batch_without_ids_gives_zeros(device, size, longest):
    case = Case.draw(device, [TTShape.choose(900, 32, 32)], size=size, longest=longest)
    out = case.run()
    out.sum().backward()
    assert out.shape == (size, 32) and not out.any()
    assert not any(core.grad.any() for core in case.cores)


def test_table_without_ids_between_tables_with_ids(device):
    case = Case.draw(device, [TTShape.choose(900, 32, 32)] * 4)
    case.lengths[[0, 2]] = 0
    case.ids = case.ids[: case.lengths.sum()]
    case.check()


def test_gradient_may_have_any_strides(device):
    case = Case.draw(device, [TTShape.choose(900, 32, 32)])
    out, wide = case.run(), torch.randn(24, 40, device=device)
    for grad in wide[:, 4:36], wide[:, 1:33], wide[:1, :32].expand(24, 32), wide[0, 0].expand(24, 32):
        strided = torch.autograd.grad(out, case.cores, grad, retain_graph=True)
        plain = torch.autograd.grad(out, case.cores, grad.contiguous(), retain_graph=True)
        torch.testing.assert_close(strided, plain, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("sequences", [False, True])
def test_two_three_and_four_cores_together(device, sequences):
    shapes = [TTShape.choose(5000, 16, ranks) for ranks in ([8], (8, 8), (5, 8, 8))]
    case = Case.draw(device, shapes, weighted=not sequences, sequences=sequences)
    for _ in range(2):
        case.check()
        for core in case.cores:
            core.data.normal_()


def test_allowing_tf32_loses_no_accuracy(kernel_device):
    Case.draw(kernel_device, [TTShape.choose(5000, 32, 32)], allow_tf32=True).check()


@pytest.mark.parametrize("magnitude", [1e-30, 1e-12, 1e12, 1e30])
def test_gradients_of_any_magnitude(kernel_device, magnitude):
    Case.draw(kernel_device, [TTShape.choose(5000, 32, 32)]).check(magnitude)


@pytest.mark.parametrize("scales", [(1e-15, 1e15, 1.0), (1e10, 1e-20, 1e10)])
def test_cores_of_any_magnitude(kernel_device, scales):
    case = Case.draw(kernel_device, [TTShape.choose(5000, 32, 32)])
    for core, scale in zip(case.cores, scales, strict=True):
        core.data *= scale
    case.check()


@pytest.mark.gpu
def test_a_slice_with_very_many_groups_keeps_its_accuracy():
    """Tensor cores round their sums towards zero, which adds up over a long chain of products."""
    table = TTShape.choose(240_000, 32, 32, (60_000, 1, 4))
    Case.draw("cuda", [table], size=4000, longest=100, ids="uniform").check()


@pytest.mark.parametrize("ids", ["uniform", "skewed"])
@pytest.mark.parametrize("longest", [3, 100])
@pytest.mark.parametrize("sequences", [False, True])
def test_the_cpu_is_right_across_spans_rounds_and_chunks(ids, longest, sequences):
    shapes = [TTShape.choose(4000, 250, 4), TTShape.choose(10**6, 250, (3, 5))]
    options = {"weighted": not sequences, "sequences": sequences, "workspace_bytes": 2**20}
    Case.draw("cpu", shapes, size=100, longest=longest, ids=ids, **options).check()


@pytest.mark.parametrize(
    ("rows", "dim", "ranks", "size", "longest", "ids", "weighted"),
    [
        (10**7, 128, 32, 6000, 20, "uniform", False),
        (10**7, 128, 32, 6000, 20, "skewed", True),
        (10**5, 256, 2, 60000, 2, "uniform", True),
        (10**9, 16, 32, 3000, 20, "uniform", False),
        (10**7, 64, [8], 6000, 20, "uniform", False),
    ],
)
def test_the_cpu_keeps_to_its_workspace(rows, dim, ranks, size, longest, ids, weighted):
    workspace, shapes = 16 * 2**20, [TTShape.choose(rows, dim, ranks)]
    case = Case.draw("cpu", shapes, size=size, longest=longest, ids=ids, weighted=weighted, workspace_bytes=workspace)
    with torch.profiler.profile(profile_memory=True) as profiler:
        out = case.run()
        out.backward(out.detach())
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    gradients = sum(core.nbytes for core in case.cores) + (case.weights.nbytes if weighted else 0)
    assert 0 < max(itertools.accumulate(sizes)) - out.nbytes - gradients < workspace
