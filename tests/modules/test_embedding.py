"""`TTEmbedding` and `TTEmbeddingBag` against the stock modules that hold the same rows."""

import copy
import io

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.optim import RowWiseAdagrad

from flowtt_torchrec import TTEmbedding, TTEmbeddingBag, TTEmbeddingCollection, TTEmbeddingConfig, compress, grow
from flowtt_torchrec.internals import apply_optimizer_in_backward
from tests.reference import assert_close, rows_of

ROWS, DIM = 500, 16
IDS = torch.tensor([3, 0, 499, 3, 7, 0, 0, 120])
HOT_FIELDS = {32: {"hot_rows": 16}, 8: {"hot_rows": 16, "hot_bits": 8, "hot_width": 8}}
both_widths = pytest.mark.parametrize("bits", HOT_FIELDS)


def rich(kind=TTEmbedding, device="cpu", bits=32, **options):
    """A table with an order, and with hot rows that training has filled."""
    table = kind(ROWS, DIM, tt_ranks=8, tt_order=torch.randperm(ROWS), device=device, **HOT_FIELDS[bits], **options)
    optimizer = torch.optim.SGD(table.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        table(IDS[:, None].to(device)).square().sum().backward()
        optimizer.step()
    optimizer.zero_grad()
    assert table.hot.weight.any()
    return table


def stock_rows(table):
    """The rows, with a gradient to the table's cores."""
    rows = rows_of([core.cpu() for core in table.cores], torch.arange(ROWS))[:, : table.embedding_dim]
    if table.padding_idx is None:
        return rows
    return rows.index_fill(0, torch.tensor(table.padding_idx), 0)


def assert_same_with_gradients(ours, theirs, leaves):
    assert ours.shape == theirs.shape
    assert_close(ours.cpu(), theirs)
    direction = torch.randn(ours.shape)
    found = torch.autograd.grad((ours.cpu() * direction).sum(), leaves)
    for got, expected in zip(found, torch.autograd.grad((theirs * direction).sum(), leaves), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_ids_of_any_shape_give_their_rows(device, padding_idx):
    table = TTEmbedding(ROWS, DIM, padding_idx, tt_ranks=8, device=device)
    for ids in IDS, IDS[2], IDS.view(2, 2, 2).int(), IDS.view(2, 4).T:
        expected = nn.functional.embedding(ids, stock_rows(table), padding_idx)
        assert_same_with_gradients(table(ids.to(device)), expected, list(table.cores))
    assert table(IDS[:0].view(0, 3).to(device)).shape == (0, 3, DIM)


@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_pool_as_the_stock_ones(device, mode, padding_idx):
    table = TTEmbeddingBag(ROWS, DIM, mode=mode, padding_idx=padding_idx, tt_ranks=8, device=device)
    starts = torch.tensor([0, 2, 2, 5, 7])
    cases = [(IDS, starts, False), (IDS.int(), torch.tensor([0, 3, 8]).int(), True), (IDS.view(4, 2), None, True)]
    for ids, offsets, has_end in cases:
        table.include_last_offset = has_end
        weights = torch.rand(ids.shape, requires_grad=True) if mode == "sum" else None
        options = {"mode": mode, "include_last_offset": has_end, "padding_idx": padding_idx}
        expected = nn.functional.embedding_bag(ids, stock_rows(table), offsets, per_sample_weights=weights, **options)
        pooled = table(*(None if each is None else each.to(device) for each in (ids, offsets, weights)))
        assert_same_with_gradients(pooled, expected, [*table.cores, *([] if weights is None else [weights])])
    assert table(IDS[:0].view(0, 3).to(device)).shape == (0, DIM)


def test_padding_gives_its_present_row_and_takes_no_gradient(device):
    table = rich(device=device, bits=8, padding_idx=0, on_bad_id="raise").eval()
    ids, is_padding = IDS.to(device), IDS == 0
    rows = table(ids)
    assert not rows[is_padding].any()
    # As the gradient of a norm at zero is.
    rows.backward(torch.zeros_like(rows).masked_fill_(is_padding[:, None].to(device), torch.nan))
    assert not any(each.grad.any() for each in table.parameters())
    table.weight.data[0] = 2.0
    assert (table(ids)[is_padding] == 2).all()
    table.check_ids()
    with pytest.raises(IndexError, match="id -1 "):
        table(torch.tensor([-1, 0], device=device))
        table.check_ids()


def test_jagged_ids_and_a_width_that_the_cores_pad():
    ids = torch.nested.nested_tensor_from_jagged(IDS, torch.tensor([0, 3, 8]))
    table, bags = TTEmbedding(ROWS, 17, tt_ranks=4), TTEmbeddingBag(ROWS, 17, tt_ranks=4)
    assert_close(table(ids).values(), stock_rows(table)[IDS])
    assert table(IDS).is_contiguous()
    assert_close(bags(ids), bags(IDS, torch.tensor([0, 3])))


@pytest.mark.parametrize("kind, stock_kind", [(TTEmbedding, nn.Embedding), (TTEmbeddingBag, nn.EmbeddingBag)])
def test_it_has_the_stock_attributes_and_starts_as_the_stock_one(kind, stock_kind):
    table, stock = kind(5000, DIM, padding_idx=-1, sparse=True), stock_kind(5000, DIM, padding_idx=-1, sparse=True)
    assert isinstance(table, stock_kind)
    assert all(getattr(table, name) == getattr(stock, name) for name in stock_kind.__constants__)
    assert abs(table.weight.std() - 1) < 0.01 and not table.weight[-1].any()


@pytest.mark.parametrize("option, value", [("mode", "max"), ("max_norm", 1.0), ("scale_grad_by_freq", True)])
def test_what_cores_cannot_do_is_refused_by_name(option, value):
    with pytest.raises(ValueError, match=option):
        TTEmbeddingBag(ROWS, DIM, **{option: value})
    with pytest.raises(ValueError, match=option):
        setattr(TTEmbeddingBag(ROWS, DIM), option, value)


def test_options_that_are_set_later_are_followed():
    table = TTEmbeddingBag(ROWS, DIM, mode="sum", tt_ranks=8)
    rows = table.weight.clone()
    table.mode, table.padding_idx = "mean", 3
    assert_close(table(IDS[None]), rows[IDS[IDS != 3]].mean(0, keepdim=True))
    assert_close(table.weight, rows)


def test_bad_input_is_refused():
    bags = TTEmbeddingBag(ROWS, DIM, tt_ranks=4)
    with pytest.raises(IndexError, match="id 500 is out of range"):
        TTEmbedding(ROWS, DIM, tt_ranks=4)(torch.tensor([ROWS]))
    with pytest.raises(TypeError, match="int32 or int64"):
        bags(torch.ones(2, 2))
    with pytest.raises(ValueError, match="offsets has to be a 1D"):
        bags(IDS)
    with pytest.raises(ValueError, match="malformed"):
        bags(IDS, torch.tensor([0, 9]))
    with pytest.raises(NotImplementedError, match="per_sample_weights"):
        bags(IDS[None], per_sample_weights=torch.ones(1, 8))
    with pytest.raises(ValueError, match="padding_idx"):
        TTEmbedding(ROWS, DIM, ROWS)


@pytest.mark.parametrize("kind", [TTEmbedding, TTEmbeddingBag])
def test_pretrained_rows_are_fitted_and_frozen(kind):
    rows = TTEmbedding(512, DIM, tt_ranks=4).weight.detach().clone()
    with pytest.warns(UserWarning, match="relative error"):
        table = kind.from_pretrained(rows, padding_idx=5, tt_ranks=4)
    assert_close(table.weight, rows)
    assert not table.weight.requires_grad


def test_the_output_has_the_stock_type(device):
    asked = TTEmbeddingBag(ROWS, DIM, padding_idx=0, tt_ranks=8, device=device, dtype=torch.bfloat16)
    converted = TTEmbedding(ROWS, DIM, 0, tt_ranks=8, device=device).bfloat16()
    for table in asked, converted:
        out = table(IDS[:, None].to(device))
        out.sum().backward()
        assert out.dtype == table.weight.dtype == torch.bfloat16 and table.cores[1].grad.any()
        assert table.float()(IDS[:, None].to(device)).dtype == torch.float32


@pytest.mark.parametrize("kind", [TTEmbedding, TTEmbeddingBag])
@both_widths
def test_copies_and_state_dicts_keep_everything(kind, bits):
    table = rich(kind, bits=bits, padding_idx=0)
    table.weight.data[0] = 2.0
    file = io.BytesIO()
    torch.save(table, file)
    loaded = kind(ROWS, DIM, padding_idx=0, tt_ranks=8, tt_order=torch.arange(ROWS), device="meta", **HOT_FIELDS[bits])
    loaded.to_empty(device="cpu").load_state_dict(table.state_dict())
    expected = table.weight.clone(), table(IDS[:, None])
    others = [copy.deepcopy(table), torch.load(io.BytesIO(file.getvalue()), weights_only=False), loaded]
    table.reset_parameters()
    for other in others:
        assert torch.equal(other.weight, expected[0]) and torch.equal(other(IDS[:, None]), expected[1])


def test_an_in_backward_optimizer_steps_it_once_from_lookups_and_weight(device):
    table = TTEmbedding(ROWS, DIM, 0, tt_ranks=8, device=device)
    reference = copy.deepcopy(table)
    apply_optimizer_in_backward(RowWiseAdagrad, table.parameters(), {"lr": 0.1, "eps": 1.0})
    for each in table, reference:
        (each(IDS.to(device)) @ each.weight.T).logsumexp(1).sum().backward()
    torch.optim.Adagrad(reference.parameters(), 0.1, eps=1.0).step()
    assert_close(table.weight, reference.weight)


@both_widths
@pytest.mark.parametrize("inside", [False, True], ids=["alone", "in a collection"])
def test_hot_rows_train_in_backward_from_lookups_and_weight(device, bits, inside):
    config = TTEmbeddingConfig(ROWS, DIM, "t", feature_names=["f"], tt_ranks=8, **HOT_FIELDS[bits])
    collection = TTEmbeddingCollection([config], device)
    collection.embeddings["t"].keep_rows(IDS.unique(), torch.randn(5, DIM))
    before = collection.embeddings["t"].hot.weight.clone()
    table = collection.embeddings["t"] if inside else copy.deepcopy(collection.embeddings["t"])
    # In a fused collection, the table's own calls leave the hot ids as they are.
    reference = copy.deepcopy(table).train(not inside)
    apply_optimizer_in_backward(torch.optim.SGD, table.parameters(), {"lr": 0.5})
    optimizer = torch.optim.SGD(reference.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        for each in table, reference:
            (each(IDS.to(device)) @ each.weight.T).logsumexp(1).sum().backward()
        optimizer.step()
    # The two round 8-bit rows by other draws.
    assert_close(table.hot.weight, reference.hot.weight, 1e-4 if bits == 32 else 0.05)
    assert not torch.allclose(table.hot.weight, before, atol=0.01)


class Tied(nn.Module):
    def __init__(self, bits=8):
        super().__init__()
        self.items = rich(bits=bits, padding_idx=0)
        self.tags = rich(TTEmbeddingBag, bits=32, padding_idx=0)
        self.clicks = TTEmbeddingBag(ROWS, DIM, mode="sum", tt_ranks=4)

    def forward(self, ids):
        flat = ids.flatten()
        starts = torch.arange(ids.size(0)) * ids.size(1)
        state = self.items(ids).sum(1) + self.tags(ids) + self.clicks(flat, starts, flat.float().cos())
        if torch.jit.is_scripting():
            return state
        return state @ self.items.weight.T


def graph_of(model, how):
    example = IDS.view(4, 2)
    if how == "export":
        shapes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
        return torch.export.export(model, (example,), dynamic_shapes=shapes).module()
    if how == "compile":
        return torch.compile(model, fullgraph=True, backend="aot_eager")
    return torch.jit.trace(model, example) if how == "trace" else torch.fx.symbolic_trace(model)


@pytest.mark.parametrize("how", ["export", "compile", "trace", "fx"])
@both_widths
def test_graphs_take_other_batch_sizes(how, bits):
    model = Tied(bits).eval()
    ids = torch.cat([IDS, torch.randint(ROWS, (7,))]).view(5, 3)
    assert_close(graph_of(model, how)(ids), model(ids))


def test_a_script_can_be_saved():
    model, file = Tied().eval(), io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    state = torch.jit.load(io.BytesIO(file.getvalue()))(IDS.view(2, 4))
    assert_close(state @ model.items.weight.T, model(IDS.view(2, 4)))


@both_widths
def test_a_compiled_table_trains_its_hot_rows(bits):
    table = TTEmbedding(ROWS, DIM, tt_ranks=8, **HOT_FIELDS[bits])
    reference = copy.deepcopy(table)

    def loss_of(each):
        return (each(IDS) @ each.weight.T).logsumexp(1).mean()

    for each, loss in (table, torch.compile(loss_of, backend="aot_eager")), (reference, loss_of):
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            loss(each).backward()
            optimizer.step()
    assert table.hot.weight.any()
    assert_close(table.weight, reference.weight, 1e-4)


def features(ids, keys=("f",)):
    return KeyedJaggedTensor(list(keys), ids, lengths=torch.ones_like(ids))


def test_a_collections_table_is_called_as_the_module_that_it_replaced():
    sequences = EmbeddingCollection([EmbeddingConfig(ROWS, DIM, "t", feature_names=["f"])])
    bags = EmbeddingBagCollection([EmbeddingBagConfig(ROWS, DIM, "t", feature_names=["f"])])
    sequences, bags = compress(nn.ModuleList([sequences, bags]), min_rows=1, tt_ranks=4, from_weights=False)
    expected = sequences(features(IDS))["f"].values()
    assert_close(sequences.embeddings["t"](input=IDS), expected)
    assert_close(bags.embedding_bags["t"](IDS, torch.arange(9)), bags(features(IDS))["f"])
    grow(sequences, {"t": 900})
    assert sequences.embeddings["t"].weight.shape == (900, DIM)
    assert_close(copy.deepcopy(sequences.embeddings["t"])(IDS), expected)


def test_a_fused_collection_steps_a_table_that_is_called_by_itself(device):
    config = TTEmbeddingConfig(ROWS, DIM, "t", feature_names=["f"], tt_ranks=8)
    fused = TTEmbeddingCollection([config], device)
    reference = copy.deepcopy(fused)
    apply_optimizer_in_backward(RowWiseAdagrad, fused.parameters(), {"lr": 0.1, "eps": 1.0})
    optimizer, ids = torch.optim.Adagrad(reference.parameters(), 0.1, eps=1.0), IDS.to(device)
    for with_collection in False, True:
        optimizer.zero_grad()
        for each in fused, reference:
            loss = each.embeddings["t"](ids[:4]).sum()
            (loss + each(features(ids))["f"].values().sum() if with_collection else loss).backward()
        optimizer.step()
        assert_close(fused.embeddings["t"].weight, reference.embeddings["t"].weight)


def test_rows_can_be_scaled_in_place():
    tables = TTEmbeddingCollection([TTEmbeddingConfig(ROWS, DIM, "t", feature_names=["heard", "next"], tt_ranks=4)])
    table = tables.embeddings["t"]
    out = tables(features(IDS, ["heard", "next"]))
    loss = out["next"].values().square().sum()
    for rows in out["heard"].values(), table(IDS.view(2, 4)):
        rows *= 4
        loss = loss + rows.sum()
    expected = table(IDS[4:]).square().sum() + 4 * table(IDS[:4]).sum() + 4 * table(IDS).sum()
    assert_same_with_gradients(loss, expected, list(table.cores))
