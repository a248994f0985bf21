"""The ways in which a stock model reaches a server: FX, TorchScript, export and Inductor."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from torchrec.fx import symbolic_trace

from flowtt_torchrec import (
    TTEmbeddingBagCollection,
    TTEmbeddingCollection,
    TTEmbeddingConfig,
    portable,
)
from tests.conftest import CUDA
from tests.modules.helpers import random_features, tt
from tests.reference import assert_close

KEYS, ROWS = ("unused", "item", "country", "friend", "user"), 200
KINDS = pytest.mark.parametrize("kind", ["pooled", "weighted", "sequences"])


def collection(kind, device="cpu", ranks=8, **hot):
    """An order with hot rows, a hash, a dense table, shared tables and a feature that both kinds of table read."""
    user = {"tt_order": torch.randperm(ROWS), "hot_rows": 20, **hot}
    if kind == "sequences":
        tables = [
            TTEmbeddingConfig(ROWS, 16, "user", feature_names=["user", "friend"], tt_ranks=ranks, **user),
            EmbeddingConfig(ROWS, 16, "country", feature_names=["country", "user"]),
            TTEmbeddingConfig(300, 16, "item", feature_names=["item"], tt_ranks=ranks, tt_hash_ids=True),
        ]
        module = TTEmbeddingCollection(tables, need_indices=True)
    else:
        pooling = PoolingType.MEAN if kind == "pooled" else PoolingType.SUM
        tables = [
            tt("user", ROWS, 16, ["user", "friend"], ranks, **user),
            EmbeddingBagConfig(ROWS, 8, "country", feature_names=["country", "user"], pooling=pooling),
            tt("item", 300, 16, ["item"], ranks, tt_hash_ids=True, pooling=pooling),
        ]
        module = TTEmbeddingBagCollection(tables, kind == "weighted")
    next(module.children())["user"].keep_rows(torch.arange(0, ROWS, 11), torch.randn(19, 16))
    return module.to(device).eval()


def batch(size=6, device="cpu"):
    return random_features(device, KEYS, size, weighted=True)


def tensors_of(output):
    if isinstance(output, dict):
        return [part for key, each in output.items() for part in (each.values(), each.lengths(), each.weights())]
    return [output[key] for key in output.keys()]  # noqa: SIM118


def assert_same(found, wanted, tolerance=1e-5):
    if not isinstance(wanted, list):
        assert list(found.keys()) == list(wanted.keys())
        found, wanted = tensors_of(found), tensors_of(wanted)
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair, tolerance)


class Flat(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, ids, lengths, weights):
        return tensors_of(self.tables(KeyedJaggedTensor(list(KEYS), ids, weights, lengths)))


def flat(features):
    return features.values(), features.lengths(), features.weights()


def export(module, device="cpu"):
    ids, bags = torch.export.Dim.DYNAMIC, len(KEYS) * torch.export.Dim("size", min=2)
    return torch.export.export(Flat(module), flat(batch(device=device)), dynamic_shapes=({0: ids}, {0: bags}, {0: ids}))


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@KINDS
@pytest.mark.parametrize("make", [lambda module: module, portable], ids=["fused", "portable"])
def test_fx_and_torchscript(kind, make):
    module = collection(kind)
    traced = symbolic_trace(make(module))
    for each in traced, reloaded(torch.jit.script(make(module))), reloaded(torch.jit.script(traced)):
        for features in batch(), batch(9).permute([4, 2, 3, 1]):
            assert_same(each(features), module(features))


def test_a_script_takes_variable_batches_and_trains():
    module, sizes = collection("pooled"), [[2], [3], [1], [3], [2]]
    inverse = list(KEYS), torch.stack([torch.randint(size, (4,)) for (size,) in sizes])
    lengths = torch.randint(4, (11,))
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    features = KeyedJaggedTensor(list(KEYS), ids, None, lengths, stride_per_key_per_rank=sizes, inverse_indices=inverse)
    script = torch.jit.script(copy.deepcopy(module))
    assert_same(script(features), module(features))
    assert_same(portable(module)(features), module(features))
    for each in script, module:
        each(features).values().square().sum().backward()
    assert_same([each.grad for each in script.parameters()], [each.grad for each in module.parameters()])


@KINDS
def test_an_exported_program_takes_any_batch_and_runs_the_backend(device, kind):
    module = collection(kind, device)
    torch.export.save(export(module, device), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert str(program.graph).count("flowtt.lookup") == 1
    for features in batch(3, device), batch(40, device):
        assert_same(program.module()(*flat(features)), Flat(module)(*flat(features)))


@KINDS
@pytest.mark.parametrize("ranks", [(8,), (8, 8), (4, 8, 4)])
def test_a_portable_copy_has_only_pytorchs_operators(kind, ranks):
    module = collection(kind, ranks=ranks)
    graphs = [torch.jit.trace(Flat(portable(module)), flat(batch()))]
    assert not any(name in str(graphs[0].inlined_graph) for name in ("flowtt::", "fbgemm::", "PythonOp"))
    if len(ranks) == 2:
        program = export(portable(module))
        assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
        graphs.append(program.module())
    sparse = KeyedJaggedTensor(list(KEYS), torch.tensor([5, 7]), torch.ones(2), torch.tensor([0] * 8 + [2, 0]).int())
    for graph, features in itertools.product(graphs, (batch(3), batch(40), sparse)):
        assert_same(graph(*flat(features)), Flat(module)(*flat(features)))


@KINDS
@pytest.mark.parametrize("bad", [-1, ROWS, 2**40])
def test_a_bad_id_gives_zeros_in_a_portable_copy(kind, bad):
    module = collection(kind)
    next(module.children())["country"].weight.data[[0, -1]] = torch.inf
    features = KeyedJaggedTensor(list(KEYS), torch.full((5,), bad), torch.ones(5), torch.ones(5, dtype=torch.int64))
    output = portable(module)(features)
    for key in output.keys():  # noqa: SIM118
        assert (output[key].values() if kind == "sequences" else output[key]).any() == (key == "item")


@pytest.mark.parametrize("device", ["cpu", CUDA], indirect=True)
@pytest.mark.parametrize("kind", ["weighted", "sequences", "plain"])
@pytest.mark.long
def test_aot_inductor(device, kind, tmp_path):
    plain = TTEmbeddingBagCollection([tt(name, ROWS, 16, [name], 8) for name in ("user", "item")], device=device)
    module = plain if kind == "plain" else collection(kind, device)
    package = torch._inductor.aoti_compile_and_package(export(module, device), package_path=str(tmp_path / "model.pt2"))
    loaded = torch._inductor.aoti_load_package(package)
    for features in batch(3, device), batch(40, device):
        assert_same(loaded(*flat(features)), Flat(module)(*flat(features)))


def test_inductor_compiles_one_graph():
    torch.compiler.reset()
    module, features = collection("weighted"), batch().sync()
    with torch.no_grad():
        assert_same(torch.compile(module, fullgraph=True)(features), module(features))


@pytest.mark.parametrize("sequences", [False, True])
def test_the_meta_device_gives_shapes(sequences):
    configs = [TTEmbeddingConfig(10**9, 64, "t", hot_rows=9)] if sequences else [tt("t", 10**9, 64, ["t"], hot_rows=9)]
    module = (TTEmbeddingCollection if sequences else TTEmbeddingBagCollection)(configs, device=torch.device("meta"))
    output = module(KeyedJaggedTensor(["t"], torch.arange(7), lengths=torch.tensor([3, 4])).to(torch.device("meta")))
    values = (output["t"] if sequences else output).values()
    assert (values.shape, values.device.type) == ((7 if sequences else 2, 64), "meta")
