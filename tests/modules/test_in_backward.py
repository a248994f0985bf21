import copy

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec import KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingBagCollection
from flowtt_torchrec.ops.stored import store_of
from tests.modules.helpers import mixed_tables, random_features, tt
from tests.reference import assert_close

OPTIMIZERS = [
    (torch.optim.SGD, {"lr": 0.1}),
    (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    (torch.optim.Adagrad, {"lr": 0.1}),
    (torch.optim.Adagrad, {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.01, "initial_accumulator_value": 0.1}),
    (torch.optim.Adam, {"lr": 0.01, "weight_decay": 0.01}),
    (torch.optim.Adam, {"lr": 0.01, "amsgrad": True}),
    (torch.optim.AdamW, {"lr": 0.01, "betas": (0.8, 0.99), "weight_decay": 0.1}),
    (torch.optim.RMSprop, {"lr": 0.01}),
]


def pair(device):
    collection = TTEmbeddingBagCollection(mixed_tables(), device=device)
    return collection, copy.deepcopy(collection)


def loss(collection, *batches):
    return sum(collection(features).values().sin().mean() for features in batches)


def assert_same_weights(actual, expected):
    for pair in zip(actual.parameters(), expected.parameters(), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_update_in_backward_equals_an_external_optimizer_under_a_schedule(device, kind, options):
    fused, external = pair(device)
    apply_optimizer_in_backward(kind, fused.parameters(), options)
    optimizer = kind(external.parameters(), **options)
    for step in range(4):
        features = random_features(device)
        loss(fused, features).backward()
        loss(external, features).backward()
        optimizer.step()
        optimizer.zero_grad()
        for each in [optimizer, *(parameter._in_backward_optimizers[0] for parameter in fused.parameters())]:
            for group in each.param_groups:
                group["lr"] /= 1 + step
    assert all(parameter.grad is None for parameter in fused.parameters())
    assert_same_weights(fused, external)


def test_two_calls_in_one_backward_make_one_update(device):
    fused, external = pair(device)
    apply_optimizer_in_backward(torch.optim.Adagrad, fused.parameters(), {"lr": 0.1})
    batches = random_features(device), random_features(device)
    loss(fused, *batches).backward()
    loss(external, *batches).backward()
    torch.optim.Adagrad(external.parameters(), lr=0.1).step()
    assert_same_weights(fused, external)


def test_tables_without_an_optimizer_keep_their_gradient(device):
    partly, external = pair(device)
    apply_optimizer_in_backward(torch.optim.SGD, partly.embedding_bags["user"].parameters(), {"lr": 0.1})
    features = random_features(device)
    loss(partly, features).backward()
    loss(external, features).backward()
    torch.optim.SGD(external.embedding_bags["user"].parameters(), lr=0.1).step()
    assert_same_weights(partly, external)
    assert_close(partly.embedding_bags["item"].cores[1].grad, external.embedding_bags["item"].cores[1].grad)


def test_frozen_core_stays(device):
    collection, before = pair(device)
    apply_optimizer_in_backward(torch.optim.SGD, collection.parameters(), {"lr": 0.1})
    cores, old = collection.embedding_bags["user"].cores, before.embedding_bags["user"].cores
    cores[1].requires_grad_(False)
    loss(collection, random_features(device)).backward()
    assert [torch.equal(*pair) for pair in zip(cores, old, strict=True)] == [False, True, False]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.AdamW])
def test_a_per_sample_weight_that_is_not_finite_skips_its_tables_step(device, kind, bad):
    tables = [tt(name, 300, 16, [name], hot_rows=8) for name in ("user", "item")]
    bags = TTEmbeddingBagCollection(tables, is_weighted=True, device=device)
    apply_optimizer_in_backward(kind, bags.parameters(), {"lr": 0.01})
    for step in range(3):
        before = copy.deepcopy(bags.state_dict())
        weights = torch.rand(64)
        weights[40] = bad if step == 2 else 1
        features = KeyedJaggedTensor(["user", "item"], torch.randint(20, (64,)), weights, torch.full((32,), 2))
        pooled = bags(features.to(device)).values()
        pooled.backward(torch.ones_like(pooled))
    changed = {key for key, value in bags.state_dict().items() if not value.equal(before[key])}
    assert "embedding_bags.user.cores.1" in changed
    assert not any(".item." in key for key in changed)


def test_optimizers_that_are_attached_after_an_evaluation_step_the_cores(device):
    fused, external = pair(device)
    features = random_features(device)
    with torch.no_grad():
        fused(features)
    apply_optimizer_in_backward(torch.optim.SGD, fused.parameters(), {"lr": 0.1})
    with torch.no_grad():
        fused(features)
    # Without a store, every evaluation would find the address of each core anew.
    assert store_of(fused.embedding_bags["user"].cores[0]) is not None
    loss(fused, features).backward()
    loss(external, features).backward()
    torch.optim.SGD(external.parameters(), lr=0.1).step()
    assert_same_weights(fused, external)
