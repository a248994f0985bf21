"""`compress(model, like=...)` builds the tables that were saved, and the errors for other tables say so."""

import copy
import re
import uuid

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from flowtt_torchrec import (
    TTEmbeddingBagCollection,
    TTEmbeddingCollection,
    compress,
    decompress,
    load_checkpoint,
    load_for_inference,
    prepare_for_inference,
    save_checkpoint,
)
from flowtt_torchrec.modules.config import tt_config

# A table of 60,000 rows is one that `compress` would swap by default, and one of 600 is one that it would not.
ROWS = {"large": 60_000, "hot": 600, "hashed": 601, "two": 602, "four": 603, "history": 604, "country": 20}
SEQUENCES = ("history", "country")
TRAINED = {
    "hot": {"tt_ranks": (3, 5), "tt_p_shapes": (5, 8, 16), "tt_q_shapes": (4, 2, 1), "hot_rows": 8},
    "hashed": {"tt_ranks": 2, "tt_hash_ids": True},
    "two": {"tt_ranks": [3]},
    "four": {"tt_ranks": [2, 3, 2]},
    "history": {"tt_ranks": 4, "tt_order": torch.arange(604).roll(7), "hot_rows": 4, "tt_hash_ids": True},
}
BATCH = KeyedJaggedTensor(list(ROWS), torch.arange(6).repeat(7), lengths=torch.tensor([1, 2, 3] * 7))


class Model(nn.Module):
    """`fields` has the TT fields of some tables. Without it, both collections are stock."""

    def __init__(self, fields=None, device="cpu", rows=ROWS):
        super().__init__()
        pooled = []
        sequences = []
        for name, count in rows.items():
            if name in SEQUENCES:
                tables = sequences
                config = EmbeddingConfig(count, 8, name, feature_names=[name])
            else:
                tables = pooled
                config = EmbeddingBagConfig(count, 8, name, feature_names=[name], pooling=PoolingType.MEAN)
            tables.append(tt_config(config, **fields[name]) if name in (fields or {}) else config)
        kinds = (EmbeddingBagCollection, EmbeddingCollection)
        if fields is not None:
            kinds = (TTEmbeddingBagCollection, TTEmbeddingCollection)
        self.bags = kinds[0](pooled, device=torch.device(device))
        self.rows = kinds[1](sequences, device=torch.device(device))

    def forward(self, features):
        rows = self.rows(features)
        return torch.cat([self.bags(features).values().flatten(), *(rows[name].values().flatten() for name in rows)])


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(1)
    model = Model(TRAINED)
    model.bags.embedding_bags["hot"].keep_rows(torch.tensor([1, 4]), torch.ones(2, 8))
    return model.eval()


@pytest.fixture(scope="module")
def checkpoint(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    save_checkpoint(folder, trained)
    return folder


def freeze(model, folder):
    prepare_for_inference(model, [BATCH], gpu_bytes=1e8, device="cpu").save(folder)
    return folder


@pytest.fixture(scope="module")
def frozen(trained, tmp_path_factory):
    return freeze(trained, tmp_path_factory.mktemp("frozen"))


def assert_same_tables(model, trained):
    """Equal keys, sizes, definitions and orders."""
    found = model.state_dict()
    expected = trained.state_dict()
    assert {key: value.shape for key, value in found.items()} == {key: value.shape for key, value in expected.items()}
    for key in expected:
        if key.endswith((".definition", ".order")):
            assert torch.equal(found[key], expected[key]), key


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("source", ["checkpoint", "frozen", "state_dict"])
def test_a_meta_model_gets_every_kind_of_saved_table(request, trained, source):
    like = trained.state_dict() if source == "state_dict" else request.getfixturevalue(source)
    model = compress(Model(device="meta"), like=like)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert_same_tables(model, trained)
    if source == "frozen":
        model = load_for_inference(like, model, device="cpu")
    elif source == "checkpoint":
        load_checkpoint(like, model.to_empty(device="cpu"))
    else:
        model.to_empty(device="cpu").load_state_dict(like)
    torch.testing.assert_close(model.eval()(BATCH), trained(BATCH))


def test_a_checkpoint_at_a_url_that_is_still_being_written(trained):
    url = f"memory://{uuid.uuid4()}"
    save_checkpoint(url, trained, background=True)
    assert_same_tables(compress(Model(device="meta"), like=url), trained)
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_folder_that_torch_wrote(trained, tmp_path):
    dcp.save({"app": {"net": trained.state_dict()}}, checkpoint_id=tmp_path)
    assert_same_tables(compress(Model(device="meta"), like=tmp_path), trained)


@pytest.mark.parametrize("was_tt", [False, True])
def test_a_frozen_model_whose_sequence_tables_are_all_dense(tmp_path, was_tt):
    source = Model({"two": TRAINED["two"]})
    if not was_tt:
        source.rows = decompress(source.rows)
    freeze(source, tmp_path)
    for start in Model(device="meta"), Model(TRAINED, device="meta"):
        served = load_for_inference(tmp_path, compress(start, like=tmp_path), device="cpu")
        torch.testing.assert_close(served(BATCH), source(BATCH))


def inside(model, path):
    for name in reversed(path.split(".") if path else []):
        model = nn.ModuleDict({name: model})
    return model


@pytest.mark.parametrize(
    ("saved_at", "built_at"),
    [("module", ""), ("", "module"), ("module.model", "model"), ("_orig_mod.module", "model"), ("a.module.b", "a.b")],
)
def test_either_model_may_be_inside_another(trained, saved_at, built_at):
    model = Model(device="meta")
    compress(inside(model, built_at), like=inside(trained, saved_at).state_dict())
    assert_same_tables(model, trained)


def test_a_collection_alone_finds_its_tables(trained, checkpoint):
    assert_same_tables(compress(Model(device="meta").rows, like=checkpoint), trained.rows)


def test_tables_of_one_name_in_two_collections_are_told_apart(trained):
    other = Model({"hot": {"tt_ranks": 2}}, device="meta")
    state = nn.ModuleDict({"user": trained, "item": other}).state_dict(prefix="module.")
    model = compress(nn.ModuleDict({"item": Model(device="meta"), "user": Model(device="meta")}), like=state)
    assert_same_tables(model["user"], trained)
    assert_same_tables(model["item"], other)
    with pytest.raises(ValueError, match=r"could be those in module\.user\.bags.* ones in module\.item\.bags"):
        compress(Model(device="meta"), like=state)


def test_equal_copies_of_a_model_are_no_obstacle(trained):
    state = nn.ModuleDict({"model": trained, "average": copy.deepcopy(trained)}).state_dict()
    assert_same_tables(compress(Model(device="meta"), like=state), trained)


@pytest.mark.filterwarnings("error::UserWarning")
def test_tables_that_are_as_saved_keep_their_parameters(trained, checkpoint):
    model = Model(TRAINED)
    before = list(model.parameters())
    assert all(old is new for old, new in zip(before, compress(model, like=checkpoint).parameters(), strict=True))
    dense = Model()
    assert type(compress(dense, like=dense.state_dict()).bags) is EmbeddingBagCollection


def test_other_tt_tables_are_replaced_with_a_warning_and_go_on_training(trained, checkpoint):
    model = Model(TRAINED | {"large": {"tt_ranks": 2}, "two": {"tt_ranks": 7}})
    apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    model(BATCH).sum().backward()
    with pytest.warns(UserWarning, match="starts at random") as caught:
        compress(model, like=checkpoint)
    assert [re.match(r"table '(\w+)'", str(each.message))[1] for each in caught] == ["large", "two"]
    assert_same_tables(model, trained)
    before = model.bags(BATCH)
    before.values().sum().backward()
    for name in "large", "two", "four":
        assert model.bags(BATCH)[name].sum() < before[name].sum()


def test_dense_weights_are_fitted_under_the_saved_order():
    source = Model({"history": {"tt_ranks": 4, "tt_order": torch.randperm(604)}})
    errors = {}
    model = compress(decompress(copy.deepcopy(source)), like=source.state_dict(), report=errors.__setitem__)
    assert errors == {"history": pytest.approx(0, abs=1e-3)}
    torch.testing.assert_close(model(BATCH), source(BATCH), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tt_ranks", 32),
        ("ratio", 10),
        ("max_bytes", 10**6),
        ("min_rows", 1),
        ("hot_share", 0.5),
        ("group_size", 16),
        ("sequences", False),
        ("orders", {"hot": torch.arange(600)}),
    ],
)
def test_a_size_beside_like_is_refused(checkpoint, name, value):
    with pytest.raises(ValueError, match=f"as it was saved, so leave out {name}"):
        compress(Model(device="meta"), like=checkpoint, **{name: value})


@pytest.mark.parametrize("source", ["checkpoint", "frozen"])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS | {"history": 700}, "table 'history' was saved with num_embeddings=604 .* but has 700"),
        (ROWS | {"large": 5}, "table 'large' was saved with num_embeddings=60000"),
        (ROWS | {"new": 5}, "the model's table 'new' was not saved"),
        ({name: count for name, count in ROWS.items() if name != "two"}, "the saved table 'two' is not in the model"),
    ],
)
def test_a_model_of_other_tables_is_refused_and_left_as_it_was(request, source, rows, message):
    model = Model(device="meta", rows=rows)
    with pytest.raises(ValueError, match=f"does not fit the model: {message}"):
        compress(model, like=request.getfixturevalue(source))
    assert (type(model.bags), type(model.rows)) == (EmbeddingBagCollection, EmbeddingCollection)


def test_a_collection_that_was_not_saved_is_refused(trained):
    with pytest.raises(ValueError, match=r"rows\.embeddings, and the saved ones are in bags\.embedding_bags$"):
        compress(Model(device="meta"), like=trained.bags.state_dict(prefix="bags."))
    with pytest.raises(ValueError, match="the saved ones are in no collection"):
        compress(Model(device="meta"), like={"model": trained.state_dict()})


@pytest.mark.parametrize("key", ["bags.embedding_bags.hashed.definition", "rows.embeddings.history.order"])
def test_a_state_dict_without_what_defines_a_table_is_refused(trained, key):
    state = trained.state_dict()
    del state[key]
    with pytest.raises(ValueError, match=f"{key} was not saved"):
        compress(Model(device="meta"), like=state)


def test_what_is_no_source_is_named(trained, tmp_path):
    torch.save(trained.state_dict(), tmp_path / "state.pt")
    for like, message in (tmp_path, "is neither"), (tmp_path / "absent", "is neither"), (tmp_path / "state.pt", "load"):
        with pytest.raises(ValueError, match=message):
            compress(Model(device="meta"), like=like)
    with pytest.raises(TypeError, match="like takes a folder or a state dict, got a Model"):
        compress(Model(device="meta"), like=trained)


OTHER_TABLES = {
    "ranks": TRAINED | {"two": {"tt_ranks": [4]}},
    "hot rows": TRAINED | {"hot": TRAINED["hot"] | {"hot_rows": 9}},
    "order": TRAINED | {"history": TRAINED["history"] | {"tt_order": None}},
    "saved dense": TRAINED | {"large": {}},
    "saved as cores": {name: fields for name, fields in TRAINED.items() if name != "history"},
}


@pytest.mark.parametrize("source", ["checkpoint", "frozen", "state_dict"])
@pytest.mark.parametrize("difference", OTHER_TABLES)
def test_the_line_that_a_mismatch_gives_mends_it(request, trained, source, difference):
    state_dict = trained.state_dict()

    def load(model):
        if source == "frozen":
            return load_for_inference(request.getfixturevalue(source), model, device="cpu")
        if source == "checkpoint":
            load_checkpoint(request.getfixturevalue(source), model)
        else:
            model.load_state_dict(state_dict)
        return model.eval()

    model = Model(OTHER_TABLES[difference])
    with pytest.raises((ValueError, RuntimeError)) as refusal:
        load(model)
    call = re.search(r"model = (compress\(model, like=.*?\))", str(refusal.value))[1]
    with pytest.warns(UserWarning, match="^table '"):
        model = eval(call, {"compress": compress, "model": model, "state_dict": state_dict})
    torch.testing.assert_close(load(model)(BATCH), trained(BATCH))


def test_a_dense_state_dict_still_gives_its_other_tensors_without_strict():
    dense = Model()
    model = Model({"large": {}})
    keys = model.load_state_dict(dense.state_dict(), strict=False)
    assert keys.missing_keys == [f"bags.embedding_bags.large.cores.{k}" for k in range(3)]
    assert torch.equal(model.bags(BATCH)["hot"], dense.bags(BATCH)["hot"])
