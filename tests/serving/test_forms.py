"""Every form, on every path, gives the trained model's output."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingBagCollection
from flowtt_torchrec.ops import frozen
from flowtt_torchrec.ops.cuda import family, runtime
from flowtt_torchrec.ops.lookup import MIN_WORKSPACE_BYTES
from tests.modules.helpers import stock_twin, tt
from tests.ops.test_kernel_paths import group_by
from tests.reference import assert_close
from tests.serving.helpers import KEYS, ROWS, assert_same_output, in_forms, requests, trained

MIXED = ("cached", "host", "tt", "dense")
PLACEMENTS = [("tt", "host", "tt", "host"), ("cached", "dense", "cached", "dense"), ("dense",) * 4, MIXED]


def expected_of(model):
    """Stock TorchRec on the rebuilt tables."""
    twin = stock_twin(model)
    for name, table in model.embedding_bags.items():
        if getattr(table, "order", None) is not None:
            twin.embedding_bags[name].weight.data = twin.embedding_bags[name].weight.data[table.order.long()]
    return twin


@pytest.fixture(params=["bitmap", "sparse", "sort"])
def grouped(request, monkeypatch):
    monkeypatch.setattr(family, "FEW_BAGS_MAX_LENGTH", 0)
    group_by(monkeypatch, request.param)


@pytest.mark.parametrize("kinds", PLACEMENTS)
@pytest.mark.parametrize("weighted", [False, True])
def test_one_hot_few_and_long_bags(device, kinds, weighted):
    model = trained(weighted)
    served, twin = in_forms(model, device, kinds), expected_of(model)
    for longest, dtype in (1, torch.int64), (20, torch.int32), (200, torch.int64):
        (features,) = requests(size=3, longest=longest, weighted=weighted, dtype=dtype)
        assert_same_output(served, twin, features, device)


@pytest.mark.parametrize("weighted", [False, True])
def test_requests_of_one_form_share_their_launches(kernel_device, monkeypatch, weighted):
    monkeypatch.setattr(frozen, "KEPT_FORMS", 5)
    model = trained(weighted)
    served, twin = in_forms(model, kernel_device, PLACEMENTS[1]), expected_of(model)
    for size, longest, dtype in itertools.product((2, 3), (1, 9, 0, 4, 200), (torch.int64, torch.int32)):
        for features in requests(3, size, longest, weighted, dtype=dtype):
            assert_same_output(served, twin, features, kernel_device)
    (features,) = requests(1, 3, 4, weighted, dtype=torch.int32)
    features.values().fill_(-1)
    assert not served(features.to(kernel_device)).values().cpu().any()
    with pytest.warns(RuntimeWarning, match="id -1 is out of range"):
        served.poll()


def test_each_size_of_request_takes_its_own_path(emulated):
    served = in_forms(trained(), torch.device("cpu"), MIXED)
    for longest, kernel in (1, "one_hot"), (20, "few_bags"), (200, "pool_scaled"):
        emulated.launched.clear()
        served(requests(longest=longest)[0])
        assert emulated.launched[-2:] == [kernel, "gather"]
        assert len(emulated.launched) == (10 if kernel == "pool_scaled" else 2)


@pytest.mark.parametrize("longest", [1, 20, 200])
def test_cached_rows_are_read_and_not_rebuilt(device, longest):
    model = TTEmbeddingBagCollection([tt("user", ROWS, 16, ["user"])])
    served, twin = in_forms(model, device, ["cached"]), expected_of(model)
    served.engine.stored[0].rows.mul_(2)
    twin.embedding_bags["user"].weight.data[::3] *= 2
    assert_same_output(served, twin, requests(size=9, longest=longest)[0], device)


def test_cached_rows_are_pooled_once_over_many_rounds_and_spans(kernel_device, grouped):
    """The row buffer takes about 10,000 rows, and a sort 7,281 ids when two features read one key."""
    tables = [tt(name, 20_000, 16, [name, "friend"]) for name in ("user", "item")]
    model = TTEmbeddingBagCollection(tables, workspace_bytes=MIN_WORKSPACE_BYTES)
    served = in_forms(model, kernel_device, ["cached"] * 2, cached=np.r_[0:20_000:2])
    lengths = torch.tensor([0, 1, 0, 1, 1]).repeat_interleave(40) * 250
    features = KeyedJaggedTensor(list(KEYS), torch.randint(20_000, (int(lengths.sum()),)), lengths=lengths)
    assert_same_output(served, expected_of(model), features, kernel_device)


def test_making_a_table_dense_does_not_turn_a_sparse_grouping_into_a_bitmap(emulated, monkeypatch):
    """A bitmap can take far more workspace. Each table has about 200 cells."""
    monkeypatch.setattr(family, "SPARSE_FIXED_CELLS", 300)
    monkeypatch.setattr(family, "SPARSE_CELLS_PER_LOOKUP", 0)
    for kind in "tt", "dense":
        in_forms(trained(), torch.device("cpu"), ["tt", "host", kind, "host"])(requests(longest=200)[0])
    assert emulated.launched.count("mark_cells") == 2


def test_request_that_never_misses(kernel_device, grouped):
    model = trained()
    served = in_forms(model, kernel_device, PLACEMENTS[1], cached=np.arange(ROWS))
    assert_same_output(served, expected_of(model), requests(longest=20)[0], kernel_device)


@pytest.mark.parametrize("weighted", [False, True])
def test_graph_takes_any_batch_within_its_capacity(kernel_device, weighted, monkeypatch):
    monkeypatch.setattr(family, "FEW_BAGS_MAX_LENGTH", 0)
    model = trained(weighted)
    served, twin = in_forms(model, kernel_device, MIXED, graph=(8, 500)), expected_of(model)
    launched = getattr(runtime.gpu_of(kernel_device), "launched", None)
    outputs = []
    for size, longest, replayed in (8, 15, True), (1, 20, True), (5, 9, True), (9, 9, False), (8, 60, False):
        (features,) = requests(
            size=size, longest=longest, weighted=weighted, dtype=(torch.int32, torch.int64)[size % 2]
        )
        if launched is not None:
            launched.clear()
        outputs.append((served(features.to(kernel_device)).values(), twin(features).values()))
        assert launched is None or ("restage" in launched) == replayed
    for pair in outputs:
        assert_close(*pair)
    assert_same_output(served, twin, features.permute([4, 3, 2, 1]), kernel_device)


@pytest.mark.parametrize(("dtype", "most"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
def test_16_bit_cores_give_the_rounded_model_and_report_its_error(device, dtype, most):
    model = trained()
    served, exact = in_forms(model, device, MIXED, dtype), expected_of(model)
    for name in "user", "item":
        for core in model.embedding_bags[name].cores:
            core.data = core.data.to(dtype).float()
    rounded = expected_of(model)
    for longest in 1, 200:
        assert_same_output(served, rounded, requests(longest=longest)[0], device)
    before, after = (twin.embedding_bags["user"].weight.detach() for twin in (exact, rounded))
    error = float((before - after).norm() / before.norm())
    assert served.tables.core_errors[0] == pytest.approx(error, rel=0.1)
    assert error < most


def test_awkward_shapes(device):
    tables = [tt("user", ROWS, 17, ["user"], ranks=(5, 3)), EmbeddingBagConfig(ROWS, 3, "item", feature_names=["item"])]
    model = TTEmbeddingBagCollection(tables)
    for kind in "cached", "dense":
        served = in_forms(model, device, [kind, "dense"])
        for longest in 1, 200:
            assert_same_output(served, expected_of(model), requests(longest=longest)[0], device)


def test_variable_batches_and_empty_ones(device):
    model = trained()
    served, sizes = in_forms(model, device, MIXED), [1, 2, 4, 1, 3]
    lengths = torch.randint(1, 4, (sum(sizes),))
    features = KeyedJaggedTensor(
        list(KEYS),
        torch.randint(ROWS, (int(lengths.sum()),)),
        lengths=lengths,
        stride_per_key_per_rank=[[size] for size in sizes],
        inverse_indices=(list(KEYS), torch.stack([torch.randint(size, (5,)) for size in sizes])),
    )
    assert_same_output(served, expected_of(model), features, device)
    for size in 0, 3:
        assert torch.equal(served(requests(size=size, longest=0)[0].to(device)).values().cpu(), torch.zeros(size, 208))


@pytest.mark.gpu
@pytest.mark.parametrize("longest", [4, 4000])
def test_features_from_the_host_and_from_other_streams(longest):
    model, device = trained(weighted=True), torch.device("cuda", 0)
    served, twin = in_forms(model, device, MIXED), expected_of(model)
    (features,) = requests(size=16, longest=longest, weighted=True)
    assert_close(served(features).values(), twin(features).values())
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same_output(served, twin, features, device)


@pytest.mark.gpu
@pytest.mark.long
def test_threads_on_their_own_streams_share_a_graph():
    model, device = trained(), torch.device("cuda", 0)
    served, twin = in_forms(model, device, MIXED, graph=(64, 10**5)), expected_of(model)

    def client(features):
        expected, features = twin(features).values(), features.to(device)
        with torch.cuda.stream(torch.cuda.Stream()):
            for output in [served(features).values() for _ in range(100)]:
                assert_close(output, expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, requests(4, size=64, longest=200)))


@pytest.mark.parametrize("kinds", PLACEMENTS)
@pytest.mark.parametrize(("bad", "longest"), [(-1, 3), (ROWS + 600, 200)])
def test_bad_id_gives_zeros_and_a_warning_in_every_form(kernel_device, kinds, bad, longest):
    model = trained(weighted=True)
    served, twin = in_forms(model, kernel_device, kinds), expected_of(model)
    (features,) = requests(size=3, longest=longest, weighted=True)
    broken = KeyedJaggedTensor(list(KEYS), features.values().clone(), features.weights().clone(), features.lengths())
    broken.values()[::2], features.weights()[::2] = bad, 0
    assert_close(served(broken.to(kernel_device)).values(), twin(features).values())
    with pytest.warns(RuntimeWarning, match=f"id {bad} is out of range") as caught:
        served(features.to(kernel_device))
    assert {str(warning.message).split("'")[1] for warning in caught} == set(model.embedding_bags)


def test_bad_id_raises_on_the_cpu():
    model = EmbeddingBagCollection([EmbeddingBagConfig(10, 4, "t", feature_names=["user"])])
    features = KeyedJaggedTensor(["user"], torch.tensor([10]), lengths=torch.tensor([1]))
    with pytest.raises(IndexError, match="table 't': id 10 is out of range"):
        in_forms(model, torch.device("cpu"), ["dense"])(features)
