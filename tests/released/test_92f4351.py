"""What release 92f4351 stored opens whole. It was written with torch 2.13 and TorchRec 1.8.0, from made-up data."""

import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingCollection

from flowtt_torchrec import compress, load_checkpoint, load_for_inference
from flowtt_torchrec.modules.config import stock_config
from tests.dlrm.runs import flowtt
from tests.released import model_92f4351 as model
from tests.released.test_4e16c81 import on_the_stack_that_pickled

STORED = Path(__file__).with_name("92f4351")
OUTPUTS = torch.load(STORED / "outputs.pt", weights_only=True)


def same(got, name="loaded"):
    torch.testing.assert_close(got, OUTPUTS[name], rtol=1e-4, atol=1e-5)


def test_checkpoint_of_two_ranks_with_its_optimizer():
    loaded = model.Model().eval()
    model.add_adagrad(loaded)
    assert load_checkpoint(STORED / "two-ranks", loaded) == {"step": 6}
    same(output := loaded(model.batch()))
    output.sub(1).square().mean().backward()
    same(loaded(model.batch()), "after_a_step")


def test_state_dict():
    loaded = model.Model().eval()
    loaded.load_state_dict(torch.load(STORED / "state_dict.pt", weights_only=True))
    same(loaded(model.batch()))


def test_frozen_model():
    served = load_for_inference(STORED / "frozen", model.Model("meta"), device="cpu")
    same(served(model.batch()))
    stored = json.loads((STORED / "frozen" / "manifest.json").read_text())["model"]["placement"]["tables"]
    assert {name: table.form for name, table in served.placement.tables.items()} == dict.fromkeys(stored, "dense")
    # Its budget was worked out for that release's default.
    assert served.module.bags.tables.workspace_bytes == 2**28


def stock_model(device):
    """The model as it was before any table was swapped."""
    stock = model.Model("meta")
    device = torch.device(device)
    stock.bags = EmbeddingBagCollection(list(map(stock_config, stock.bags.embedding_bag_configs())), device=device)
    stock.rows = EmbeddingCollection(list(map(stock_config, stock.rows.embedding_configs())), device=device)
    return stock.eval()


def test_checkpoint_loads_into_the_tables_that_like_builds():
    loaded = compress(stock_model("cpu"), like=STORED / "two-ranks", from_weights=False)
    model.add_adagrad(loaded)
    assert load_checkpoint(STORED / "two-ranks", loaded) == {"step": 6}
    output = loaded(model.batch())
    same(output)
    output.sub(1).square().mean().backward()
    same(loaded(model.batch()), "after_a_step")


def test_state_dict_loads_into_the_tables_that_like_builds():
    state = torch.load(STORED / "state_dict.pt", weights_only=True)
    loaded = compress(stock_model("meta"), like=state).to_empty(device="cpu")
    loaded.load_state_dict(state)
    same(loaded(model.batch()))


def test_frozen_model_loads_into_the_tables_that_like_builds():
    built = compress(stock_model("meta"), like=STORED / "frozen")
    same(load_for_inference(STORED / "frozen", built, device="cpu")(model.batch()))


@on_the_stack_that_pickled
def test_pickled_model(monkeypatch):
    # The pickle names the module of its class so.
    monkeypatch.setitem(sys.modules, "model_92f4351", model)
    same(torch.load(STORED / "whole_model.pt", weights_only=False)(model.batch()))


def test_script_that_holds_the_operator():
    features = model.batch()
    same(torch.jit.load(STORED / "traced.pt")(features.values(), features.lengths()))


@pytest.mark.parametrize(
    ("name", "flags", "data"), [("table", model.TABLE, "prepared"), ("amazon", model.AMAZON, "log.csv")]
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
