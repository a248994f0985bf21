"""What release 4e16c81 stored opens whole.

The files were written with torch 2.13 and TorchRec 1.8.0, from made-up data. The pickled model
need only load on that stack.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

from flowtt_torchrec import compress, decompress, grow, load_checkpoint, prepare_for_inference
from tests.dlrm.runs import flowtt
from tests.released import model_4e16c81 as model

STORED = Path(__file__).with_name("4e16c81")
OUTPUTS = torch.load(STORED / "outputs.pt", weights_only=True)
on_the_stack_that_pickled = pytest.mark.skipif(
    not torch.__version__.startswith("2.13"), reason="a pickled model belongs to its stack"
)


def same(got, name="loaded"):
    torch.testing.assert_close(got, OUTPUTS[name], rtol=1e-4, atol=1e-5)


def test_checkpoint_of_two_ranks_with_its_optimizer():
    collections = model.build()
    model.add_adagrad(collections)
    assert load_checkpoint(STORED / "two-ranks", collections) == {"step": 3}
    same(loaded := model.outputs(collections))
    loaded.sub(1).square().mean().backward()
    same(model.outputs(collections), "after_a_step")


def test_state_dict_serves_and_decompresses():
    collections = model.build()
    collections.load_state_dict(torch.load(STORED / "state_dict.pt", weights_only=True))
    served = {
        name: prepare_for_inference(each, [model.batch()], gpu_bytes=1e9, count_every=1)
        for name, each in collections.items()
    }
    same(model.outputs(served))
    assert list(served["own"].rebalance().tables) == ["plain", "ordered", "grouped", "small"]
    same(model.outputs(served))
    same(model.outputs(decompress(collections)))


def test_checkpoint_and_state_dict_load_into_the_tables_that_like_builds():
    state = torch.load(STORED / "state_dict.pt", weights_only=True)
    collections = compress(decompress(model.build()), like=state, from_weights=False)
    collections.load_state_dict(state)
    same(model.outputs(collections))

    collections = compress(decompress(model.build()), like=STORED / "two-ranks", from_weights=False)
    model.add_adagrad(collections)
    assert load_checkpoint(STORED / "two-ranks", collections) == {"step": 3}
    loaded = model.outputs(collections)
    same(loaded)
    loaded.sub(1).square().mean().backward()
    same(model.outputs(collections), "after_a_step")


@on_the_stack_that_pickled
def test_pickled_model():
    same(model.outputs(torch.load(STORED / "whole_model.pt", weights_only=False)))


@on_the_stack_that_pickled
def test_a_pickled_table_whose_way_of_drawing_is_gone_can_grow_and_start_again():
    collections = grow(torch.load(STORED / "whole_model.pt", weights_only=False), {"grouped": 9000})
    same(model.outputs(collections))
    collections["own"].reset_parameters()
    assert collections["own"].embedding_bags["grouped"].rebuild().std().item() == pytest.approx(18_000**-0.5, rel=0.01)


@pytest.mark.parametrize(
    ("name", "flags", "data"), [("criteo", model.CRITEO, "prepared"), ("amazon", model.AMAZON, "log.csv")]
)
def test_run_predicts_and_resumes(tmp_path, monkeypatch, name, flags, data):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    monkeypatch.chdir(folder)
    flowtt("predict", "--checkpoint", name, "--data", data, "--output", "new.csv")
    old, new = (
        [float(row["probability"]) for row in csv.DictReader((folder / file).open())]
        for file in (f"{name}-scores.csv", "new.csv")
    )
    assert new == pytest.approx(old, abs=1e-4)
    steps = json.loads((folder / name / "metrics.json").read_text())["steps"]
    flowtt("train", *flags, "--epochs", "2", "--resume")
    assert json.loads((folder / name / "metrics.json").read_text())["steps"] == 2 * steps


def test_cost_model(capsys):
    flowtt("plan", "--world-size", "2", "--cost-model", STORED / "costs.json")
    assert "table_wise" in capsys.readouterr().out
