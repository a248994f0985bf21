"""The records that describe the tables on the device are kept between calls, wherever that is safe."""

import weakref

import pytest
import torch
from torchrec import KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingBagCollection
from flowtt_torchrec.ops.cuda.backend import SLOWLY_LISTED_TABLES
from tests.modules.helpers import tt
from tests.reference import assert_close

KINDS = {
    "plain": [tt("t", 500, 16, ["f"])],
    "many": [tt(f"t{number}", 500, 16, ["f"]) for number in range(SLOWLY_LISTED_TABLES)],
    "two cores": [tt("t", 500, 16, ["f"], tt_p_shapes=(25, 20), tt_q_shapes=(4, 4))],
    "hot rows": [tt("t", 500, 16, ["f"], hot_rows=32, hot_bits=8)],
}
INPUTS = torch.arange(12), torch.arange(0, 13, 3)


class Model(torch.nn.Module):
    def __init__(self, kind="plain"):
        super().__init__()
        self.bags = TTEmbeddingBagCollection(KINDS[kind])

    def forward(self, ids, offsets):
        return self.bags(KeyedJaggedTensor(["f"], ids, offsets=offsets)).values()


@pytest.fixture
def copies(emulated, monkeypatch):
    """A weak reference to each copy that is made to the device."""
    made = []
    to_device = emulated.to_device

    def record(pinned):
        memory = to_device(pinned)
        made.append(weakref.ref(memory))
        return memory

    monkeypatch.setattr(emulated, "to_device", record)
    return made


@pytest.mark.parametrize("kind", KINDS)
def test_a_repeated_call_copies_nothing(copies, kind):
    model = Model(kind).eval()
    first = model(*INPUTS)
    assert copies
    copies.clear()
    assert_close(model(*INPUTS), first)
    assert not copies


@torch.no_grad()
def test_each_stream_gets_a_copy(copies, emulated, monkeypatch):
    model = Model()
    for stream in 1, 2, 1, 2:
        monkeypatch.setattr(emulated, "stream_handle", lambda stream=stream: stream)
        model(*INPUTS)
    assert len(copies) == 2


@torch.no_grad()
def test_a_capture_makes_a_copy_of_its_own(copies, emulated, monkeypatch):
    model = Model()
    model(*INPUTS)
    monkeypatch.setattr(emulated, "is_capturing", lambda: True)
    model(*INPUTS)
    assert [copy() is not None for copy in copies] == [True, False]


@pytest.mark.parametrize("kind", KINDS)
def test_an_operator_leaves_no_copy_behind(copies, kind):
    traced = torch.jit.trace(Model(kind), INPUTS, check_trace=False)
    traced(*INPUTS).sum().backward()
    assert copies
    assert all(copy() is None for copy in copies)
