"""A batch whose lengths do not describe its ids is refused on a CPU, and reported on a GPU, on every path."""

import warnings

import pytest
import torch
from torchrec import KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingBagCollection, decompress
from flowtt_torchrec.ops.cuda import family
from tests.modules.helpers import tt
from tests.ops.test_kernel_paths import group_by
from tests.serving.helpers import in_forms

KEYS = ["unused", "item"]
MALFORMED = {
    "more than the ids": (8, [0, 2, 4, 6, 8, 9, 11]),
    "ids left over": (8, [0, 1, 2, 3, 4, 5, 6]),
    "falling": (8, [0, 1, 2, 3, 7, 4, 8]),
    "falling in an unused key": (8, [0, 3, 1, 3, 4, 5, 8]),
    "negative": (4, [0, 1, 2, -3, 2, 3, 4]),
    "late start": (4, [1, 1, 2, 2, 2, 3, 4]),
    "no ids": (0, [0, 0, 0, 0, 1, 1, 1]),
    "a length to spare": (7, [0, 1, 2, 3, 4, 5, 6, 7]),
    "no bags": (3, [0]),
}


def features_of(count, offsets, device):
    return KeyedJaggedTensor(KEYS, torch.arange(count), offsets=torch.tensor(offsets)).to(device)


@pytest.fixture(params=["bitmap", "sparse", "sort", "direct", "dense", "host", "graph"])
def path(request, device, monkeypatch):
    """A function that looks a batch up, and one that reports what is pending."""
    bags = TTEmbeddingBagCollection([tt("item", 3000, 16, ["item"])], device=device, on_bad_id="raise")
    if request.param in ("bitmap", "sparse", "sort", "graph"):
        monkeypatch.setattr(family.Family, "direct_kernel", lambda *_: None)
        group_by(monkeypatch, request.param.replace("graph", "sparse"))
    if request.param in ("bitmap", "sparse", "sort"):
        return bags, bags.check_ids
    if request.param == "direct":
        return torch.no_grad()(bags), bags.check_ids
    if request.param == "host":
        served = in_forms(decompress(bags), device, ["host"])
    else:
        served = in_forms(bags, device, ["dense" if request.param == "dense" else "tt"], graph=(4, 20))
    return served, lambda: served.tables.reports and served.tables.reports.poll()


@pytest.mark.parametrize("name", MALFORMED)
def test_it_never_passes_in_silence(device, path, name):
    look_up, report = path
    with warnings.catch_warnings(), pytest.raises((ValueError, RuntimeWarning), match="the batch is malformed"):
        warnings.simplefilter("error", RuntimeWarning)
        values = look_up(features_of(*MALFORMED[name], device)).values()
        assert values.isfinite().all()
        if values.requires_grad:
            values.sum().backward()
        report()


def test_a_sound_batch_is_not_reported(device, path):
    look_up, report = path
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for count, offsets in (8, [0, 0, 2, 2, 5, 8, 8]), (0, [0] * 7), (0, [0]):
            assert len(look_up(features_of(count, offsets, device)).values().cpu()) == len(offsets) // 2
        report()
