"""A grown table keeps its old rows and their optimizer state."""

import copy

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward as in_backward
from torchrec import KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingCollection, grow, load_checkpoint, save_checkpoint
from tests.modules import helpers, test_sequences
from tests.reference import assert_close

ADAGRAD = {"lr": 0.1, "initial_accumulator_value": 0.5}


def collection(device="cpu", rows=300, **more):
    return TTEmbeddingBagCollection([helpers.tt("item", rows, 16, ["item"], **more)], device=device)


def rows(model, ids):
    ids = torch.as_tensor(ids)
    out = model(KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids)).to(model.device))["item"]
    return out if torch.is_tensor(out) else out.values()


def step(model, optimizers, ids=range(300)):
    loss = rows(model, ids).sin().sum()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("more", [{}, {"ranks": [8]}, {"ranks": (5, 8, 8)}, {"tt_order": torch.randperm(300)}])
def test_old_rows_stay_and_train_on_as_before(device, attached, more):
    models = [first := collection(device, **more), copy.deepcopy(first)]
    optimizers = [[] if attached else [torch.optim.Adagrad(model.parameters(), **ADAGRAD)] for model in models]
    for model in models if attached else ():
        in_backward(torch.optim.Adagrad, model.parameters(), ADAGRAD)
    graphs = [step(*pair) for pair in zip(models, optimizers, strict=True)]
    before = rows(first, range(300))
    assert grow(first, {"item": 5000}, optimizers[0]) is first
    assert torch.equal(rows(first, range(300)), before) and graphs[0].grad_fn
    for pair in zip(models, optimizers, strict=True):
        step(*pair)
    assert_close(rows(first, range(300)), rows(models[1], range(300)), 1e-4)
    new = rows(first, range(4000, 5000))
    assert 0.3 < new.std() / before.std() < 3
    step(first, optimizers[0], range(4000, 5000))
    assert rows(first, range(4000, 5000)).sin().sum() < new.sin().sum()


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam])
def test_a_checkpoint_loads_into_a_grown_model(tmp_path, kind):
    def build():
        return TTEmbeddingCollection([test_sequences.tt("item", 300, ["item"], tt_order=torch.randperm(300))])

    old, new = build(), grow(build(), {"item": 900})
    optimizers = [kind(model.parameters(), eps=0.1) for model in (old, new)]
    step(old, optimizers[:1])
    save_checkpoint(tmp_path, old, optimizers[0])
    with pytest.raises(ValueError, match=r"num_embeddings=300.*allow_growth=True"):
        load_checkpoint(tmp_path, new, optimizers[1])
    load_checkpoint(tmp_path, new, optimizers[1], allow_growth=True)
    assert torch.equal(rows(new, range(300)), rows(old, range(300)))
    for model, optimizer in zip((old, new), optimizers, strict=True):
        step(model, [optimizer])
    assert_close(rows(new, range(300)), rows(old, range(300)))
    assert len(rows(new, range(900)).unique(dim=0)) == 900


def test_a_larger_table_with_other_digits_is_no_growth(tmp_path):
    save_checkpoint(tmp_path, collection())
    with pytest.raises(ValueError, match="table 'item' was saved with num_embeddings=300"):
        load_checkpoint(tmp_path, collection(rows=5000), allow_growth=True)


@pytest.mark.parametrize(
    ("sizes", "more", "message"),
    [
        ({"item": 299}, {}, "table 'item': it has 300 rows, and cannot shrink"),
        ({"item": 10**7}, {}, "it can grow to 3211264 rows at most"),
        ({"item": 400, "user": 5}, {}, "the model has no TT table 'user'"),
        ({"item": 400}, {"tt_hash_ids": True}, "would move every id to another row"),
    ],
)
def test_what_cannot_grow_is_left_as_it_was(sizes, more, message):
    model = collection(**more)
    with pytest.raises(ValueError, match=message):
        grow(model, sizes)
    assert model.embedding_bags["item"].shape.rows == model.embedding_bag_configs()[0].num_embeddings == 300
