"""Checkpoints that are damaged, behind a URL, on a full disk, or written while training goes on."""

import enum
import io
import pickle
import resource
import shutil
import threading
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist

from flowtt_torchrec import load_checkpoint, save_checkpoint
from flowtt_torchrec.distributed.checkpoint.folder import Folder
from tests.distributed import models
from tests.distributed.models import ADAGRAD, Model, tt
from tests.distributed.test_checkpoints import AFTER, BEFORE, job, resume, train
from tests.released import model_4e16c81 as released

RELEASED = Path(released.__file__).with_name("4e16c81") / "two-ranks"


def small(seed=0):
    return Model([tt("item", 999)], seed=seed)


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize("pattern", ["*.distcp", ".metadata"])
def test_a_flipped_bit_is_refused_by_file_before_any_weight_changes_or_does_no_harm(tmp_path, pattern):
    save_checkpoint(tmp_path, small())
    (name,) = (path.name for path in tmp_path.glob(pattern))
    whole, refused = (tmp_path / name).read_bytes(), 0
    for at in (places := range(7, len(whole), len(whole) // 60)):
        (tmp_path / name).write_bytes(flipped(whole, at))
        model, expected = small(seed=1), small()
        try:
            load_checkpoint(tmp_path, model)
        except ValueError as error:
            assert f"{name} cannot be read" in str(error)
            expected, refused = small(seed=1), refused + 1
        models.assert_same_weights(model, expected, tolerance=0)
    # The rest fell on padding, or on a part of a zip record that nothing reads.
    assert refused == len(places) if name == ".metadata" else refused > len(places) / 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-30_000] + b"\xff" * 4096 + content[-25_904:], "is damaged"),
        (lambda content: content[:5000], "cut short, at 5,000 of"),
        (None, "missing"),
    ],
)
def test_a_checkpoint_of_the_first_release_is_verified_too(tmp_path, damage, message):
    file = shutil.copytree(RELEASED, tmp_path / "copy") / "__1_0.distcp"
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(ValueError, match=f"__1_0.distcp cannot be read.*{message}"):
        load_checkpoint(file.parent, released.build(), optimizer_state=False)


def test_a_data_file_of_another_save_is_refused(tmp_path):
    for seed in 0, 1:
        save_checkpoint(tmp_path / str(seed), small(seed))
    shutil.copy(*tmp_path.glob("1/*.distcp"), *tmp_path.glob("0/*.distcp"))
    with pytest.raises(ValueError, match="belongs to another checkpoint"):
        load_checkpoint(tmp_path / "0", small())


class Python3112Pickler(pickle.Pickler):
    def reducer_override(self, value):
        return (getattr, (type(value), value.name)) if isinstance(value, enum.Enum) else NotImplemented


class TakesAnAttribute:
    def __reduce__(self):
        return getattr, (torch.Size, "__subclasses__")


def test_enums_as_python_3_11_2_pickles_them_load_but_no_other_attribute(tmp_path):
    save_checkpoint(tmp_path, small())
    Python3112Pickler(index := io.BytesIO()).dump(pickle.loads((tmp_path / ".metadata").read_bytes()))
    assert b"getattr" in index.getvalue()
    (tmp_path / ".metadata").write_bytes(index.getvalue())
    load_checkpoint(tmp_path, model := small(seed=1))
    models.assert_same_weights(model, small(), tolerance=0)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(TakesAnAttribute()))
    with pytest.raises(ValueError, match="__subclasses__"):
        load_checkpoint(tmp_path, model)


def test_a_url_is_not_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_checkpoint(url := "memory://bucket/step-1", small(), extra=5)
    model = small(seed=1)
    assert load_checkpoint(url, model) == 5
    models.assert_same_weights(model, small(), tolerance=0)
    for location, message in (url, "already holds"), (Path(url), "pass it as a str"), ("nothing://a", "nothing"):
        with pytest.raises(ValueError, match=message):
            save_checkpoint(location, model)
    assert not list(tmp_path.iterdir())
    fsspec.filesystem("memory").rm("bucket", recursive=True)


@pytest.mark.parametrize("name", ["a::b [1]*?", "~"])
def test_a_local_name_is_taken_as_typed(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    save_checkpoint(name, small(), extra=5)
    assert (tmp_path / name / ".metadata").is_file()
    assert load_checkpoint(name, small()) == 5


def fill_the_disk_of_the_second_rank(device, folder, background):
    model, optimizers = job(device, "table_wise", ADAGRAD, in_backward=True, seed=0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000 if dist.get_rank() else limits[0], limits[1]))
    try:
        with pytest.raises(OSError, match=r"__1_\w+\.distcp cannot be written: File too large"):
            save_checkpoint(folder, model, optimizers, background=background).result()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_is_named_on_every_rank_and_nothing_is_left(gloo_ranks, tmp_path, background):
    gloo_ranks(2).run(fill_the_disk_of_the_second_rank, tmp_path, background)
    assert not list(tmp_path.iterdir())


def train_on_during_a_save(device, url):
    model, optimizers = job(device, "table_wise", ADAGRAD, in_backward=True, seed=0)
    train(model, optimizers, BEFORE, device)
    trained, create = threading.Event(), Folder.create
    with mock.patch.object(Folder, "create", lambda *arguments: trained.wait(30) and create(*arguments)):
        save = save_checkpoint(url, model, optimizers, extra={"step": len(BEFORE)}, background=True)
        train(model, optimizers, AFTER, device)
        assert not save.done()
        trained.set()
        save.result()


def test_a_background_save_holds_the_state_of_its_call(gloo_ranks, tmp_path):
    gloo_ranks(2).run(train_on_during_a_save, f"file://{tmp_path}")
    resume(None, tmp_path, None, ADAGRAD)
