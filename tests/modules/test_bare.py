"""`compress`, `decompress`, `like`, `portable` and checkpoints on embeddings outside any collection."""

import copy
import io

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedTensor

from flowtt_torchrec import (
    TTEmbedding,
    TTEmbeddingBag,
    compress,
    decompress,
    dense_state_dict,
    grow,
    load_checkpoint,
    load_dense,
    portable,
    save_checkpoint,
)
from tests.modules.test_embedding import DIM, IDS, ROWS, Tied, features, graph_of, rich
from tests.reference import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*relative error")
BATCH = IDS.view(4, 2)


class Net(nn.Module):
    """Its names are those of BERT, where `embeddings` is no collection."""

    def __init__(self, device="cpu", rows=2048):
        super().__init__()
        items = nn.Embedding(rows, DIM, padding_idx=0, device=device)
        self.embeddings = nn.ModuleDict({"item": items, "norm": nn.LayerNorm(DIM, device=device)})
        self.tags = nn.ModuleList([nn.EmbeddingBag(2048, DIM, mode="sum", sparse=True, device=device)])
        self.places = nn.Embedding(2, DIM, device=device)

    def forward(self, ids):
        state = self.embeddings["norm"](self.embeddings["item"](ids) + self.places.weight).sum(1) + self.tags[0](ids)
        return state @ self.embeddings["item"].weight.T


def train(net, optimizer, steps):
    for step in steps:
        ids = torch.randint(40, (8, 2), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(ids), ids[:, 0] + 1).backward()
        optimizer.step()
    return net


def compressed(net):
    return compress(net, min_rows=100, ratio=4, hot_share=0.3, orders={"embeddings.item": torch.randperm(2048)})


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_compress_takes_plain_embeddings(kind):
    model = compress(nn.Sequential(kind(100_000, 16)), from_weights=False)
    assert sum(each.numel() for each in model.parameters()) < 200_000
    assert isinstance(model[0], kind) and model(torch.tensor([[1, 2]])).shape[-1] == 16
    assert isinstance(compress(kind(100_000, 16, device="meta")), TTEmbedding | TTEmbeddingBag)


def test_a_round_trip_keeps_outputs_options_hooks_and_modes():
    net = Net().eval()
    for table in net.embeddings["item"], net.tags[0]:
        table.weight.data = TTEmbedding(2048, DIM, tt_ranks=4).weight.detach().clone()
    net.tags[0].requires_grad_(False).register_buffer("gain", torch.tensor(3.0))
    net.tags[0].register_forward_hook(lambda module, _, out: module.gain * out)
    net.also = net.embeddings["item"]
    expected, shown, keys = net(BATCH), repr(net), list(net.state_dict())
    errors = {}
    compress(net, min_rows=100, tt_ranks=4, report=errors.__setitem__)
    assert list(errors) == ["embeddings.item", "tags.0"] and type(net.places) is nn.Embedding
    assert net.also is net.embeddings["item"] and net.tags[0].sparse
    for each in net, decompress(copy.deepcopy(net)):
        assert_close(each(BATCH), expected, 1e-4)
        assert not each.tags[0].training and not each.tags[0].weight.requires_grad
    assert repr(decompress(net)) == shown and list(net.state_dict()) == keys


def test_random_cores_start_like_the_rows_that_they_replace():
    table = nn.Embedding(5000, DIM, padding_idx=3, dtype=torch.bfloat16)
    nn.init.normal_(table.weight, std=0.02)
    new = compress(table, min_rows=1, tt_ranks=8, from_weights=False)
    assert abs(new.weight.std() / 0.02 - 1) < 0.05
    assert torch.equal(new(torch.tensor(3)), table.weight[3])
    assert decompress(new).weight.dtype == torch.bfloat16
    nn.init.normal_(new.weight)
    assert abs(new.weight.std() - 1) < 0.05


def test_sequences_false_leaves_an_embedding_dense():
    net = compress(Net("meta"), min_rows=100, tt_ranks=4, sequences=False)
    assert type(net.embeddings["item"]) is nn.Embedding and type(net.tags[0]) is TTEmbeddingBag


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def tied_to_a_layer():
    model = nn.Sequential(nn.Embedding(ROWS, DIM), nn.Linear(DIM, ROWS))
    model[1].weight = model[0].weight
    return model


OBSTACLES = {
    "mode='max'": lambda: nn.EmbeddingBag(ROWS, DIM, mode="max"),
    "max_norm": lambda: nn.Embedding(ROWS, DIM, max_norm=1),
    "scale_grad_by_freq": lambda: nn.Embedding(ROWS, DIM, scale_grad_by_freq=True),
    "Scaled, whose own methods": lambda: Scaled(ROWS, DIM),
    "shares its weight": tied_to_a_layer,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_swapped_is_named(reason):
    other = OBSTACLES[reason]()
    with pytest.raises(ValueError, match=reason):
        compress(other, min_rows=100, tt_ranks=4)
    with pytest.warns(UserWarning, match=f"stays dense.*{reason}"):
        model = compress(nn.ModuleList([other, nn.Embedding(ROWS, DIM)]), min_rows=100, tt_ranks=4)
    assert model[0] is other and isinstance(model[1], TTEmbedding)


def collection():
    return EmbeddingBagCollection([EmbeddingBagConfig(ROWS, DIM, "t", feature_names=["f"])])


def test_a_collections_hook_goes_through_the_swap_and_one_on_its_table_is_refused():
    tables = collection()
    tables.register_forward_hook(lambda _, __, out: KeyedTensor(out.keys(), out.length_per_key(), 0 * out.values()))
    swapped = compress(tables, min_rows=1, tt_ranks=4)
    assert not swapped(features(IDS))["f"].any() and not decompress(swapped)(features(IDS))["f"].any()
    tables.embedding_bags["t"].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="table 't' has a forward hook"):
        compress(tables, min_rows=1, tt_ranks=4)


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    net = compressed(Net())
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    save_checkpoint(tmp_path / "saved", train(net, optimizer, range(3)), optimizer)
    resumed = compress(Net("meta"), like=tmp_path / "saved").to_empty(device="cpu")
    other = torch.optim.Adam(resumed.parameters(), 0.01)
    load_checkpoint(tmp_path / "saved", resumed, other)
    assert torch.equal(train(resumed, other, range(3, 6))(BATCH), train(net, optimizer, range(3, 6))(BATCH))
    with pytest.raises(ValueError, match="like="):
        load_checkpoint(tmp_path / "saved", Net())


def test_like_finds_tables_under_other_paths_and_turns_them_back(tmp_path):
    net = compressed(Net())
    wrapped = compress(nn.Sequential(Net()), like=net.state_dict())
    wrapped[0].load_state_dict(net.state_dict())
    assert torch.equal(wrapped(BATCH), net(BATCH))
    with pytest.warns(UserWarning, match="starts at random"):
        compress(wrapped, like=Net().state_dict())[0].load_state_dict(Net().state_dict())
    with pytest.raises(ValueError, match=r"'embeddings\.item' was saved with num_embeddings=2048"):
        compress(Net(rows=3000), like=net.state_dict())

    table = rich(padding_idx=0)
    save_checkpoint(tmp_path / "table", table)
    for source in table.state_dict(), tmp_path / "table":
        compress(nn.Embedding(ROWS, DIM, 0), like=source).load_state_dict(table.state_dict())
    with pytest.raises(RuntimeError, match="like=state_dict"):
        table.load_state_dict(nn.Embedding(ROWS, DIM).state_dict())


def test_like_takes_the_state_of_just_the_collections():
    saved = compress(collection(), min_rows=1, tt_ranks=4).state_dict()
    model = compress(nn.ModuleList([collection(), nn.Embedding(ROWS, DIM)]), like=saved)
    model[0].load_state_dict(saved)
    assert type(model[1]) is nn.Embedding


def test_a_plain_embedding_grows():
    net = compressed(Net())
    before = net(BATCH)
    grow(net, {"embeddings.item": 5000})
    assert net.embeddings["item"](torch.tensor(4999)).any()
    assert_close(net(BATCH)[:, :2048], before)


def test_dense_weights_go_in_and_come_out():
    net, stock = compressed(Net()), Net()
    stock.embeddings["item"].weight.data[0] = 5.0
    load_dense(net, stock.state_dict())
    assert (net.embeddings["item"].weight[0] == 5).all()
    stock.load_state_dict(dense_state_dict(net))
    assert_close(stock(BATCH), net(BATCH))


@pytest.mark.parametrize("how", ["export", "trace", "fx"])
def test_a_portable_copy_needs_no_operator_of_ours(how):
    model = Tied().eval()
    model.items.weight.data[0] = 1.0
    model.tags.register_forward_hook(lambda _, __, out: 2 * out)
    copied = portable(model)
    graph = graph_of(copied, how)
    ids = torch.cat([IDS, torch.randint(ROWS, (7,))]).view(5, 3)
    assert "flowtt::" not in str(getattr(graph, "inlined_graph", "")) and "ops.flowtt" not in graph.code
    assert_close(graph(ids), model(ids))
    assert_close(copied(ids), model(ids))
    with pytest.raises(RuntimeError, match="read-only"):
        copied.items.weight.zero_()


def test_a_portable_copy_can_be_scripted():
    model, file = Tied().eval(), io.BytesIO()
    torch.jit.save(torch.jit.script(portable(model)), file)
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(BATCH) @ model.items.weight.T, model(BATCH))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_portable_copy_of_a_model_of_another_type(dtype):
    tables = compress(collection(), min_rows=1, tt_ranks=4, from_weights=False)
    model = nn.ModuleList([tables, collection(), rich(padding_idx=0)])
    for copied in portable(model).to(dtype), portable(model.to(dtype)):
        for place in 0, 1:
            assert_close(copied[place](features(IDS))["f"], model[place](features(IDS))["f"])
        assert copied[2](IDS).dtype == dtype
        assert_close(copied[2](IDS), model[2](IDS), 1e-2)
