"""Checkpoints and frozen models on a disk and in S3: two writers, killed writers, and requests that fail."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec import KeyedJaggedTensor

from flowtt_torchrec import (
    TTEmbeddingBagCollection,
    TTEmbeddingBagConfig,
    compress,
    load_checkpoint,
    load_for_inference,
    prepare_for_inference,
    save_checkpoint,
)
from flowtt_torchrec.distributed.checkpoint.folder import Folder
from tests.distributed.models import ADAGRAD
from tests.distributed.test_checkpoints import BEFORE, job, resume, train
from tests.serving.test_prepare import brief_timing  # noqa: F401
from tests.stores import client_of, running_server, s3, s3_url  # noqa: F401

IDS = torch.arange(8)


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.bags = TTEmbeddingBagCollection([TTEmbeddingBagConfig(2000, 16, "t", feature_names=["f"], tt_ranks=4)])
        self.head = nn.Linear(16, 1)

    def forward(self, ids):
        return self.head(self.bags(KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids))).values())


class Form(NamedTuple):
    """`saver(model)` is a function that saves to a folder, and `load(folder, model)` returns the loaded model."""

    saver: object
    load: object


def loaded_checkpoint(folder, model):
    load_checkpoint(folder, model)
    return model


FORMS = {
    "checkpoint": Form(lambda model: lambda folder: save_checkpoint(folder, model), loaded_checkpoint),
    "frozen": Form(
        lambda model: prepare_for_inference(model, [IDS], gpu_bytes=1e9, device="cpu").save,
        lambda folder, model: load_for_inference(folder, model, device="cpu"),
    ),
}


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


@pytest.fixture(params=["disk", "disk without hard links", "s3"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "s3":
        return request.getfixturevalue("s3_url")
    if request.param != "disk":
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EPERM, "Operation not permitted")))
    return str(tmp_path / "step-1")


def assert_holds(form, folder, seed):
    torch.testing.assert_close(form.load(folder, Net(seed=9))(IDS), Net(seed)(IDS))


def test_of_two_saves_that_commit_together_one_wins_and_the_other_is_told(form, folder):
    """Each has written its data, and has seen that the folder is not taken, before either commits."""
    saves = [form.saver(Net(seed)) for seed in (0, 1)]
    both, commit, holds = threading.Barrier(2, timeout=30), Folder.commit, Folder.holds

    def commit_together(self, *arguments):
        def holds_once(name):
            del self.holds
            found = holds(self, name)
            both.wait()
            return found

        self.holds = holds_once
        return commit(self, *arguments)

    with mock.patch.object(Folder, "commit", commit_together), ThreadPoolExecutor(2) as pool:
        errors = [each.exception() for each in [pool.submit(save, folder) for save in saves]]
    assert errors.count(None) == 1
    winner = errors.index(None)
    assert isinstance(errors[1 - winner], ValueError) and "another save to it finished first" in str(errors[1 - winner])
    assert_holds(form, folder, winner)
    assert len(Folder(folder).names()) == 2


def test_a_slow_save_is_told_that_a_later_one_has_won(form, folder):
    slow, quick = (form.saver(Net(seed)) for seed in (0, 1))
    commit = Folder.commit

    def commit_late(self, *arguments):
        with mock.patch.object(Folder, "commit", commit):
            quick(folder)
        return commit(self, *arguments)

    with mock.patch.object(Folder, "commit", commit_late), pytest.raises(ValueError, match="finished first"):
        slow(folder)
    assert_holds(form, folder, 1)
    assert len(Folder(folder).names()) == 2


def test_the_next_save_removes_what_an_interrupted_one_left(form, folder):
    save = form.saver(Net())
    with mock.patch.object(Folder, "commit", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        save(folder)
    (left,) = Folder(folder).names()
    with pytest.raises(ValueError, match="it has no"):
        form.load(folder, Net())
    save(folder)
    assert left not in Folder(folder).names()
    assert_holds(form, folder, 0)


@pytest.mark.parametrize("name", ["layers=[64,32]", "what?", "a*b c%20#"])
@pytest.mark.parametrize("store", ["memory", "s3"])
def test_a_url_may_hold_pattern_characters(form, request, monkeypatch, tmp_path, store, name):
    monkeypatch.chdir(tmp_path)
    url = request.getfixturevalue("s3_url") if store == "s3" else f"memory://{tmp_path.name}"
    form.saver(Net())(f"{url}/{name}")
    assert_holds(form, f"{url}/{name}", 0)
    assert compress(Net(), like=f"{url}/{name}").bags.embedding_bag_configs()[0].tt_shape.rows == 2000
    assert not list(tmp_path.iterdir())


def each_request_denied(s3, action):
    """Yields once for each request that `action` makes, while the server is set to deny that one."""
    s3.reset()
    action()
    for number in range(1, len(s3.requests) + 1):
        s3.reset()
        s3.denies = lambda method, path, number=number: len(s3.requests) == number
        yield number


@pytest.mark.parametrize("carried_out", [False, True], ids=["refused", "answer lost"])
def test_whichever_request_of_a_save_fails_the_folder_loads_or_can_be_saved_to(form, s3, s3_url, carried_out):
    save = form.saver(Net())
    for number in each_request_denied(s3, lambda: save(s3_url)):
        s3.carries_out_denied = carried_out
        url = f"{s3_url}-{number}"
        try:
            save(url)
        except OSError as error:
            assert url in str(error)
            s3.reset()
            if not {".metadata", "manifest.json"} & set(Folder(url).names()):
                save(url)
        s3.reset()
        assert_holds(form, url, 0)
        assert len(s3.files(url)) == 2


def test_no_failed_request_lets_a_save_overwrite_another(form, s3, s3_url):
    form.saver(Net())(s3_url)
    files, save = s3.files(s3_url), form.saver(Net(seed=1))

    def refused_save():
        with pytest.raises((OSError, ValueError)):
            save(s3_url)

    for _ in each_request_denied(s3, refused_save):
        refused_save()
    s3.reset()
    assert s3.files(s3_url) == files
    assert_holds(form, s3_url, 0)


def test_a_failed_request_of_a_load_is_no_missing_or_damaged_file_and_changes_no_weight(form, s3, s3_url):
    form.saver(Net())(s3_url)
    model = Net(seed=1)
    before = model(IDS)
    for _ in each_request_denied(s3, lambda: form.load(s3_url, Net())):
        with pytest.raises(OSError, match=r"cannot be read: (Access Denied|Forbidden)"):
            form.load(s3_url, model)
        assert model(IDS).equal(before)


def test_a_mistyped_bucket_is_not_created(form, s3):
    with pytest.raises(OSError, match="bucket does not exist"):
        form.saver(Net())("s3://rnus/step-1")
    assert fsspec.filesystem("s3").ls("", refresh=True) == ["runs"]


def test_loading_fetches_each_byte_once_in_few_requests_and_only_what_it_needs(s3, s3_url):
    tables = [TTEmbeddingBagConfig(1_000_000, 64, f"t{number}", feature_names=[f"f{number}"]) for number in range(10)]
    model = TTEmbeddingBagCollection(tables)
    apply_optimizer_in_backward(torch.optim.Adagrad, model.parameters(), {"lr": 0.1})
    save_checkpoint(s3_url, model)
    size = sum(s3.files(s3_url).values())
    s3.reset()
    load_checkpoint(s3_url, model)
    assert 0.99 * size < s3.sent_bytes <= size
    assert len(s3.requests) < 20
    s3.reset()
    load_checkpoint(s3_url, model, optimizer_state=False)
    assert s3.sent_bytes < 0.55 * size


def test_damage_in_a_store_is_refused_before_any_weight_changes(s3, s3_url):
    save_checkpoint(s3_url, Net())
    (name,) = s3.files(s3_url).keys() - {".metadata"}
    system = fsspec.filesystem("s3")
    content = system.cat_file(f"{s3_url}/{name}")
    system.pipe_file(f"{s3_url}/{name}", content[:-1500] + bytes(100) + content[-1400:])
    model = Net(seed=1)
    with pytest.raises(ValueError, match="is damaged"):
        load_checkpoint(s3_url, model)
    assert model(IDS).equal(Net(seed=1)(IDS))


def save_in_store(device, endpoint, url):
    model, optimizers = job(device, "row_wise", ADAGRAD, in_backward=True, seed=0)
    train(model, optimizers, BEFORE, device)
    with client_of(endpoint):
        save_checkpoint(url, model, optimizers, extra={"step": len(BEFORE)})


def resume_from_store(device, endpoint, url):
    with client_of(endpoint):
        resume(device, url, "table_wise", ADAGRAD)


def test_two_ranks_save_to_a_store_and_resume_under_another_plan(gloo_ranks, s3, s3_url):
    gloo_ranks(2).run(save_in_store, s3.endpoint, s3_url)
    gloo_ranks(2).run(resume_from_store, s3.endpoint, s3_url)


class Calibrated(Net):
    def __init__(self, state=None):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize(
    "state",
    [{"scale": 5.0, 3: {}, "edges": [torch.arange(3), None], "a.b": (1, 2)}, torch.arange(5.0), None, {}],
    ids=["dict", "tensor", "none", "empty"],
)
@pytest.mark.parametrize("present", [{"other": 1}, torch.zeros(2)], ids=["over a dict", "over a tensor"])
def test_extra_state_comes_back_as_it_was(form, tmp_path, state, present):
    form.saver(Calibrated(state))(tmp_path)
    model = form.load(tmp_path, Calibrated(present))
    torch.testing.assert_close(getattr(model, "module", model).state, state, rtol=0, atol=0)


def test_extra_state_that_could_not_be_loaded_is_not_saved(form, tmp_path):
    with pytest.raises(ValueError, match=r"extra.state .*add_safe_globals"):
        form.saver(Calibrated(Path("a")))(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_extra_state_that_an_earlier_release_saved_leaf_by_leaf_comes_back(tmp_path):
    """Those releases planned a save with torch's default planner, as this test does."""
    state = {"scale": 5.0, "bins": {"edges": [torch.arange(3), torch.ones(2)], "counts": [1, 2]}}
    values = {f"model.{key}": value for key, value in Calibrated(state).state_dict().items()}
    header = b'{"version": 1, "optimizer_classes": {}, "extra": null}'
    dcp.save(values | {"header": torch.tensor(list(header), dtype=torch.uint8)}, checkpoint_id=tmp_path)
    torch.testing.assert_close(loaded_checkpoint(tmp_path, Calibrated()).state, state)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_reader_opens_a_checkpoint(tmp_path):
    save_checkpoint(tmp_path, Net())
    model = Net(seed=1)
    dcp.load({"model": model}, checkpoint_id=tmp_path)
    assert model(IDS).equal(Net()(IDS))
