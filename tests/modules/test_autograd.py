"""Every way to run a backward pass gives in-backward optimizers what it gives them on plain parameters."""

import copy
import gc

import pytest
import torch
import torchrec.optim
from torch.distributed.optim import _apply_optimizer_in_backward as in_backward
from torch.utils.checkpoint import checkpoint
from torchrec import KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingBagCollection, decompress
from tests.modules.helpers import random_features, tt
from tests.reference import assert_close

# A large epsilon keeps the rounding error of a near-zero gradient from becoming a full step.
ADAM = {"lr": 0.01, "eps": 1e-2}


def tables():
    return [tt("user", 500, 16, ["user", "friend"]), tt("item", 300, 16, ["item"])]


def twins(device, kind=torch.optim.Adam, options=ADAM, weighted=False):
    """A collection that is updated in backward, a plain copy, and the function that steps the copy."""
    fused = TTEmbeddingBagCollection(tables(), weighted, device)
    plain = copy.deepcopy(fused)
    in_backward(kind, fused.parameters(), options)
    optimizer = kind(plain.parameters(), **options)
    return fused, plain, lambda: (optimizer.step(), optimizer.zero_grad())


def loss(bags, features):
    return bags(features).values().sin().mean()


def l2(bags):
    return 0.01 * sum(core.square().sum() for core in bags.parameters())


def item_cores(bags):
    return list(bags.embedding_bags["item"].cores)


def assert_same_cores(actual, expected):
    for pair in zip(actual.parameters(), expected.parameters(), strict=True):
        assert_close(*pair)


def checkpointed(reentrant):
    def run(bags, features):
        scale = torch.ones((), device=bags.device, requires_grad=True)
        checkpoint(lambda scale: scale * loss(bags, features), scale, use_reentrant=reentrant).backward()

    return run


def frozen_during_forward(bags, features):
    bags.embedding_bags["item"].requires_grad_(False)
    value = loss(bags, features)
    bags.requires_grad_(True)
    value.backward()


def frozen_in_one_of_two_calls(bags, features):
    first = loss(bags, features)
    bags.embedding_bags["item"].requires_grad_(False)
    second = loss(bags, features)
    bags.requires_grad_(True)
    (first + second).backward()


def with_hook(bags, features):
    handle = item_cores(bags)[1].register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    loss(bags, features).backward()
    handle.remove()


def offloaded(bags, features):
    with torch.autograd.graph.save_on_cpu():
        value = loss(bags, features)
    value.backward()


PASSES = {
    "l2 after": lambda bags, features: (loss(bags, features) + l2(bags)).backward(),
    "l2 before": lambda bags, features: (l2(bags) + loss(bags, features)).backward(),
    "l2 alone": lambda bags, features: l2(bags.embedding_bags["item"]).backward(),
    "named inputs": lambda bags, features: loss(bags, features).backward(inputs=item_cores(bags)),
    "reentrant checkpoint": checkpointed(True),
    "checkpoint": checkpointed(False),
    "offloaded": offloaded,
    "frozen during forward": frozen_during_forward,
    "frozen in one of two calls": frozen_in_one_of_two_calls,
    "hook": with_hook,
    "create_graph": lambda bags, features: loss(bags, features).backward(create_graph=True),
}


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_makes_one_step_from_its_whole_gradient(device, name):
    fused, plain, step = twins(device)
    for run in (lambda bags, features: loss(bags, features).backward(), PASSES[name]) * 2:
        features = random_features(device)
        run(fused, features)
        run(plain, features)
        step()
    assert all(core.grad is None for core in fused.parameters())
    assert_same_cores(fused, plain)


def test_autograd_grad_returns_gradients_and_steps_nothing(device):
    fused, plain, _ = twins(device, weighted=True)
    features = random_features(device, weighted=True)
    weights = features.weights().requires_grad_()
    for inputs in item_cores, lambda _: [weights]:
        for pair in zip(
            *(torch.autograd.grad(loss(bags, features), inputs(bags)) for bags in (fused, plain)), strict=True
        ):
            assert_close(*pair)
    assert_same_cores(fused, plain)


@pytest.mark.parametrize("named", [slice(None), slice(1), slice(4, 5)], ids=str)
def test_naming_cores_steps_just_those_whenever_a_job_does_it(device, named):
    fused, plain, step = twins(device)
    for is_named in (False, False, True) * 2:
        features = random_features(device)
        for bags in fused, plain:
            inputs = list(bags.parameters())[named] if is_named else None
            (loss(bags, features) + l2(bags.embedding_bags["item"])).backward(inputs=inputs)
        step()
    assert_same_cores(fused, plain)


def test_autograd_grad_adds_a_regularizers_part_and_knows_unused_cores(device):
    fused, plain, _ = twins(device)
    features = random_features(device)
    found = [torch.autograd.grad(loss(bags, features) + l2(bags), list(bags.parameters())) for bags in (fused, plain)]
    for pair in zip(*found, strict=True):
        assert_close(*pair)
    cores = list(fused.parameters())
    with pytest.raises(RuntimeError, match="allow_unused=True"):
        torch.autograd.grad(cores[0].sum(), cores)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(loss(fused, features), cores, create_graph=True)
    assert torch.autograd.grad(cores[0].sum(), cores, allow_unused=True)[1] is None
    assert_same_cores(fused, plain)


def test_a_regularizer_from_before_a_step_is_refused(device):
    fused, *_ = twins(device)
    features = random_features(device)
    first = loss(fused, features)
    stale = l2(fused)
    first.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("retains", [False, True])
def test_a_later_backward_uses_the_cores_of_its_forward(device, retains):
    fused, plain, step = twins(device, torch.optim.SGD, {"lr": 0.5})
    features = random_features(device)
    first = loss(fused, features)
    second = first if retains else loss(fused, features)
    first.backward(retain_graph=retains)
    second.backward()
    (2 * loss(plain, features)).backward()
    step()
    assert_same_cores(fused, plain)
    assert_close(loss(fused, features), loss(plain, features))


def test_changing_the_cores_by_hand_before_backward_is_an_error(device):
    fused, plain, _ = twins(device)
    value = loss(fused, random_features(device))
    fused.load_state_dict(plain.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def warmed_up(device):
    """Twins after two steps."""
    fused, plain, step = twins(device, torch.optim.SGD, {"lr": 0.5})
    features = random_features(device)
    for _ in range(2):
        loss(fused, features).backward()
        loss(plain, features).backward()
        step()
    return fused, plain, step, features


CHANGES = {
    "in place": lambda bags, core: core.mul_(2),
    "detached": lambda bags, core: core.detach().mul_(2),
    "a slice": lambda bags, core: core[0].zero_(),
    "foreach": lambda bags, core: torch._foreach_mul_([core], 2),
    "out": lambda bags, core: torch.mul(core, 2, out=core),
    "init": lambda bags, core: torch.nn.init.normal_(core),
    "state dict": lambda bags, core: bags.state_dict()["embedding_bags.item.cores.1"].mul_(2),
    "memory": lambda bags, core: setattr(core, "data", core.data.clone()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_before_backward_raises_before_anything_is_stepped(device, change):
    fused, _, _, features = warmed_up(device)
    value = loss(fused, features)
    with torch.no_grad():
        CHANGES[change](fused, item_cores(fused)[1])
    before = copy.deepcopy(fused)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()
    torch.testing.assert_close(fused.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("change", ["memory", "hook", "frozen", "rate"])
def test_a_change_between_steps_is_followed(device, change):
    fused, plain, step, features = warmed_up(device)
    kept = []
    for bags in fused, plain:
        for core in item_cores(bags):
            kept.append(core.data)
            if change == "memory":
                core.data = 2 * core.data
            elif change == "frozen":
                core.requires_grad_(False)
            elif change == "hook" or bags is plain:
                core.register_hook(lambda grad: 3 * grad)
    value = loss(fused, features)
    for core in item_cores(fused) if change == "rate" else ():
        core._in_backward_optimizers[0].param_groups[0]["lr"] *= 3
    value.backward()
    loss(plain, features).backward()
    step()
    assert_same_cores(fused, plain)


def test_a_failed_pass_leaves_nothing_for_the_next(device):
    fused, plain, step = twins(device)
    features, failing = random_features(device), torch.ones((), device=device, requires_grad=True) * 1
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (failing * loss(fused, features)).backward()
    loss(fused, features).backward()
    loss(plain, features).backward()
    step()
    assert_same_cores(fused, plain)


@pytest.mark.filterwarnings("ignore:.*shares its cores")
def test_collections_that_share_a_table_step_it_once(device):
    fused, plain, step = twins(device)
    others = [TTEmbeddingBagCollection(tables()[1:], device=device) for _ in range(2)]
    for _ in range(2):
        features = random_features(device)
        for bags, other in zip((fused, plain), others, strict=True):
            other.embedding_bags["item"] = bags.embedding_bags["item"]
            (loss(bags, features) + loss(other, features)).backward()
        step()
    assert_same_cores(fused, plain)


def test_a_table_is_still_stepped_once_its_first_collection_is_gone(device):
    fused, plain, step = twins(device)
    for _ in range(2):
        features = random_features(device)
        loss(fused, features).backward()
        loss(plain, features).backward()
        step()
        held, fused = fused.embedding_bags, TTEmbeddingBagCollection(tables(), device="meta")
        fused.embedding_bags = held
        gc.collect()
    assert_same_cores(fused, plain)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("kind", "like"), [(torchrec.optim.RowWiseAdagrad, torch.optim.Adagrad), (torchrec.optim.Adam, torch.optim.Adam)]
)
def test_torchrec_optimizers_mean_what_they_mean_when_sharded(device, kind, like, compiled):
    torch.compiler.reset()
    plain = TTEmbeddingBagCollection(tables(), device=device)
    fused, features = copy.deepcopy(plain), random_features(device)
    in_backward(kind, fused.parameters(), dict(ADAM))
    loss(torch.compile(fused, fullgraph=True, backend="aot_eager") if compiled else fused, features).backward()
    loss(plain, features).backward()
    like(plain.parameters(), **ADAM).step()
    assert_same_cores(fused, plain)


def test_a_nan_stays_in_its_table(device):
    size = 4096 if device.type == "cuda" else 100
    bags = TTEmbeddingBagCollection([tt(name, 10**7, 16, [name]) for name in "ab"], device=device)
    bags.embedding_bags["a"].cores[0].data.fill_(torch.nan)
    # Table a has full chunks, which leave their slices behind in shared memory.
    ids = torch.cat([torch.randint(215, (size,)) * 216**2, torch.randint(10**7, (size,))])
    pooled = bags(KeyedJaggedTensor(["a", "b"], ids, lengths=torch.ones_like(ids)).to(device))
    pooled.values().backward(torch.ones(size, 32, device=device))
    assert pooled["a"].isnan().all() and pooled["b"].isfinite().all()
    assert all(core.grad.isfinite().all() for core in bags.embedding_bags["b"].cores)


def test_inverse_indices_with_equal_strides(device):
    bags = TTEmbeddingBagCollection(tables()[1:], device=device)
    inverse = (["item"], torch.tensor([[2, 0, 1, 1]]))
    features = KeyedJaggedTensor(
        ["item"], torch.tensor([1, 2, 3]), lengths=torch.ones(3).int(), inverse_indices=inverse
    )
    assert_close(bags(features.to(device)).values(), decompress(copy.deepcopy(bags).cpu())(features).values())
