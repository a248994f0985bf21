"""What a framework puts on a config, into an `init_fn` and on a collection, through the swap and into copies."""

import copy
import dataclasses
import functools
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LRU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule
from torchrec.sparse.jagged_tensor import KeyedTensor

from flowtt_torchrec import (
    TTEmbedding,
    TTEmbeddingBagCollection,
    compress,
    decompress,
    dense_state_dict,
    grow,
    load_dense,
    load_for_inference,
    portable,
    prepare_for_inference,
)
from flowtt_torchrec.modules.collection import configs_of
from flowtt_torchrec.serving import model as serving
from tests.modules.helpers import tt
from tests.reference import assert_close

ROWS = 6000
META = torch.device("meta")
PRETRAINED = torch.randn(ROWS, 16, generator=torch.Generator().manual_seed(0))
swap = functools.partial(compress, min_rows=1000, tt_ranks=4)


def bags(device=META, **fields):
    return EmbeddingBagCollection([EmbeddingBagConfig(ROWS, 16, "t", feature_names=["f"], **fields)], device=device)


def batch(ids):
    return KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids))


@dataclasses.dataclass
class OwnConfig(EmbeddingConfig):
    owner: str = "nobody"
    team = "ads"

    @property
    def label(self):
        return f"{self.team}/{self.name}"


def test_fields_of_an_instance_and_of_a_subclass_survive_every_swap():
    config = OwnConfig(ROWS, 16, "t", feature_names=["f"], owner="me")
    config.trainable = False
    model = swap(EmbeddingCollection([config]), from_weights=False)
    other = compress(EmbeddingCollection([config]), min_rows=1000, tt_ranks=2, from_weights=False)
    like = compress(other, like=model.state_dict(), from_weights=False)
    for each in model, like, grow(copy.deepcopy(model), {"t": 2 * ROWS}), decompress(model):
        (found,) = configs_of(each)
        assert (found.trainable, found.owner, found.team, found.label) == (False, "me", "ads", "ads/t")
    assert not hasattr(configs_of(decompress(model))[0], "tt_ranks")


def copy_if_whole(weight):
    if weight.shape == PRETRAINED.shape:
        return weight.data.copy_(PRETRAINED)
    return weight.data.normal_()


def from_file():
    return PRETRAINED.clone()


GIVEN_ROWS = {
    "sliced": lambda weight: weight.data.copy_(PRETRAINED[: len(weight)]),
    "only_at_full_size": copy_if_whole,
    "read_and_sliced": lambda weight: weight.copy_(from_file()[: len(weight)]),
    "read_whole": lambda weight: weight.copy_(from_file()),
    "assigned": lambda weight: setattr(weight, "data", from_file()),
    "with_noise": lambda weight: weight.normal_().add_(from_file()[: len(weight)]),
    "three_rows": lambda weight: weight.normal_()[:3].copy_(from_file()[:3]),
    "signs": lambda weight: weight.copy_(from_file()[: len(weight)].sign()),
    "from_numpy": lambda weight: weight.copy_(torch.from_numpy(np.array(from_file()[: len(weight)].tolist()))),
}


@pytest.mark.parametrize("init_fn", GIVEN_ROWS)
def test_pretrained_rows_are_not_replaced_by_noise(init_fn):
    with pytest.raises(ValueError, match=r"table 't': its init_fn.*load_dense"):
        swap(bags(init_fn=GIVEN_ROWS[init_fn])).to_empty(device="cpu").reset_parameters()


NOISE = {
    "seeded": lambda weight: weight.normal_(0, 0.01, generator=torch.Generator().manual_seed(1)),
    "seeded_globally": lambda weight: (torch.manual_seed(1), weight.normal_(0, 0.01)),
    "with_a_padding_row": lambda weight: weight.normal_(0, 0.01)[0].zero_(),
    "discrete": lambda weight: weight.bernoulli_().sub_(0.5).mul_(0.02),
    "truncated": lambda weight: nn.init.trunc_normal_(weight, std=0.01),
}


@pytest.mark.parametrize("init_fn", NOISE)
def test_noise_still_gives_its_deviation(init_fn):
    table = TTEmbeddingBagCollection([tt("t", ROWS, 16, ["f"], init_fn=NOISE[init_fn])]).embedding_bags["t"]
    assert table.rebuild().std().item() == pytest.approx(0.01, rel=0.1)


def trained(**fields):
    tables = [tt("t", ROWS, 16, ["f"], 4, **fields), EmbeddingBagConfig(ROWS, 8, "d", feature_names=["f"])]
    model = nn.ModuleDict({"tables": TTEmbeddingBagCollection(tables), "top": nn.Linear(2, 2)})
    if fields.get("hot_rows"):
        model["tables"].embedding_bags["t"].keep_rows(torch.arange(5), torch.randn(5, 16))
    return model


def test_dense_weights_come_out_of_an_unsharded_model_and_go_into_one():
    order = torch.randperm(ROWS)
    hot = trained(tt_order=order, hot_rows=8)
    stock = decompress(copy.deepcopy(hot))
    torch.testing.assert_close(dense_state_dict(hot), dict(stock.state_dict()))
    errors = {}
    wanted = dense_state_dict(trained(tt_order=order))
    load_dense(hot, wanted, report=errors.__setitem__)
    assert errors["t"] < 1e-3
    for key, value in dense_state_dict(hot).items():
        assert_close(value, wanted[key], 1e-3)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("tables.embedding_bags.x.weight", PRETRAINED, "no entry"),
        ("tables.embedding_bags.t.weight", PRETRAINED[1:], r"shape \(6000, 16\), got \(5999"),
        ("tables.embedding_bags.t.weight", PRETRAINED.log(), "finite"),
        ("tables.embedding_bags.d.weight", PRETRAINED, "has the shape"),
    ],
)
def test_wrong_dense_weights_change_nothing(key, value, message):
    model = trained()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        load_dense(model, {"top.bias": torch.ones(2), key: value})
    torch.testing.assert_close(model.state_dict(), before)


def scale_output(module, arguments, output):
    return KeyedTensor(output.keys(), output.length_per_key(), module.top(output.values() * module.scale) * module.gain)


def next_ids(module, arguments, named):
    return (batch(arguments[0].values() + 1),), named


def with_attachments(seed=0):
    torch.manual_seed(seed)
    tables = trained(hot_rows=8)["tables"]
    tables.gain = 3.0
    tables.scale = nn.Buffer(torch.rand(24))
    tables.top = nn.Linear(24, 24)
    tables.register_forward_hook(scale_output)
    tables.register_forward_pre_hook(next_ids, with_kwargs=True)
    return nn.Sequential(tables)


def frozen(model):
    return prepare_for_inference(model, [batch(torch.arange(9))], gpu_bytes=1e9)


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr(serving, "P99_CALLS", 3)


def test_copies_keep_a_collections_hooks_and_members(tmp_path):
    model, features = with_attachments(), batch(torch.arange(9))
    wanted = model(features).values()
    served = frozen(model)
    served.save(tmp_path / "m")
    torch.save(served, file := io.BytesIO())
    copies = [portable(model), served, copy.deepcopy(served), load_for_inference(tmp_path / "m", with_attachments(1))]
    copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    model[0].scale.zero_()
    for each in copies:
        assert_close(each(features).values(), wanted)


@pytest.mark.parametrize("make", [portable, frozen])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tables: tables.embedding_bags["d"].register_forward_hook(print), "table 'd' has a forward hook"),
        (lambda tables: setattr(tables, "forward", print), "forward was replaced"),
        (
            lambda tables: parametrize.register_parametrization(tables.embedding_bags["d"], "weight", nn.Tanh()),
            "table 'd' is parametrized",
        ),
        (lambda tables: setattr(tables, "tables", 1), "attribute 'tables'"),
    ],
)
def test_what_a_copy_would_not_run_is_refused(make, change, message):
    tables = trained()["tables"]
    change(tables)
    with pytest.raises(ValueError, match=message):
        make(tables)


class WithPlainTable(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.tables = TTEmbeddingBagCollection([tt("t", ROWS, 16, ["f"], 4)], device=torch.device(device))
        fields = {"tt_ranks": 4, "tt_order": torch.randperm(ROWS), "hot_rows": 32, "hot_bits": 8}
        self.items = TTEmbedding(ROWS, 16, padding_idx=7, device=device, **fields)

    def forward(self, features):
        return self.tables(features).values() + self.items(features.values())


def test_a_plain_table_beside_the_collections_is_saved_whole_and_moves_to_dense(tmp_path):
    model, features = WithPlainTable(), batch(torch.arange(9))
    model.items.keep_rows(torch.arange(5), torch.randn(5, 16))
    model.items.padding_row.fill_(2)
    frozen(model).save(tmp_path / "m")
    assert_close(load_for_inference(tmp_path / "m", WithPlainTable("meta"))(features), model(features))
    assert_close(dense_state_dict(model)["items.weight"], model.items.weight)


class CallsItsTables(EmbeddingCollection):
    def forward(self, features):
        return self.embeddings["t"](input=features.values())


def test_a_server_may_give_the_collection_a_stock_class():
    model = swap(EmbeddingCollection([EmbeddingConfig(ROWS, 16, "t", feature_names=["f"])]), from_weights=False)
    features = batch(torch.arange(9))
    wanted = model(features)["f"].values()
    model.__class__ = CallsItsTables
    assert_close(model(features), wanted)


def with_collisions():
    tables = TTEmbeddingBagCollection([tt("t", ROWS, 16, ["f"], 4)])
    slots = MCHManagedCollisionModule(ROWS, torch.device("cpu"), LRU_EvictionPolicy(), 1, 2**40)
    return ManagedCollisionEmbeddingBagCollection(tables, ManagedCollisionCollection({"t": slots}, configs_of(tables)))


@pytest.mark.parametrize("is_early_folder", [False, True])
def test_a_trained_zch_model_that_was_saved_frozen_loads(tmp_path, monkeypatch, is_early_folder):
    model, features = with_collisions(), batch(torch.arange(9))
    model(features)
    with monkeypatch.context() as patch:
        if is_early_folder:
            patch.setattr(serving, "UNSAVED", "another_entry")
        frozen(model.eval()).save(tmp_path / "m")
    loaded = load_for_inference(tmp_path / "m", with_collisions())
    assert_close(loaded(features)[0].values(), model(features)[0].values())
