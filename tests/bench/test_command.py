import dataclasses
import gzip
import io
import json
from unittest import mock

import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from flowtt_torchrec import compress
from flowtt_torchrec.bench import custom, offload, reference, step, subjects, workloads
from flowtt_torchrec.bench.measure import Settings
from flowtt_torchrec.bench.workloads import WORKLOADS
from flowtt_torchrec.commands.bench import bench
from flowtt_torchrec.errors import InputError

LENGTHS = torch.tensor([[1, 0, 2, 1], [3, 1, 0, 2]])
OFFSETS = torch.tensor([0, 1, 1, 3, 4, 7, 8, 8, 10])
IDS = torch.tensor([5, 99, 7, 0, 1, 2, 3, 499, 4, 6])


def saved(*values):
    file = io.BytesIO()
    torch.save(values, file)
    return gzip.compress(file.getvalue())


@pytest.fixture
def trace(tmp_path):
    (path := tmp_path / "trace $x_.pt.gz").write_bytes(saved(IDS, OFFSETS, LENGTHS))
    return path


def test_reports_own_tables_and_a_trace(tmp_path, trace, capsys):
    bench(tmp_path, table=["1_000x16x3", "500X32"], trace=trace, batch_size=2, repeats=2, weighted=True, cpu=True)
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [(result["workload"], result["lookups"]) for result in results] == [("tables", 8), (trace.name, 5)]
    for result in results:
        assert result["tt"]["train_ms"] > 0 and result["dense"]["forward_ms"] > 0
        assert 0 < result["tt"]["relative_error"] < 1e-5
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert f"| {trace.name} | 5 |" in capsys.readouterr().out


def test_trace_batches_are_runs_of_its_samples(trace):
    workload = custom.from_trace(trace, 8, 2)
    assert [table.rows for table in workload.tables] == [100, 500]
    second = [(ids.tolist(), lengths.tolist()) for ids, lengths in workload.batch(1, "cpu")]
    assert second == [([99, 7, 0], [2, 1]), ([4, 6], [0, 2])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(IDS, OFFSETS, LENGTHS)[:-20], "is not a trace"),
        (saved(IDS, OFFSETS), "is not a trace"),
        (saved(IDS[1:], OFFSETS, LENGTHS), "offsets must match"),
        (saved(-IDS, OFFSETS, LENGTHS), "integers from 0"),
        (saved(IDS, OFFSETS, io.BytesIO), "not a file of plain tensors"),
    ],
    ids=["truncated", "two parts", "too few ids", "negative", "an object"],
)
def test_bad_trace_is_refused(trace, content, message):
    trace.write_bytes(content)
    with pytest.raises(InputError, match=message):
        custom.from_trace(trace, 8, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workload": ["meta"]}, "is not one of meta-40"),
        ({"table": ["100"]}, "is not ROWSxDIM"),
        ({"table": ["100x5000"]}, "embedding_dim must be"),
        ({"table": ["100x10"]}, "multiples of 4"),
        ({"offload": True}, "leave --cpu out"),
        ({"ratio": 30, "tt_ranks": 8}, "not both"),
        ({"table": ["1000x16"], "ratio": 1e6}, "cannot fit"),
        ({"optimizer": "lamb"}, "is not one of sgd"),
    ],
)
def test_bad_option_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        bench(tmp_path, cpu=True, **options)


def test_wrong_result_is_not_timed(tmp_path, monkeypatch):
    right = subjects.TTSubject.__call__
    monkeypatch.setattr(
        subjects.TTSubject, "__call__", lambda *arguments: right(*arguments) * (1 + 5 * reference.TOLERANCE)
    )
    with pytest.raises(RuntimeError, match="the output of TT table 0 is wrong"):
        bench(tmp_path, table=["1000x16"], batch_size=8, cpu=True)
    assert not (tmp_path / "bench.json").exists()


def test_workloads_repeat_for_a_seed_and_stay_in_their_tables():
    workload = WORKLOADS["kaggle"]
    batches = [workload.batch(seed, "cpu") for seed in (0, 0, 1)]
    for table, (first, lengths), (again, _), (other, _) in zip(workload.tables, *batches, strict=True):
        assert torch.equal(first, again) and not torch.equal(first, other)
        assert len(first) == lengths.sum() == 8192 and 0 <= first.min() <= first.max() < table.rows


def test_a_whole_step_is_timed_beside_dense(tmp_path, monkeypatch, capsys):
    rows = ",".join(["60000"] + ["10"] * 25)
    monkeypatch.setitem(
        step.MODELS, "kaggle", dataclasses.replace(step.MODELS["kaggle"], num_embeddings_per_feature=rows)
    )
    bench(tmp_path, step=["kaggle"], batch_size=8, repeats=1, cpu=True)
    (result,) = json.loads((tmp_path / "bench.json").read_text())["steps"]
    assert f"| kaggle |  |  | {result['tt_ms']:.2f} | {result['dense_ms']:.2f} |" in capsys.readouterr().out


@pytest.mark.parametrize("ids", [None, "uniform"])
def test_a_sequence_workload_is_checked_and_timed(tmp_path, monkeypatch, ids):
    monkeypatch.setitem(WORKLOADS, "seq-128", workloads.sequences(1000, 16, 3, 50))
    bench(tmp_path, workload=["seq-128"], ids=ids, repeats=1, cpu=True)
    (result,) = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert 0 < result["tt"]["relative_error"] < 1e-5 and result["dense"]["relative_error"] == 0
    assert ids or result["lookups"] == 150


def test_a_ratio_times_the_tables_that_compress_makes():
    workload = WORKLOADS["mlperf"].compressed(30, 16)
    meta = torch.device("meta")
    dense = [EmbeddingBagConfig(table.rows, table.dim, f"t{place}") for place, table in enumerate(workload.tables)]
    expected = compress(EmbeddingBagCollection(dense, device=meta), ratio=30, group_size=16)
    timed = subjects.TTSubject(workload.tables, meta, "sgd", False).module
    assert str(timed.embedding_bags) == str(expected.embedding_bags)


def test_rows_in_host_memory_are_pinned_and_no_batch_repeats(monkeypatch):
    made, seen = [], []
    monkeypatch.setattr(subjects, "row_divisor", lambda *_: 1)
    with mock.patch.object(subjects, "SplitTableBatchedEmbeddingBagsCodegen", lambda *a, **k: made.append((*a, k))):
        subjects.DenseSubject(WORKLOADS["mlperf"].tables, torch.device("cuda"), "sgd", False, on_host=True)
    ((specs, options),) = made
    assert options["uvm_host_mapped"] and {spec[2].name for spec in specs} == {"MANAGED_CACHING"}
    assert sum(4 * rows * dim for rows, dim, *_ in specs) <= subjects.MOST_HOST_BYTES

    right = subjects.DenseSubject.adapt
    monkeypatch.setattr(subjects.DenseSubject, "adapt", lambda own, batch: seen.append(batch) or right(own, batch))
    monkeypatch.setattr(offload, "WARM_STEPS", 2)
    workload = custom.from_shapes(["5000x16x3"], 8, 16, workloads.zipf_ids)
    result = offload.compare_offload("tables", workload, Settings(torch.device("cpu"), repeats=2))
    assert result.offload_ms > 0 and len({tuple(batch[0][0].tolist()) for batch in seen}) == 4


@pytest.mark.gpu
def test_rows_in_host_memory_are_timed(tmp_path):
    bench(tmp_path, table=["1000000x16x3"], batch_size=256, repeats=2, offload=True)
    (result,) = json.loads((tmp_path / "bench.json").read_text())["offloads"]
    assert result["offload_ms"] > 0 and result["tt_ms"] > 0


def test_a_ratios_hot_rows_are_filled_before_they_are_timed():
    workload = custom.from_shapes(["60000x16x3"], 32, 64, workloads.zipf_ids).compressed(20, None)
    subject = subjects.TTSubject(workload.tables, torch.device("cpu"), "adagrad", False)
    inputs = subject.adapt(workload.batch(0, "cpu"))
    assert subject.check(inputs, torch.randn(64, 16)) < 1e-5
    assert set(subject.module.embedding_bags["t0"].hot.held()[0].tolist()) == set(inputs.ids.tolist())
