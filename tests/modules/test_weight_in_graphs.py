"""A write to `weight` in or around a compiled, traced or exported call takes effect or raises."""

import copy
import itertools
import re

import pytest
import torch
from torch import nn

from flowtt_torchrec import TTEmbedding, portable
from tests.reference import assert_close

ROWS, DIM = 60, 8
ALL = torch.arange(ROWS)
ZEROS = torch.zeros(ROWS, DIM)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assign_data(weight):
    weight.data = ZEROS


def set_memory(weight):
    weight.data.set_(ZEROS)


def multiply(weight):
    with torch.no_grad():
        weight *= 0


def set_items(weight):
    weight.detach().T[:, :] = 0


def freeze(weight):
    weight.requires_grad = False


# Each of these zeroes or freezes a stock table, or at least changes it.
WRITES = {
    "assign data": assign_data,
    "set_": set_memory,
    "operator": multiply,
    "items of a view": set_items,
    "method": lambda weight: weight.data.float().view(-1).zero_(),
    "part of a split": lambda weight: weight.data.split(7)[1].zero_(),
    "initializer": lambda weight: nn.init.constant_(weight, 0.0),
    "out": lambda weight: torch.mul(ZEROS, 1, out=weight.data),
    "inplace": lambda weight: nn.functional.relu(weight.data, inplace=True),
    "max_norm": lambda weight: nn.functional.embedding(ALL, weight, max_norm=0.1),
    "freeze": freeze,
    "freeze by method": lambda weight: weight.requires_grad_(False),
}


class Using(nn.Module):
    def __init__(self, table, use):
        super().__init__()
        self.table = table
        self.use = use

    def forward(self, x):
        self.use(self.table.weight)
        return x + 1


def compiled(function):
    return torch.compile(function, backend="aot_eager")


def after_a_break(table, write):
    def call():
        weight = table.weight
        torch._dynamo.graph_break()
        write(weight)

    compiled(call)()


def returned_in_inference_mode(table, write):
    with torch.inference_mode():
        write(compiled(lambda: table.weight)())


X = torch.ones(1)
CALLS = {
    "compiled": lambda table, write: compiled(Using(table, write))(X),
    "compiled without functionalization": lambda table, write: torch.compile(Using(table, write), backend="eager")(X),
    "after a break": after_a_break,
    "passed in": lambda table, write: compiled(write)(table.weight),
    "returned": lambda table, write: write(compiled(lambda: table.weight)()),
    "returned in inference mode": returned_in_inference_mode,
    "trace": lambda table, write: torch.jit.trace(Using(table, write), X, check_trace=False)(X),
    "fx": lambda table, write: torch.fx.symbolic_trace(Using(table, write))(X),
    "export": lambda table, write: torch.export.export(Using(table, write), (X,)).module()(X),
    "strict export": lambda table, write: torch.export.export(Using(table, write), (X,), strict=True).module()(X),
}


def assert_not_lost(call, table, write):
    before = table(ALL)
    try:
        call(table, write)
    except Exception as error:
        assert re.search("TT table|table '|flags of leaf variables|mutating `.data`", str(error)), error
        assert torch.equal(table(ALL), before)
    else:
        after = table(ALL)
        assert not torch.equal(after, before) or after.requires_grad != before.requires_grad


# The other calls watch the weight in one of these three ways.
WITH_EVERY_WRITE = itertools.product(["compiled without functionalization", "trace", "fx"], WRITES)
WITH_EVERY_CALL = itertools.product(CALLS, ["assign data", "items of a view"])


@pytest.mark.parametrize(("call", "write"), sorted({*WITH_EVERY_WRITE, *WITH_EVERY_CALL}))
def test_a_write_is_not_lost(call, write):
    assert_not_lost(CALLS[call], TTEmbedding(ROWS, DIM, tt_ranks=2), WRITES[write])


@pytest.mark.parametrize("call", ["compiled", "trace", "fx"])
def test_nor_is_one_with_hot_rows_or_to_a_portable_copy(call):
    table = TTEmbedding(ROWS, DIM, tt_ranks=2, hot_rows=4)
    for each in table, portable(table):
        assert_not_lost(CALLS[call], each, assign_data)


def test_a_portable_copy_takes_no_other_weight():
    with pytest.raises(ValueError, match="read-only"):
        portable(TTEmbedding(ROWS, DIM, tt_ranks=2)).weight = ZEROS


def read(weight, x):
    """Whatever is no view of the weight is the caller's own."""
    rows = weight[ALL[:3]].mul_(2) + (weight.detach().T.contiguous() ** 2).T[:3] + weight.clone().relu_()[1:4]
    total = x.clone().add_(weight[0]) + weight.split(7)[1][0] * weight.shape[1] + weight.double()[2].float()
    return nn.functional.linear(rows + total, weight) @ weight.unflatten(1, (2, 4)).view(-1, weight.size(1))


class Reading(Using):
    def forward(self, x):
        return read(self.table.weight, x)


GRAPHS = {
    "compiled": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "passed in": lambda model, x: lambda x: compiled(read)(model.table.weight, x),
    "trace": torch.jit.trace,
    "fx and script": lambda model, x: torch.jit.script(torch.fx.symbolic_trace(model)),
    "export": lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_reading_gives_the_rows(graph):
    model = Reading(TTEmbedding(ROWS, DIM, tt_ranks=2), None)
    x = torch.randn(DIM)
    out = GRAPHS[graph](model, x)(x)
    assert type(out) is torch.Tensor and out.requires_grad
    assert_close(out, model(x))


def test_a_dense_table_that_was_made_of_the_weight_is_written_in_a_graph():
    table = TTEmbedding(ROWS, DIM, tt_ranks=2)
    dense = nn.Embedding.from_pretrained(table.weight.detach())
    assert type(dense.weight) is nn.Parameter
    torch.compile(lambda: dense.weight.data.zero_(), backend="aot_eager", fullgraph=True)()
    assert not dense(ALL).any() and table(ALL).any()


def test_a_weight_that_a_graph_returned_can_be_copied():
    table = TTEmbedding(ROWS, DIM, tt_ranks=2)
    assert not copy.deepcopy(compiled(lambda: table.weight.detach())()).zero_().any()
