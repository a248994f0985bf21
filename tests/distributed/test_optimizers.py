"""Sharded cores follow the FBGEMM rule of a dense table, or the `torch.optim` class that FBGEMM does not have."""

import pytest
import torchrec.optim
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import optim

from flowtt_torchrec import TTEmbeddingBagCollectionSharder
from tests.distributed import models
from tests.distributed.models import LR, SGD, Model, dense, tt

OWNED_AND_REPLICATED = {"item": "table_wise", "user": "data_parallel", "tags": "row_wise"}
# A large epsilon keeps the rounding error of a near-zero gradient from becoming a full step.
EPS = 1e-2


def tables():
    return [tt("item", 1001), tt("user", 333), tt("tags", 99)]


@pytest.mark.parametrize(
    "choice",
    [
        (optim.SGD, {"lr": LR, "momentum": 0.9, "nesterov": True}),
        (optim.Adagrad, {"lr": LR, "eps": EPS, "lr_decay": 0.1}),
        (optim.Adam, {"lr": 0.01, "eps": EPS, "betas": (0.8, 0.9)}),
        (optim.AdamW, {"lr": 0.01, "eps": EPS, "weight_decay": 0.0}),
        (optim.NAdam, {"lr": 0.01, "eps": EPS}),
    ],
    ids=lambda choice: choice[0].__name__,
)
def test_in_backward_optimizers_equal_torch_optim(ranks, choice):
    ranks(2).run(models.check_training, OWNED_AND_REPLICATED, tables(), choice)


def train(device, tagged, fused_params, expected):
    model = models.tag(Model(tables()), tagged)
    sharded = models.shard(model, device, OWNED_AND_REPLICATED, TTEmbeddingBagCollectionSharder(fused_params))
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model))
    models.assert_same_weights(sharded, models.trained_reference(tables(), expected))


@pytest.mark.parametrize(
    ("tagged", "fused_params", "expected"),
    [
        (None, {"learning_rate": 0.3}, (optim.SGD, {"lr": 0.3})),
        (None, {"optimizer": EmbOptimType.EXACT_SGD, "weight_decay": 0.1}, (optim.SGD, {"lr": 0.01})),
        (None, {"optimizer": EmbOptimType.EXACT_ADAGRAD, "eps": EPS}, (optim.Adagrad, {"lr": 0.01, "eps": EPS})),
        (
            None,
            {"optimizer": EmbOptimType.ADAM, "eps": EPS, "beta1": 0.5, "weight_decay": 0.1},
            (optim.AdamW, {"lr": 0.01, "eps": EPS, "betas": (0.5, 0.999), "weight_decay": 0.1}),
        ),
        (
            None,
            {
                "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
                "eps": EPS,
                "weight_decay": 0.1,
                "weight_decay_mode": WeightDecayMode.L2,
            },
            (optim.Adagrad, {"lr": 0.01, "eps": EPS, "weight_decay": 0.1}),
        ),
        ((optim.Adagrad, {"lr": LR}), {"learning_rate": 9.0, "eps": EPS}, (optim.Adagrad, {"lr": LR, "eps": EPS})),
        ((torchrec.optim.RowWiseAdagrad, {"lr": LR, "eps": EPS}), None, (optim.Adagrad, {"lr": LR, "eps": EPS})),
        ((torchrec.optim.SGD, {"lr": 0.3}), None, (optim.SGD, {"lr": 0.3})),
        ((optim.SGD, {"lr": 0.3, "momentum": 0.9, "weight_decay": 0.1}), None, (optim.SGD, {"lr": 0.3})),
        (
            (optim.Adam, {"eps": EPS, "weight_decay": 0.1}),
            None,
            (optim.AdamW, {"lr": 0.01, "eps": EPS, "weight_decay": 0.1}),
        ),
        (None, {"optimizer": EmbOptimType.NONE}, SGD),
        (None, {}, SGD),
    ],
    ids=[
        "rate",
        "sgd",
        "adagrad",
        "adam",
        "row-wise",
        "tag-first",
        "row-wise-class",
        "torchrec-class",
        "torch-sgd",
        "torch-adam",
        "none",
        "outside",
    ],
)
def test_what_each_way_to_name_an_optimizer_means(gloo_ranks, tagged, fused_params, expected):
    gloo_ranks(2).run(train, tagged, fused_params, expected)


def train_with_shared_arguments(device):
    mixed = [dense("country", 50), tt("item", 1001)]
    model = Model(mixed)
    models.apply_in_backward(optim.SGD, model.bags.parameters(), {"lr": LR})
    sharded = models.shard(model, device, "table_wise")
    for batch in models.local_batches(model):
        sharded(batch.to(device))[0].backward()
        optim.SGD(sharded.module.head.parameters(), LR).step()
        sharded.zero_grad()
    models.assert_same_weights(sharded, models.train_unsharded(Model(mixed)))


def test_one_call_tags_dense_and_tt_tables_and_the_fused_optimizer_needs_no_step(gloo_ranks):
    gloo_ranks(2).run(train_with_shared_arguments)


def train_with_scheduler(device):
    model = models.tag(Model(tables()), models.ADAGRAD)
    sharded = models.shard(model, device, OWNED_AND_REPLICATED)
    optimizer = models.optimizer_of(sharded)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    models.train_pipelined(sharded, optimizer, models.local_batches(model), scheduler.step)

    def halve(optimizers):
        for each in optimizers:
            each.param_groups[0]["lr"] /= 2

    models.assert_same_weights(sharded, models.train_unsharded(Model(tables()), models.ADAGRAD, after_step=halve))


def test_a_scheduler_changes_the_rate_of_the_cores(ranks):
    ranks(2).run(train_with_scheduler)


def set_from_outside(device):
    model = models.tag(Model(tables()), (optim.Adam, {"lr": LR}))
    sharded = models.shard(model, device, "data_parallel")
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model, [0]))
    fused = sharded.fused_optimizer
    fused.update_hyper_parameters({"lr": 0.5, "beta2": 0.7, "lower_bound": 1.0})
    fused.set_optimizer_step(40)
    assert [(group["lr"], group["betas"]) for group in fused.param_groups] == [(0.5, (0.9, 0.7))]
    assert {int(state["step"]) for state in fused.state.values()} == {40}


def test_hyperparameters_and_step_are_set_as_for_dense_tables(gloo_ranks):
    gloo_ranks(2).run(set_from_outside)


def gradients(device):
    model, reference = Model(tables()), Model(tables())
    for each in model, reference:
        each.bags.embedding_bags["user"].cores[1].requires_grad_(False)
    sharder = TTEmbeddingBagCollectionSharder({"optimizer": EmbOptimType.NONE})
    sharded = models.shard(model, device, OWNED_AND_REPLICATED, sharder)
    for step, batch in enumerate(models.local_batches(model, [0, 1])):
        sharded(batch.to(device))[0].backward()
        reference(models.make_batch(model, step, [24]))[0].backward()
    expected = dict(reference.named_parameters())
    held = {name: core for name, core in sharded.named_parameters() if ".cores." in name and core.numel()}
    for name, core in held.items():
        if (gradient := expected[name].grad) is None:
            assert core.grad is None
        else:
            assert (core.grad.cpu() - gradient).abs().max() <= models.tolerance_on(device) * gradient.abs().max(), name
    models.assert_same_weights(sharded, reference, tolerance=0)
    return len(held)


def test_under_the_rule_none_the_cores_accumulate_the_global_gradient(ranks):
    assert sorted(ranks(2).run(gradients)) == [9, 9]


def two_calls_in_one_step(device):
    model, reference = models.tag(Model(tables()), models.ADAGRAD), Model(tables())
    sharded = models.shard(model, device, OWNED_AND_REPLICATED)
    batches = models.local_batches(model, [0, 1])
    sum(sharded.module.bags(batch.to(device).sparse).values().square().mean() for batch in batches).backward()
    sum(
        reference.bags(models.make_batch(model, step, [24]).sparse).values().square().mean() for step in (0, 1)
    ).backward()
    models.ADAGRAD[0](reference.bags.parameters(), **models.ADAGRAD[1]).step()
    models.assert_same_weights(sharded, reference)


def test_two_calls_before_one_backward_make_one_update(gloo_ranks):
    gloo_ranks(2).run(two_calls_in_one_step)
