"""The whole table: `weight`, writes to it, `top_k` and `iter_rows`."""

import copy
import io

import pytest
import torch
from torch import nn

from flowtt_torchrec import TTEmbedding, TTEmbeddingBag, TTEmbeddingBagCollection
from flowtt_torchrec.internals import apply_optimizer_in_backward
from tests.modules.helpers import tt
from tests.modules.test_embedding import DIM, ROWS, assert_same_with_gradients, both_widths, rich
from tests.reference import assert_close

ALL = torch.arange(ROWS)


@both_widths
def test_the_weight_has_the_rows_and_gradients_of_the_lookup(device, bits):
    # In training mode the lookup's gradient would be for the rows that it admits.
    table = rich(device=device, bits=bits, padding_idx=7).eval()
    with torch.autocast(device.type, torch.bfloat16):
        weight = table.weight
    assert_same_with_gradients(weight, table(ALL.to(device)).cpu(), list(table.parameters()))


@pytest.mark.parametrize("ranks", [[4], [4, 3, 5]])
def test_the_weight_of_two_and_four_cores(ranks):
    table = TTEmbedding(ROWS, 17, tt_ranks=ranks)
    assert_same_with_gradients(table.weight, table(ALL), list(table.parameters()))


def test_a_collections_table_has_a_weight():
    weight = TTEmbeddingBagCollection([tt("t", ROWS, DIM, ["f"])]).embedding_bags["t"].weight
    assert weight.shape == (ROWS, DIM) and weight.requires_grad


def test_a_table_that_is_too_large_says_so_and_can_still_be_drawn():
    table = TTEmbedding(10**11, 64, tt_ranks=2)
    with pytest.raises(ValueError, match=r"would take .* top_k and iter_rows"):
        _ = table.weight
    table.reset_parameters(std=0.02)
    assert 0.015 < table(torch.randint(10**11, (5000,))).std() < 0.025


def test_a_table_that_hashes_has_no_row_for_each_id():
    table = TTEmbedding(ROWS, DIM, tt_ranks=2, tt_hash_ids=True)
    for read in lambda: table.weight, table.iter_rows, lambda: table.top_k(torch.ones(DIM), 1):
        with pytest.raises(ValueError, match="tt_hash_ids"):
            read()


INITIALIZERS = {
    "normal": lambda table: nn.init.normal_(table.weight, 0.5, 0.02),
    "through data": lambda table: table.weight.data.normal_(mean=0.0, std=0.02),
    "uniform": lambda table: nn.init.uniform_(table.weight, -0.1, 0.3),
    "xavier": lambda table: nn.init.xavier_normal_(table.weight.data),
    "kaiming": lambda table: nn.init.kaiming_uniform_(table.weight),
    "truncated": lambda table: nn.init.trunc_normal_(table.weight, std=0.02),
    "in steps": lambda table: table.weight.detach().normal_().clamp_(-1, 1).mul_(0.1).add_(1),
    "zeros": lambda table: nn.init.zeros_(table.weight),
    "constant": lambda table: nn.init.constant_(table.weight, -0.3),
    "in inference mode": torch.inference_mode()(lambda table: table.weight.data.uniform_(-2, 2)),
}


@pytest.mark.parametrize("name", INITIALIZERS)
def test_an_initializer_gives_the_table_its_mean_and_deviation(name):
    table, stock = rich(bits=8), nn.Embedding(ROWS, DIM)
    for each in table, stock:
        INITIALIZERS[name](each)
    std, mean = torch.std_mean(stock.weight.detach())
    assert abs(table(ALL).std() - std) <= 0.05 * std + 1e-6
    assert abs(table(ALL).mean() - mean) <= 0.2 * std + 1e-6


def in_place(table):
    with torch.no_grad():
        table.weight *= 3


def through_data(table):
    table.weight.data /= 4


def padding_row(table):
    table.weight.data[7] = torch.arange(DIM)


@pytest.mark.parametrize(
    "write",
    [
        in_place,
        through_data,
        padding_row,
        lambda table: table.weight.data[7].fill_(1),
        lambda table: table.weight.data.clamp_(-1e6, 1e6),
    ],
)
@both_widths
def test_writes_that_take_effect_exactly(write, bits):
    table = rich(bits=bits, padding_idx=7)
    stock = nn.Embedding.from_pretrained(table.weight.detach().clone())
    for each in table, stock:
        write(each)
    assert_close(table(ALL), stock(ALL), 1e-5 if bits == 32 else 1e-3)


def test_rows_that_the_cores_can_hold_are_fitted():
    table = rich()
    source = TTEmbedding(ROWS, DIM, tt_ranks=4, tt_order=table.order)
    table.weight.data.copy_(source.weight)
    assert_close(table(ALL), source(ALL), 1e-4)
    table.weight.data = -source.weight.detach()
    assert_close(table(ALL), -source(ALL), 1e-4)


def stale(table):
    weight = table.weight.detach()
    table.cores[0].data.neg_()
    try:
        weight[3] = weight[3].clone()
    finally:
        table.cores[0].data.neg_()


LOST_WRITES = {
    "copy": lambda table: table.weight.data.copy_(torch.randn(ROWS, DIM)),
    "data": lambda table: setattr(table.weight, "data", torch.randn(ROWS, DIM)),
    "parameter": lambda table: setattr(table, "weight", nn.Parameter(torch.randn(ROWS, DIM))),
    "tie": lambda table: setattr(table, "weight", TTEmbedding(ROWS, DIM, tt_ranks=2).weight),
    "one row": lambda table: table.weight.data[3].zero_(),
    "one entry": lambda table: table.weight.detach().__setitem__((3, 1), 5.0),
    "some rows": lambda table: nn.init.normal_(table.weight[1:]),
    "a part of a split": lambda table: table.weight.data.chunk(2)[1].t().relu_(),
    "out": lambda table: torch.randn(ROWS, DIM, out=table.weight.data),
    "orthogonal": lambda table: nn.init.orthogonal_(table.weight),
    "max_norm": lambda table: nn.functional.embedding(ALL, table.weight, max_norm=1.0),
    "numpy": lambda table: table.weight.detach().numpy().fill(0),
    "dlpack": lambda table: torch.from_dlpack(table.weight.detach()).zero_(),
    "set_": lambda table: table.weight.data.set_(torch.zeros(ROWS, DIM)),
    "swap": lambda table: torch.utils.swap_tensors(table.weight, torch.zeros(ROWS, DIM)),
    "hook": lambda table: table.weight.register_hook(torch.neg),
    "optimizer": lambda table: torch.optim.SGD([table.weight], 0.1),
    "stale": stale,
}


@pytest.mark.parametrize("name", LOST_WRITES)
def test_a_write_that_would_be_lost_raises_and_changes_nothing(name):
    table = TTEmbedding(ROWS, DIM, tt_ranks=4)
    before = table(ALL)
    with pytest.raises((RuntimeError, ValueError), match=r"table|read-only|non-leaf|Cannot swap"):
        LOST_WRITES[name](table)
    assert torch.equal(table(ALL), before)


def test_a_compiled_write_raises():
    table = TTEmbedding(ROWS, DIM, tt_ranks=4)
    with pytest.raises(RuntimeError, match="read-only"):
        torch.compile(lambda: table.weight.data[3].zero_(), backend="aot_eager")()


def test_freezing_the_weight_freezes_the_table():
    table = rich()
    table.weight.requires_grad = False
    assert not any(each.requires_grad for each in table.parameters())
    table.weight.requires_grad_()
    assert all(each.requires_grad for each in table.parameters())


def test_what_is_made_of_the_weight_is_the_users_own():
    table, file = TTEmbedding(ROWS, DIM, tt_ranks=4), io.BytesIO()
    before = table(ALL)
    torch.save(table.weight.detach(), file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), table.weight)
    assert type(table.weight * 2) is type(copy.deepcopy(table.weight)) is torch.Tensor
    table.weight.data[ALL].zero_()
    dense = nn.Embedding.from_pretrained(table.weight.detach(), freeze=False)
    dense(ALL).sum().backward()
    torch.optim.SGD(dense.parameters(), 1.0).step()
    assert_close(copy.deepcopy(dense)(ALL), before - 1)
    assert torch.equal(table(ALL), before)


@pytest.mark.parametrize("kind", [TTEmbedding, TTEmbeddingBag])
def test_rows_are_streamed_in_the_order_of_their_ids(device, kind):
    table = rich(kind, device, bits=8, padding_idx=7)
    blocks = list(table.iter_rows(200))
    assert [len(rows) for _, rows in blocks] == [200, 200, 100] and not blocks[0][1].requires_grad
    assert torch.equal(torch.cat([ids for ids, _ in blocks]).cpu(), ALL)
    assert_close(torch.cat([rows for _, rows in blocks]), table.weight)


@pytest.mark.parametrize("k", [1, 10, 9000])
def test_top_k_is_exact_over_many_blocks(k):
    order = torch.randperm(20_011)
    table = TTEmbedding(20_011, DIM, tt_ranks=8, tt_order=order, workspace_bytes=2**20)
    queries = torch.randn(3, 5, DIM)
    scores, ids = table.top_k(queries, k)
    expected = queries @ table.weight.T
    assert_close(scores, expected.topk(k).values)
    assert_close(expected.gather(2, ids), scores)
    assert len(ids[0, 0].unique()) == k


def test_top_k_reads_hot_rows_and_the_padding_row(device):
    table = rich(TTEmbeddingBag, device, padding_idx=7)
    table.weight.data[7] = 100.0
    query = torch.ones(DIM, device=device)
    scores, ids = table.top_k(query, ROWS)
    assert ids[0] == 7
    assert_close(scores, (table.weight @ query)[ids])
    with pytest.raises(ValueError, match="k must be"):
        table.top_k(query, ROWS + 1)


def test_a_fused_table_notices_a_write_between_forward_and_backward():
    table = TTEmbedding(ROWS, DIM, tt_ranks=4)
    apply_optimizer_in_backward(torch.optim.SGD, table.parameters(), {"lr": 0.1})
    loss = table(ALL).sum()
    table.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
