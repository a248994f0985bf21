import json
import random

import pytest
import torch
from typer.testing import CliRunner

from flowtt_torchrec import TTEmbeddingBagConfig
from flowtt_torchrec.bench import calibration
from flowtt_torchrec.bench.workloads import TableLoad, Workload, zipf_ids
from flowtt_torchrec.cli import app
from flowtt_torchrec.distributed.planner.cost_model import SHIPPED, CostModel, all_terms, fit
from flowtt_torchrec.distributed.planner.work import Work
from flowtt_torchrec.tt.shape import TTShape


@pytest.mark.parametrize("exponent", [0, 0.8, 1, 1.05, 1.2])
@pytest.mark.parametrize(("rows", "lookups"), [(1_000_000, 20_000), (100_000, 300_000)])
def test_expected_unique_rows_and_prefixes_match_a_drawn_batch(rows, lookups, exponent):
    popularity = (torch.arange(rows, dtype=torch.float64) + 1.5) ** -exponent
    ids = torch.randperm(rows)[torch.multinomial(popularity, lookups, replacement=True)]
    config = TTEmbeddingBagConfig(rows, 16, "item")
    counted, expected = calibration.count_work(config, ids, 1), Work.expected(config.tt_shape, 1, lookups, exponent)
    assert expected.unique_rows == pytest.approx(counted.unique_rows, rel=0.04)
    assert expected.prefixes == pytest.approx(counted.prefixes, rel=0.04)


def random_works(rng):
    shapes = [
        TTShape.choose(10 ** rng.randint(3, 8), *rng.choice(calibration.CLASSES)) for _ in range(rng.randint(1, 9))
    ]
    return [Work.expected(shape, 10 ** rng.uniform(2, 5), 10 ** rng.uniform(2, 7), rng.random()) for shape in shapes]


def test_fitting_noisy_times_predicts_other_workloads():
    rng, truth = random.Random(0), CostModel.load()
    samples = []
    for works in (random_works(rng) for _ in range(90)):
        times = (predict(all_terms(works)) * rng.uniform(0.95, 1.05) for predict in (truth.forward_ms, truth.train_ms))
        samples.append(calibration.Sample(works, works, *times))
    summary = calibration.summarize(samples, {}, "made up")
    assert (summary["fitted_workloads"], summary["held_out_workloads"]) == (60, 30)
    assert all(0.01 < error < 0.05 for error in summary["held_out_median_error"].values())


def test_a_benchmark_workload_is_timed_and_counted(device):
    sample = calibration.measure_benchmark(Workload((TableLoad(5000, 3, (2, 2, 4), (8, 8)),), 50, zipf_ids), device)
    (work,) = sample.counted
    assert work.lookups == 150 > work.unique_rows > work.prefixes > 0
    model = CostModel.load()
    assert (1 + sample.errors(model)["train"]) * sample.train_ms == pytest.approx(
        model.train_ms(all_terms(sample.expected))
    )


def test_no_coefficient_is_negative():
    samples = [{"a": a, "b": b} for a in (1, 2, 3) for b in (0, 1)]
    coefficients = fit(samples, [sample["a"] - 0.5 * sample["b"] for sample in samples])
    assert coefficients["a"] > 0
    assert coefficients["b"] == 0


def test_calibrate_writes_a_model_that_plan_uses(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "CLASSES", ((4, 2), (8, 2), (8, 4)))
    monkeypatch.setattr(calibration, "MIN_WORKLOADS", 9)
    output = str(tmp_path / "costs.json")
    result = CliRunner().invoke(app, ["calibrate", "--cpu", "--seconds=0", "--max-lookups=1000", "--output", output])
    assert "Median error on 3 other workloads" in result.output, result.exception
    result = CliRunner().invoke(app, ["plan", "--num-embeddings-per-feature=100000", "--cost-model", output])
    assert "fitted on CPU" in result.output


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "format version 2"), ({"train": {}}, "lacks 'calls'"), ({"forward": 3}, "not a usable")],
)
def test_an_unusable_cost_model_is_refused(tmp_path, change, message):
    (tmp_path / "costs.json").write_text(json.dumps(json.loads(SHIPPED.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        CostModel.load(tmp_path / "costs.json")
