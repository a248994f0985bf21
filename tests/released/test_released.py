"""Both promises: programs written against a release keep working, and what it stored opens whole.

The files were written with torch 2.13 and TorchRec 1.8.0, from made-up data. The pickled model need only load there.
"""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flowtt_torchrec
from flowtt_torchrec import decompress, load_checkpoint, prepare_for_inference
from tests.released import model

STORED = Path(__file__).with_name("4e16c81")
OUTPUTS = torch.load(STORED / "outputs.pt", weights_only=True)


def same(got, name="loaded"):
    torch.testing.assert_close(got, OUTPUTS[name], rtol=1e-4, atol=1e-5)


def flowtt(folder, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "flowtt_torchrec", *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_exports():
    assert set(flowtt_torchrec.__all__) >= {
        "TTEmbeddingBagCollection", "TTEmbeddingBagCollectionSharder", "TTEmbeddingBagConfig", "compress", "decompress",
        "get_default_sharders", "grouped_config", "load_checkpoint", "load_fbtt", "make_planner",
        "order_from_interactions", "order_from_table", "prepare_for_inference", "save_checkpoint",
    }  # fmt: skip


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
    assert served["own"].rebalance().tables.keys() == served["own"].placement.tables.keys()
    same(model.outputs(decompress(collections)))


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="a pickled model belongs to its stack")
def test_pickled_model():
    same(model.outputs(torch.load(STORED / "whole_model.pt", weights_only=False)))


@pytest.mark.parametrize(
    ("name", "flags", "data"), [("criteo", model.CRITEO, "prepared"), ("amazon", model.AMAZON, "log.csv")]
)
def test_run_predicts_and_resumes(tmp_path, name, flags, data):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    flowtt(folder, "predict", "--checkpoint", name, "--data", data, "--output", "new.csv")
    old, new = (
        [float(row["probability"]) for row in csv.DictReader((folder / file).open())]
        for file in (f"{name}-scores.csv", "new.csv")
    )
    assert new == pytest.approx(old, abs=1e-4)
    steps = json.loads((folder / name / "metrics.json").read_text())["steps"]
    flowtt(folder, "train", *flags, "--epochs", "2", "--resume")
    assert json.loads((folder / name / "metrics.json").read_text())["steps"] == 2 * steps


def test_cost_model():
    flowtt(STORED, "plan", "--world-size", "2", "--cost-model", "costs.json")
