"""Whole two-rank jobs, drawn at random, equal a reference in plain PyTorch that shares no code with the product."""

import contextlib
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torchrec.optim
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torchrec import PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from flowtt_torchrec import get_default_sharders
from tests.distributed import models
from tests.distributed.models import Model, dense, tt
from tests.reference import pool, rows_of

STEPS, TT_NAMES = 3, ("item", "user", "recent")
# The class for the reference, the class for `apply_optimizer_in_backward`, FBGEMM's name, and the arguments.
# A large epsilon keeps the rounding error of a near-zero gradient from becoming a full step.
RULES = {
    "sgd": (optim.SGD, optim.SGD, EmbOptimType.EXACT_SGD, {"lr": 0.2}),
    "adagrad": (optim.Adagrad, optim.Adagrad, EmbOptimType.EXACT_ADAGRAD, {"lr": 0.1, "eps": 0.1}),
    "row-wise": (
        optim.Adagrad,
        torchrec.optim.RowWiseAdagrad,
        EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        {"lr": 0.1, "eps": 0.1},
    ),
    "adam": (optim.Adam, optim.Adam, EmbOptimType.ADAM, {"lr": 0.02, "eps": 0.1}),
}


@dataclass(frozen=True)
class Job:
    kinds: dict
    rule: str
    attached: str
    frozen_before: frozenset
    # Those that are frozen from the second step on; the others are then thawed.
    frozen_after: frozenset
    clipping: GradientClipping
    accumulation: int
    sizes: tuple
    l2: float
    weighted: bool

    def tables(self):
        mean = PoolingType.SUM if self.weighted else PoolingType.MEAN
        return [
            tt("item", 1001, ["item", "history"]),
            dense("country", 50),
            tt("user", 333, pooling=mean),
            tt("recent", 1001, ["history"]),
        ]

    def freeze(self, bags, step):
        for name in TT_NAMES:
            bags.embedding_bags[name].requires_grad_(name not in (self.frozen_after if step else self.frozen_before))


frozen = st.frozensets(st.sampled_from(TT_NAMES))
JOBS = st.builds(
    Job,
    st.fixed_dictionaries(
        {name: st.sampled_from(models.TWO_RANK_TYPES) for name in TT_NAMES}
        | {"country": st.sampled_from(["table_wise", "row_wise", "column_wise"])}
    ),
    st.sampled_from(list(RULES)),
    st.sampled_from(["in backward", "fused_params", "own sharder", "outside"]),
    frozen,
    frozen,
    st.sampled_from(GradientClipping),
    st.integers(1, 2),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.sampled_from([0.0, 0.01]),
    st.booleans(),
)
MAX_GRADIENT = 0.05


def penalty(job, model):
    return sum(job.l2 * core.square().sum() for core in models.cores_of(model)) if job.l2 else 0


def reference_loss(model, batch):
    blocks = []
    for table in model.tables:
        bag = model.bags.embedding_bags[table.name]
        for name in table.feature_names:
            bags = batch.sparse[name]
            rows = rows_of(list(bag.cores), bags.values()) if table.name in TT_NAMES else bag.weight[bags.values()]
            blocks.append(pool(rows, bags.lengths(), bags.weights_or_none(), table.pooling == PoolingType.MEAN))
    return nn.functional.binary_cross_entropy_with_logits(model.head(torch.cat(blocks, 1))[:, 0], batch.labels)


def reference(job):
    model, (kind, *_, options) = Model(job.tables(), job.weighted), RULES[job.rule]
    cores, outside = models.cores_of(model), job.attached == "outside"
    clipped = [*model.head.parameters(), *(cores if outside else [])]
    outer = kind(clipped, **options)
    in_backward = [optim.SGD(model.bags.embedding_bags["country"].parameters(), models.LR)]
    in_backward += [] if outside else [kind(cores, **options)]
    for step in range(STEPS):
        job.freeze(model.bags, step)
        outer.zero_grad()
        for part in range(job.accumulation):
            (
                reference_loss(model, models.make_batch(model, 2 * step + part, job.sizes)) + penalty(job, model)
            ).backward()
            for optimizer in in_backward:
                optimizer.step()
                optimizer.zero_grad()
        if job.clipping == GradientClipping.NORM:
            nn.utils.clip_grad_norm_(clipped, MAX_GRADIENT)
        elif job.clipping == GradientClipping.VALUE:
            nn.utils.clip_grad_value_(clipped, MAX_GRADIENT)
        outer.step()
    return model


def run_job(device, job):
    kind, tagged, fbgemm, options = RULES[job.rule]
    model = Model(job.tables(), job.weighted)
    models.tag(model, (tagged, options) if job.attached == "in backward" else None)
    job.freeze(model.bags, 0)
    fused_params = {"optimizer": fbgemm, "learning_rate": options["lr"], "eps": 0.1}
    sharders = get_default_sharders(fused_params if job.attached == "fused_params" else None)
    sharders += [EmbeddingBagCollectionSharder(fused_params)] * (job.attached == "own sharder")
    plan = models.make_plan(model, device, job.kinds, sharders)
    sharded = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)
    rest = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    outer = KeyedOptimizerWrapper(rest, lambda parameters: kind(parameters, **options))
    outer = GradientClippingOptimizer(outer, job.clipping, MAX_GRADIENT)
    for step in range(STEPS):
        job.freeze(sharded.module.bags, step)
        outer.zero_grad()
        for part in range(job.accumulation):
            batch = models.make_batch(model, 2 * step + part, job.sizes, dist.get_rank()).to(device)
            # DDP's static graph must see its first pass whole.
            waits = step and part + 1 < job.accumulation
            with sharded._dmp_wrapped_module.no_sync() if waits else contextlib.nullcontext():
                (sharded(batch)[0] + penalty(job, sharded)).backward()
        outer.step()
    models.assert_same_weights(sharded, reference(job))


def test_a_drawn_job_equals_plain_pytorch(ranks, request):
    @settings(
        max_examples=12 if request.node.callspec.id == "emulated" else 50,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(JOBS)
    def check(job):
        ranks(2).run(run_job, job)

    check()


@pytest.mark.parametrize("kind", models.TWO_RANK_TYPES)
def test_norm_clipping_of_cores_under_the_jobs_own_optimizer(gloo_ranks, kind):
    kinds = dict.fromkeys(TT_NAMES, kind) | {"country": "table_wise"}
    job = Job(kinds, "sgd", "outside", frozenset(), frozenset(), GradientClipping.NORM, 1, (8, 8), 0.0, False)
    gloo_ranks(2).run(run_job, job)
