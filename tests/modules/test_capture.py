"""The collection under torch.compile and CUDA graphs."""

import copy

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec import KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingBagCollection
from tests.modules.helpers import mixed_tables, random_features, tt
from tests.reference import assert_close


@pytest.mark.parametrize("mixed", [False, True])
def test_compiles_to_one_graph(device, mixed):
    torch.compiler.reset()
    eager = TTEmbeddingBagCollection(mixed_tables()[:: 1 if mixed else 2], device=device)
    module = copy.deepcopy(eager)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        features = random_features("cpu").sync()
        actual, expected = compiled(features.to(device)).values(), eager(features.to(device)).values()
        assert_close(actual, expected)
        (actual.square().sum() + expected.square().sum()).backward()
    for own, other in zip(module.parameters(), eager.parameters(), strict=True):
        assert_close(own.grad, other.grad)


def test_compiled_collection_is_updated_in_backward(device):
    torch.compiler.reset()
    eager = TTEmbeddingBagCollection(mixed_tables()[::2], device=device)
    module, features = copy.deepcopy(eager), random_features(device)
    for each in module, eager:
        apply_optimizer_in_backward(torch.optim.SGD, each.parameters(), {"lr": 0.1})
    torch.compile(module, fullgraph=True, backend="aot_eager")(features).values().mean().backward()
    eager(features).values().mean().backward()
    for pair in zip(module.parameters(), eager.parameters(), strict=True):
        assert_close(*pair)


def stepper(collection, ids, offsets):
    def step():
        collection(KeyedJaggedTensor(["a", "b"], ids, offsets=offsets)).values().sin().mean().backward()

    return step


def trained(rows, kind):
    torch.manual_seed(0)
    tables = [tt("a", rows, 16, ["a"]), tt("b", 5000, 16, ["b"])]
    collection = TTEmbeddingBagCollection(tables, device=torch.device("cuda"))
    apply_optimizer_in_backward(
        kind, collection.parameters(), {"lr": 0.01} | ({"eps": 1e-4} if kind is torch.optim.Adam else {})
    )
    return collection


BY_BITMAP_AND_BY_SORT = pytest.mark.parametrize("rows", [5000, 2**34])


@pytest.mark.gpu
@BY_BITMAP_AND_BY_SORT
def test_step_never_waits_for_the_gpu(rows):
    collection, ids = trained(rows, torch.optim.Adagrad), torch.randint(5000, (600,), device="cuda")
    step = stepper(collection, ids, torch.arange(0, 601, 3, device="cuda"))
    step()
    torch.cuda._sleep(2 * 10**9)
    step()
    assert not torch.cuda.current_stream().query()


@pytest.mark.gpu
@BY_BITMAP_AND_BY_SORT
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_whole_step_replays_in_a_cuda_graph_with_new_ids(rows, kind):
    captured, eager = trained(rows, kind), trained(rows, kind)
    ids, offsets = torch.randint(5000, (600,), device="cuda"), torch.arange(0, 601, 3, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        stepper(captured, ids, offsets)()
    with torch.cuda.graph(graph, stream=stream):
        stepper(captured, ids, offsets)()
    stepper(eager, ids, offsets)()
    for _ in range(3):
        ids.random_(5000)
        offsets[1:-1] = torch.randint(600, (199,), device="cuda").sort().values
        graph.replay()
        stepper(eager, ids, offsets)()
    for pair in zip(captured.parameters(), eager.parameters(), strict=True):
        assert_close(*pair)
