"""Graphs of one architecture share no device memory, and none keeps memory of a CUDA graph's private pool."""

import pytest
import torch
from torchrec import KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingBagCollection
from tests.modules.helpers import tt
from tests.reference import assert_close

pytestmark = pytest.mark.gpu
ROWS = 100_000


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = TTEmbeddingBagCollection([tt("t", ROWS, 16, ["f"], 32)], device=torch.device("cuda:0"))

    def forward(self, ids, offsets):
        return self.bags(KeyedJaggedTensor(["f"], ids, offsets=offsets)).values()


def new_inputs():
    return torch.randint(ROWS, (256,), device="cuda"), torch.arange(257, device="cuda")


@pytest.mark.parametrize("first_model_runs", ["on another stream", "in a replayed CUDA graph"])
@torch.no_grad()
def test_a_call_of_a_second_traced_model_changes_no_output_of_the_first(first_model_runs):
    inputs = new_inputs()
    models = Model(), Model()
    wanted = models[0](*inputs)
    first, second = (torch.jit.trace(model, inputs, check_trace=False) for model in models)
    first_stream, second_stream = torch.cuda.Stream(), torch.cuda.Stream()
    # After these calls, none allocates or compiles, which would wait for the device.
    for stream, graph in 3 * [(second_stream, second), (first_stream, first)]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            graph(*inputs)
    torch.cuda.synchronize()

    if first_model_runs == "on another stream":
        with torch.cuda.stream(first_stream):
            torch.cuda._sleep(10**9)
            out = first(*inputs)
        with torch.cuda.stream(second_stream):
            second(*inputs)
    else:
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured, stream=first_stream):
            out = first(*inputs)
        second(*inputs)
        captured.replay()
    torch.cuda.synchronize()
    assert_close(out, wanted)


@torch.no_grad()
def test_a_model_compiled_to_reduce_overhead_gives_the_eager_rows():
    model = Model()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        inputs = new_inputs()
        assert_close(compiled(*inputs), model(*inputs))


@torch.no_grad()
def test_a_captured_call_outlasts_an_eager_call_with_other_cores():
    model = Model()
    inputs = new_inputs()
    other_cores = dict(Model().named_parameters())
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        wanted = model(*inputs)
        with torch.cuda.graph(captured, stream=stream):
            out = model(*inputs)
        other = torch.func.functional_call(model, other_cores, inputs)
        captured.replay()
    torch.cuda.synchronize()
    assert_close(out, wanted)
    assert not torch.allclose(other, wanted)
