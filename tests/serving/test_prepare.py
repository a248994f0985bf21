"""The budget, the objective and rebalancing."""

import re
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

from flowtt_torchrec import TTEmbeddingBagCollection, load_for_inference, prepare_for_inference
from flowtt_torchrec.serving import balancer, model, traffic
from flowtt_torchrec.serving.options import Option, choose
from tests.conftest import CUDA
from tests.modules.helpers import tt
from tests.reference import assert_close
from tests.serving.helpers import ROWS, assert_same_output, requests, trained

CPU, PLENTY = torch.device("cpu"), 10**9


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(balancer, "CALLS_PER_PROBE", 1)
    monkeypatch.setattr(traffic, "PROBES", 1)
    monkeypatch.setattr(model, "P99_CALLS", 1)


def measure_as(monkeypatch, **ms_by_kind):
    """Placements are still run, but each table's form is said to take a fixed time."""
    real = balancer.Balancer.median_ms

    def median_ms(self, engines, probes):
        real(self, engines, probes)
        return sum(ms_by_kind.get(form.kind, 0) for engine in engines for form in engine.forms)

    monkeypatch.setattr(balancer.Balancer, "median_ms", median_ms)


def least_bytes(*arguments, **options):
    for _ in range(2):  # The first call also allocates cuBLAS's workspace.
        with pytest.raises(ValueError, match="gpu_bytes=0 cannot be met") as refusal:
            prepare_for_inference(*arguments, gpu_bytes=0, **options)
    return int(re.search(r"at least ([\d,]+)", str(refusal.value))[1].replace(",", ""))


def forms(served):
    return {name: table.form for name, table in served.placement.tables.items()}


def test_dlrm_gives_the_same_logits_and_is_frozen(device):
    tables = [tt("user", ROWS, 16, ["user"]), EmbeddingBagConfig(ROWS, 16, "item", feature_names=["item", "friend"])]
    dlrm = DLRM(TTEmbeddingBagCollection(tables), 3, [16], [8, 1])
    *samples, new = [(torch.randn(6, 3), features) for features in requests(3)]
    expected = dlrm(*new).detach()
    served = prepare_for_inference(dlrm, iter(samples), gpu_bytes=PLENTY, p99_ms=1e6, device=device)
    assert all(parameter.requires_grad and parameter.is_cpu for parameter in dlrm.parameters())
    for parameter in dlrm.parameters():
        parameter.data.zero_()
    assert_close(served(*new), expected)
    assert_close(served(new[0].to(device), sparse_features=new[1].to(device)), expected)
    assert not served(*new).requires_grad and not served.train().training
    assert re.search(r"item +dense .*predicted P99 \d", str(served.placement), re.DOTALL)
    with pytest.raises(RuntimeError, match="save the trained model"):
        served.state_dict()


def test_least_budget_that_a_refusal_names_is_met(device):
    source, samples = trained(), requests(2)
    least = least_bytes(source, samples, device=device)
    served = prepare_for_inference(source, samples, gpu_bytes=least, device=device)
    assert forms(served) == {"user": "tt", "country": "host", "item": "tt", "wide": "host"}
    assert served.placement.gpu_bytes == least
    assert_same_output(served, source, requests()[0], device)


@pytest.mark.parametrize(("mebibytes", "workspace"), [(400, 384), (300, 192), (100, 96)])
def test_the_workspace_shrinks_to_meet_a_budget_and_is_saved(monkeypatch, tmp_path, mebibytes, workspace):
    measured = model.scratch_bytes

    def with_a_full_workspace(calls, collections, device):
        (collection,) = collections
        return measured(calls, collections, device) + collection.tables.workspace_bytes

    monkeypatch.setattr(model, "scratch_bytes", with_a_full_workspace)
    source, samples = trained(), requests(2)
    others = least_bytes(source, samples, device=CPU) - 96 * 2**20
    assert 0 < others < 96 * 2**20
    served = prepare_for_inference(source, samples, gpu_bytes=others + mebibytes * 2**20, device=CPU)
    served.save(tmp_path / "frozen")
    for each in served, load_for_inference(tmp_path / "frozen", source, device=CPU):
        assert each.module.tables.workspace_bytes == workspace * 2**20
        assert_same_output(each, source, requests()[0], CPU)


@pytest.mark.gpu
def test_a_large_request_stays_within_a_budget_below_the_workspace():
    source = TTEmbeddingBagCollection([tt("user", 10**7, 128, ["user"], 32)], device="cuda")
    ids = torch.randint(10**7, (10**6,), device="cuda")
    features = KeyedJaggedTensor(["user"], ids, lengths=torch.full((1000,), 1000, device="cuda"))
    expected = source(features).values().detach()
    before = torch.cuda.memory_allocated()
    # A request and two graphs have a workspace each.
    served = prepare_for_inference(source, [features], gpu_bytes=4e8)
    torch.cuda.reset_peak_memory_stats()
    assert_close(served(features).values(), expected)
    assert torch.cuda.max_memory_allocated() - before <= 4e8


def test_dense_tables_come_first_and_caches_take_the_rest(device, monkeypatch):
    measure_as(monkeypatch, tt=2, cached=1)
    source, samples = trained(), requests(3, longest=20)
    budget = least_bytes(source, samples, device=device) + ROWS * 8 * 4 + 12_000
    served = prepare_for_inference(source, samples, gpu_bytes=budget, device=device)
    assert forms(served) == {"user": "cached", "country": "dense", "item": "cached", "wide": "host"}
    assert served.placement.gpu_bytes <= budget
    assert_same_output(served, source, requests(longest=20)[0], device)


@pytest.mark.parametrize("fastest", ["tt", "cached", "dense"])
def test_form_that_measures_fastest_is_taken(monkeypatch, fastest):
    measure_as(monkeypatch, **{"tt": 2, "cached": 2, "dense": 2} | {fastest: 1})
    source = TTEmbeddingBagCollection([tt("user", ROWS, 16, ["user"])])
    assert forms(prepare_for_inference(source, requests(2), gpu_bytes=PLENTY, device=CPU)) == {"user": fastest}


def test_objective_is_refused_with_the_best_latency_and_later_warned_of(monkeypatch):
    measure_as(monkeypatch, tt=5000, cached=4000, dense=3000)
    source = TTEmbeddingBagCollection([tt("user", ROWS, 16, ["user"])])
    with pytest.raises(ValueError, match=r"p99_ms=2500 cannot be met.* predicted P99 of 3e\+03 ms"):
        prepare_for_inference(source, requests(2), gpu_bytes=PLENTY, p99_ms=2500, device=CPU)
    served = prepare_for_inference(source, requests(2), gpu_bytes=PLENTY, p99_ms=3500, device=CPU)
    measure_as(monkeypatch, tt=5000, cached=4000, dense=6000)
    with pytest.warns(RuntimeWarning, match="p99_ms=3500 cannot be met"):
        assert served.rebalance().tables["user"].form == "cached"


def test_collections_share_one_budget():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.idle = (
                EmbeddingBagCollection([EmbeddingBagConfig(ROWS, 8, "t", feature_names=["user"])]) for _ in range(3)
            )

        def forward(self, features):
            return self.left(features).values() - self.right(features).values()

    towers, samples = Towers(), requests(2)
    budget = least_bytes(towers, samples, device=CPU) + ROWS * 8 * 4 * 2.5
    served = prepare_for_inference(towers, samples, gpu_bytes=budget, device=CPU)
    assert forms(served) == {"left.t": "dense", "right.t": "dense", "idle.t": "host"}
    assert_close(served(samples[0]), towers(samples[0]))


@pytest.mark.parametrize("device", ["cpu", CUDA], indirect=True)
def test_rebalance_follows_the_hot_ids_within_the_budget_while_requests_go_on(device, monkeypatch):
    measure_as(monkeypatch, tt=2, cached=1, dense=3)
    source = TTEmbeddingBagCollection([tt(name, ROWS, 16, [name]) for name in ("user", "item")])
    samples, shifted = ([each.to(device) for each in requests(4, size=40, longest=99, hot=hot)] for hot in (0, 1500))
    expected = [source(features.to(CPU)).values().detach() for features in shifted]
    budget = least_bytes(source, samples, device=device) + 30_000
    before = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    served = prepare_for_inference(source, samples, gpu_bytes=budget, count_every=2, device=device)

    def cached(row):
        return [form.ids is not None and row in form.ids for form in served.module.engine.forms]

    assert cached(0) == [True, True] and cached(1500) == [False, False]
    for features in shifted * 3:
        served(features)
        served.module.log.wait()
    live_bytes, build = [], served.module.tables.build

    def counted_build(table, form):
        live_bytes.append(served.module.engine.added_bytes + served.module.tables.bytes_of(table, form))
        return build(table, form)

    monkeypatch.setattr(served.module.tables, "build", counted_build)
    rebalancer = threading.Thread(target=served.rebalance)
    rebalancer.start()
    answered = 0
    while rebalancer.is_alive() or answered < len(shifted):
        assert_close(served(shifted[answered % 4]).values(), expected[answered % 4])
        answered += 1
    assert cached(1500) == [True, True] and cached(0) == [False, False]
    assert max(live_bytes) <= 30_000
    assert device.type == "cpu" or torch.cuda.max_memory_allocated() - before <= budget


def test_counted_requests_are_copies_and_bad_ids_in_them_do_no_harm(kernel_device):
    source, (good, bad) = trained(on_bad_id="raise"), requests(2)
    served = prepare_for_inference(source, [good], gpu_bytes=PLENTY, count_every=1, device=kernel_device)
    bad = bad.to(kernel_device)
    bad.values()[::2] = -5
    served(bad)
    sent = bad.values().to(CPU, copy=True)
    bad.values().zero_()
    with pytest.raises(IndexError, match="id -5 is out of range"):
        served.check_ids()
    ((logged, _),) = served.module.log.requests()
    assert torch.equal(logged.ids, sent)
    served.rebalance()
    served.check_ids()


def test_cache_is_timed_on_ids_that_it_has_not_seen():
    source = TTEmbeddingBagCollection([tt("user", 10**6, 16, ["user"])])
    served = prepare_for_inference(source, requests(2, size=50), gpu_bytes=10**7, device=CPU)
    layout, logged = served.module.tables.layout, served.module.log.requests()
    counts, batch = traffic.count(layout, 0, logged), logged[0].batch
    new = traffic.as_if_new(layout, batch, {0: counts}).ids
    own = torch.arange(len(new)) >= batch.offsets[-51]
    once = own & torch.from_numpy(np.isin(batch.ids, counts.ids[counts.counts == 1]))
    assert once.any() and torch.equal(new != batch.ids, once)


def test_bytes_go_where_they_save_most():
    def options(*pairs):
        return [Option("", 0, size, ms) for size, ms in pairs]

    # The second table's first step alone would not pay, as with a cache's index.
    tables = [options((0, 9), (10, 6), (30, 5)), options((0, 9), (8, 8.9), (10, 1)), options((0, 99), (1000, 0))]
    for budget, sizes in (9, [0, 8, 0]), (10, [0, 10, 0]), (25, [10, 10, 0]), (40, [30, 10, 0]):
        assert [option.bytes for option in choose(tables, budget)] == sizes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": nn.Linear(1, 1)}, "Linear holds no EmbeddingBagCollection"),
        ({"model": trained(device="meta")}, "is on the meta device"),
        ({"sample_batches": []}, "got none"),
        ({"sample_batches": iter(int, 1)}, "got more"),
        ({"sample_batches": requests()[0]}, "give a list"),
        ({"gpu_bytes": float("nan")}, "gpu_bytes must be"),
        ({"p99_ms": 0}, "p99_ms must be above 0"),
        ({"core_dtype": torch.int8}, "core_dtype must be"),
        ({"graph_batch_size": 10**9}, "graph_batch_size must be"),
        ({"count_every": -1}, "count_every must not"),
        ({"device": "meta"}, "not on meta"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        prepare_for_inference(**{"model": trained(), "sample_batches": requests(), "gpu_bytes": PLENTY} | change)


def test_cores_that_overflow_fp16_are_refused():
    source = trained()
    source.embedding_bags["item"].cores[1].data[0] = 1e6
    with pytest.raises(ValueError, match=r"table 'item'.* not finite in torch\.float16"):
        prepare_for_inference(source, requests(), gpu_bytes=PLENTY, core_dtype=torch.float16)


def test_a_dense_table_may_be_wider_than_any_tt_table(device):
    bags = EmbeddingBagCollection([EmbeddingBagConfig(ROWS, 4100, "item", feature_names=["item"])])
    served = prepare_for_inference(bags, requests(), gpu_bytes=PLENTY, device=device)
    assert forms(served) == {"item": "dense"}
    assert_same_output(served, bags, requests()[0], device)
