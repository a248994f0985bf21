"""A frozen model as a folder, a pickle and a copy; and requests side by side."""

import copy
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from flowtt_torchrec import TTEmbeddingBagCollection, load_for_inference, prepare_for_inference
from flowtt_torchrec.serving import folder as folder_module
from flowtt_torchrec.serving.tables import Engine, Form
from flowtt_torchrec.serving.traffic import RequestLog
from tests.conftest import CUDA
from tests.modules.helpers import tt
from tests.modules.test_export import batch, collection
from tests.reference import assert_close
from tests.serving.helpers import ROWS, requests, trained
from tests.serving.test_prepare import CPU, PLENTY, brief_timing, forms, least_bytes, measure_as  # noqa: F401


class Net(nn.Module):
    def __init__(self, device=CPU, width=1):
        super().__init__()
        with torch.device(device):
            self.norm, self.head = nn.BatchNorm1d(208), nn.Linear(208, width)
            self.scale, self.again = nn.Buffer(torch.rand(()), persistent=False), self.head
        self.bags = trained(device=device)
        self.items = collection("sequences").to(device)

    def forward(self, features, history):
        rows = self.items(history)["user@user"].values()
        return self.again(self.norm(self.bags(features).values())) * self.scale + rows.sum()


def inputs(count, **options):
    return [(features, batch()) for features in requests(count, longest=20, **options)]


@pytest.fixture
def saved(tmp_path):
    prepare_for_inference(Net().eval(), inputs(1), gpu_bytes=PLENTY, device=CPU).save(tmp_path / "frozen")
    return tmp_path / "frozen"


@pytest.mark.parametrize("core_dtype", [torch.float32, torch.bfloat16])
def test_every_way_of_copying_keeps_the_placement_and_the_outputs(device, monkeypatch, tmp_path, core_dtype):
    measure_as(monkeypatch, tt=2, cached=1, dense=3)
    model, samples, options = Net().eval(), inputs(3), {"device": device, "core_dtype": core_dtype}
    budget = least_bytes(model, samples, **options) + ROWS * 8 * 4 + 40_000
    served = prepare_for_inference(model, samples, gpu_bytes=budget, **options)
    assert {"cached", "dense", "host"} <= set(forms(served).values())
    served.save(tmp_path)
    torch.save(served, file := io.BytesIO())
    copies = [load_for_inference(tmp_path, Net("meta"), device=device), copy.deepcopy(served)]
    copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    (new,) = inputs(1)
    for each in copies:
        assert each.placement == served.placement
        ours, theirs = each.module.bags.engine, served.module.bags.engine
        assert ours.capacity == theirs.capacity
        assert all(map(Form.same_as, ours.forms, theirs.forms))
        assert torch.equal(each(*new), served(*new))


def test_a_loaded_model_rebalances_once_it_has_counted_requests(monkeypatch, tmp_path):
    measure_as(monkeypatch, tt=2, cached=1, dense=3)
    source = TTEmbeddingBagCollection([tt("user", ROWS, 16, ["user"])])
    prepare_for_inference(source, requests(2), gpu_bytes=PLENTY, count_every=1, device=CPU).save(tmp_path)
    served = load_for_inference(tmp_path, source, device=CPU)
    with pytest.warns(RuntimeWarning, match="too few requests"):
        assert served.rebalance().tables["user"].form == "cached"
    for features in requests(2, size=40, hot=1500):
        served(features)
    assert 1500 not in served.module.engine.forms[0].ids
    served.rebalance()
    assert 1500 in served.module.engine.forms[0].ids


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("*.bin", lambda data: data[:-1], r"\.bin is damaged: it has"),
        ("*.bin", lambda data: bytes([data[0] ^ 1]) + data[1:], "the checksum of model/scale is wrong"),
        ("manifest.json", lambda data: data[:100], r"manifest\.json: damaged"),
        ("manifest.json", lambda data: data.replace(b"float32", b"int32", 1), "its checksum is wrong"),
        ("manifest.json", lambda data: json.dumps({"format_version": 3}).encode(), "format version 3"),
    ],
)
def test_damage_is_named(saved, name, damage, message):
    (file,) = saved.glob(name)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load_for_inference(saved, Net("meta"), device=CPU)


def test_another_model_or_folder_is_refused(saved):
    with pytest.raises(ValueError, match=r"for head\.weight it has torch\.float32 \[1, 208\], .* \[2, 208\]"):
        load_for_inference(saved, Net("meta", width=2), device=CPU)
    other = Net("meta")
    other.bags = trained(weighted=True, device="meta")
    with pytest.raises(ValueError, match=r"for table 'user' of bags .* model has .* weighted SUM pooling"):
        load_for_inference(saved, other, device=CPU)
    with pytest.raises(ValueError, match=r"not a saved frozen model: it has no manifest\.json"):
        load_for_inference(saved.parent, Net("meta"))


def test_saving_replaces_nothing_and_leaves_nothing_half_done(saved, monkeypatch):
    served = load_for_inference(saved, Net("meta"), device=CPU)
    with pytest.raises(ValueError, match="not an empty folder"):
        served.save(saved)
    monkeypatch.setattr(folder_module, "_write_tensor", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
    with pytest.raises(OSError, match="No space left"):
        served.save(saved.with_name("second"))
    assert not list(saved.with_name("second").iterdir())


def test_concurrency_is_paid_for_within_the_budget():
    source, samples = trained(), requests(2)
    one, four = (least_bytes(source, samples, device=CPU, concurrency=count) for count in (1, 4))
    assert four > one
    for budget, count, found in (one, None, 1), (four, 4, 4), (PLENTY, None, 8):
        placement = prepare_for_inference(source, samples, gpu_bytes=budget, concurrency=count, device=CPU).placement
        assert (placement.concurrency, placement.gpu_bytes <= budget) == (found, True)


@pytest.mark.parametrize("device", ["cpu", CUDA], indirect=True)
@pytest.mark.parametrize("concurrency", [2, 4])
def test_threads_on_their_own_streams_do_not_take_turns(device, monkeypatch, concurrency):
    measure_as(monkeypatch, tt=2, cached=1, dense=3)
    source, batches = trained(), [each.to(device) for each in requests(4, size=64, longest=200)]
    wanted = [source(features.to(CPU)).values().detach() for features in batches]
    served = prepare_for_inference(source, batches, gpu_bytes=PLENTY, concurrency=concurrency, device=device)
    # With a lane each, all four must be inside a lookup at once to go on.
    barrier, real = threading.Barrier(4 if concurrency == 4 else 1, timeout=30), Engine.lookup_for
    monkeypatch.setattr(Engine, "lookup_for", lambda *arguments: (barrier.wait(), real(*arguments))[1])

    def serve(place):
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            outputs = [served(batches[place]).values() for _ in range(10)]
            return [out.cpu() for out in outputs]

    with ThreadPoolExecutor(4) as pool:
        for outputs, own in zip(pool.map(serve, range(4)), wanted, strict=True):
            for out in outputs:
                assert_close(out, own)


def test_a_request_does_not_wait_for_another_that_is_being_logged(monkeypatch):
    features = requests(1)[0]
    served = prepare_for_inference(trained(), [features], gpu_bytes=PLENTY, count_every=1, concurrency=2, device=CPU)
    inside, answered = threading.Event(), threading.Event()

    def slow_copy(log, batch):
        inside.set()
        assert answered.wait(30)
        return batch

    monkeypatch.setattr(RequestLog, "_to_host", slow_copy)
    with ThreadPoolExecutor(1) as pool:
        logged = pool.submit(served, features)
        assert inside.wait(30)
        output = served(features).values()
        answered.set()
        assert torch.equal(logged.result().values(), output)
