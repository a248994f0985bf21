"""Whole two-rank jobs, drawn at random, equal a reference in plain PyTorch that shares no code with the product."""

import contextlib
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist
import torchrec.optim
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torchrec import PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from flowtt_torchrec import get_default_sharders
from tests.distributed import models
from tests.distributed.models import Model, dense, tt
from tests.reference import addends_of, assert_close, pool, rows_of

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
    "adam": (optim.AdamW, optim.Adam, EmbOptimType.ADAM, {"lr": 0.02, "eps": 0.1}),
}

HOT_ROWS, HOT_INDEX = 4, "bags.embedding_bags.item.hot.index"
MAX_GRADIENT, AVERAGE_DECAY = 0.05, 0.5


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
    wants_hot_rows: bool = False
    weight_decay: float = 0.0
    averages: bool = False
    checkpointing: str | None = None
    # For some steps, the table whose gradient overflows on the second rank.
    overflows: tuple = (None,) * STEPS

    @property
    def outside(self):
        return self.attached == "outside"

    @property
    def hot_rows(self):
        return HOT_ROWS if self.wants_hot_rows and not self.outside else 0

    @property
    def plan(self):
        return self.kinds | ({"item": "table_wise"} if self.hot_rows else {})

    def tables(self):
        mean = PoolingType.SUM if self.weighted else PoolingType.MEAN
        return [
            # With few ids, the hot ones come up again.
            tt("item", 9 if self.hot_rows else 1001, ["item", "viewed"], hot_rows=self.hot_rows),
            dense("country", 50),
            tt("user", 333, pooling=mean),
            # Two tables share a feature only if their ids have the same range.
            tt("recent", 1001, ["history" if self.hot_rows else "viewed"]),
        ]

    def frozen(self, step):
        return self.frozen_after if step else self.frozen_before

    def freeze(self, bags, step):
        for name in TT_NAMES:
            bags.embedding_bags[name].requires_grad_(name not in self.frozen(step))

    def batch(self, model, step, part, rank=None):
        return models.make_batch(model, 2 * step + part, self.sizes, rank)

    def skipped(self, model, step, part):
        """The table that skips this pass. The job's own optimizer would be left to find an overflow itself."""
        name = self.overflows[step]
        if name is None or self.outside or part:
            return None
        (feature, *_) = next(table for table in model.tables if table.name == name).feature_names
        return name if len(self.batch(model, step, part, rank=1).sparse[feature].values()) else None


frozen = st.frozensets(st.sampled_from(TT_NAMES))
JOBS = st.builds(
    Job,
    st.fixed_dictionaries(
        {name: st.sampled_from(models.TWO_RANK_TYPES) for name in TT_NAMES}
        | {"country": st.sampled_from(["table_wise", "row_wise", "column_wise"])}
    ),
    st.sampled_from(list(RULES)),
    st.sampled_from(["in backward", "fused_params", "outside"]),
    frozen,
    frozen,
    st.sampled_from(GradientClipping),
    st.integers(1, 2),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.sampled_from([0.0, 0.01]),
    st.booleans(),
    wants_hot_rows=st.booleans(),
    weight_decay=st.sampled_from([0.0, 0.3]),
    averages=st.booleans(),
    checkpointing=st.sampled_from([None, "reentrant", "not reentrant"]),
    overflows=st.tuples(*[st.sampled_from([None, *TT_NAMES])] * STEPS),
)


class JobModel(Model):
    def forward(self, batch, checkpointing, overflowing):
        def logits(one):
            pooled = self.bags(batch.sparse)
            blocks = {key: pooled[key] * one for key in self.keys}
            for table, keys in zip(self.tables, get_embedding_names_by_table(self.tables), strict=True):
                if table.name == overflowing and torch.is_grad_enabled():
                    blocks[keys[0]].register_hook(lambda grad: torch.full_like(grad, torch.inf))
            return self.head(torch.cat(list(blocks.values()), dim=1))[:, 0]

        one = torch.ones((), device=batch.labels.device, requires_grad=True)
        out = checkpoint(logits, one, use_reentrant=checkpointing == "reentrant") if checkpointing else logits(one)
        return (nn.functional.binary_cross_entropy_with_logits(out, batch.labels, reduction="none") * batch.share).sum()


def penalty(job, model):
    # Reentrant checkpointing runs a backward pass of its own, so a regularizer would make a second step.
    if not job.l2 or job.checkpointing == "reentrant":
        return 0
    return sum(job.l2 * core.square().sum() for core in models.cores_of(model))


def reference_loss(model, batch, hot_index):
    blocks = []
    for table in model.tables:
        bag = model.bags.embedding_bags[table.name]
        for name in table.feature_names:
            bags = batch.sparse[name]
            rows = rows_of(list(bag.cores), bags.values()) if table.name in TT_NAMES else bag.weight[bags.values()]
            if hasattr(bag, "hot"):
                rows = rows + addends_of(bag.hot.weight, hot_index, bags.values())
            blocks.append(pool(rows, bags.lengths(), bags.weights_or_none(), table.pooling == PoolingType.MEAN))
    return nn.functional.binary_cross_entropy_with_logits(model.head(torch.cat(blocks, 1))[:, 0], batch.labels)


def outer_options(job):
    return RULES[job.rule][-1] | {"weight_decay": job.weight_decay}


def core_decay(job):
    """Under it, a row of three cores loses `lr * weight_decay` of itself in a step."""
    lr = RULES[job.rule][-1]["lr"]
    return (1 - (1 - lr * job.weight_decay) ** (1 / 3)) / lr


def reference_optimizer(job, table):
    """Of these rules, FBGEMM decays only under Adam."""
    kind, *_, options = RULES[job.rule]
    decays = job.rule == "adam"
    groups = [{"params": table.cores, "weight_decay": core_decay(job) * decays}]
    if hasattr(table, "hot"):
        groups.append({"params": [table.hot.weight], "weight_decay": job.weight_decay * decays})
    return kind(groups, **options)


def reference(job, hot_indexes):
    """The trained model and its average. Which rows are hot after each pass is all that it takes from the product."""
    model, kind = Model(job.tables(), job.weighted), RULES[job.rule][0]
    tables = model.bags.embedding_bags
    clipped = [*model.head.parameters(), *(models.cores_of(model) if job.outside else [])]
    groups = [{"params": model.head.parameters()}]
    if job.outside:
        # Adagrad adds its decay to the gradient, which sets no rate of shrinking.
        decay = job.weight_decay if kind is optim.Adagrad else core_decay(job)
        groups.append({"params": models.cores_of(model), "weight_decay": decay})
    outer = kind(groups, **outer_options(job))
    in_backward = {"country": optim.SGD(tables["country"].parameters(), models.LR)}
    in_backward |= {} if job.outside else {name: reference_optimizer(job, tables[name]) for name in TT_NAMES}
    average = {name: value.detach().numpy().copy() for name, value in model.named_parameters()}
    hot_index, *later_indexes = hot_indexes
    for step in range(STEPS):
        job.freeze(model.bags, step)
        outer.zero_grad()
        for part in range(job.accumulation):
            (reference_loss(model, job.batch(model, step, part), hot_index) + penalty(job, model)).backward()
            skipped = job.skipped(model, step, part)
            for name, optimizer in in_backward.items():
                if name != skipped:
                    optimizer.step()
                optimizer.zero_grad()
            earlier, hot_index = hot_index, later_indexes.pop(0)
            if job.hot_rows:
                is_stepped = skipped != "item" and "item" not in job.frozen(step)
                counted = sum(len(job.batch(model, step, part).sparse[name].values()) for name in ("item", "viewed"))
                assert hot_index[0] - earlier[0] == counted * is_stepped
                taken = (hot_index != earlier)[1 : 1 + HOT_ROWS]
                weight = tables["item"].hot.weight
                for values in weight.data, *in_backward["item"].state[weight].values():
                    values[taken if values.dim() else False] = 0
                average["bags.embedding_bags.item.hot.weight"][taken.numpy()] = 0
        if job.clipping == GradientClipping.NORM:
            nn.utils.clip_grad_norm_(clipped, MAX_GRADIENT)
        elif job.clipping == GradientClipping.VALUE:
            nn.utils.clip_grad_value_(clipped, MAX_GRADIENT)
        outer.step()
        for name, value in model.named_parameters():
            average[name] += (1 - AVERAGE_DECAY) * (value.detach().numpy() - average[name])
    if job.hot_rows:
        tables["item"].hot.index.copy_(hot_index)
    return model, average


def hot_index_of(job, sharded):
    """From its owner."""
    if not job.hot_rows:
        return None
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, [part.cpu() for _, part in models.local_parts(sharded.state_dict()[HOT_INDEX])])
    (index,) = (part for parts in everyones for part in parts)
    return index


def tt_weights(sharded):
    """This rank's part of the TT tables' floating-point entries."""
    entries = {key: value for key, value in sharded.state_dict().items() if ".cores." in key or ".hot.weight" in key}
    return {key: part for key, value in entries.items() for _, part in models.local_parts(value)}


def shard(job, model, device):
    _, tagged, fbgemm, options = RULES[job.rule]
    options = options | {"weight_decay": job.weight_decay}
    models.apply_in_backward(optim.SGD, model.bags.embedding_bags["country"].parameters(), {"lr": models.LR})
    for name in TT_NAMES if job.attached == "in backward" else ():
        models.apply_in_backward(tagged, model.bags.embedding_bags[name].parameters(), dict(options))
    job.freeze(model.bags, 0)
    fused_params = {"optimizer": fbgemm, "learning_rate": options["lr"], "eps": 0.1, "weight_decay": job.weight_decay}
    sharders = get_default_sharders(fused_params if job.attached == "fused_params" else None)
    plan = models.make_plan(model, device, job.plan, sharders)
    return DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)


def run_job(device, job):
    model, rank = JobModel(job.tables(), job.weighted), dist.get_rank()
    sharded = shard(job, model, device)
    rest = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    outer = KeyedOptimizerWrapper(rest, lambda parameters: RULES[job.rule][0](parameters, **outer_options(job)))
    outer = GradientClippingOptimizer(outer, job.clipping, MAX_GRADIENT)
    average = {key: part.clone() for key, part in tt_weights(sharded).items()} if job.averages else {}
    hot_indexes = [hot_index_of(job, sharded)]
    for step in range(STEPS):
        job.freeze(sharded.module.bags, step)
        outer.zero_grad()
        for part in range(job.accumulation):
            batch = job.batch(model, step, part, rank).to(device)
            overflowing = job.skipped(model, step, part) if rank == 1 else None
            # DDP's static graph must see its first pass whole.
            waits = step and part + 1 < job.accumulation
            with sharded._dmp_wrapped_module.no_sync() if waits else contextlib.nullcontext():
                (sharded(batch, job.checkpointing, overflowing) + penalty(job, sharded)).backward()
            hot_indexes.append(hot_index_of(job, sharded))
        outer.step()
        for key, part in tt_weights(sharded).items() if job.averages else ():
            average[key].lerp_(part, 1 - AVERAGE_DECAY)
    trained, wanted = reference(job, hot_indexes)
    models.assert_same_weights(sharded, trained)
    for key, part in average.items():
        assert_close(part, torch.from_numpy(wanted[key]), models.tolerance_on(device))


# Whatever else is drawn, these two have every feature between them.
IN_BACKWARD = Job(
    dict.fromkeys(TT_NAMES, "row_wise") | {"country": "table_wise"},
    "adam",
    "in backward",
    frozenset(),
    frozenset(),
    GradientClipping.NONE,
    accumulation=2,
    sizes=(8, 7),
    l2=0.01,
    weighted=False,
    wants_hot_rows=True,
    weight_decay=0.3,
    averages=True,
    checkpointing="not reentrant",
    overflows=(None, "item", "user"),
)
OUTSIDE = replace(IN_BACKWARD, attached="outside", checkpointing="reentrant")


@pytest.mark.long
def test_a_drawn_job_equals_plain_pytorch(ranks, request):
    @settings(
        max_examples=12 if request.node.callspec.id == "emulated" else 50,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(JOBS)
    @example(IN_BACKWARD)
    @example(OUTSIDE)
    def check(job):
        ranks(2).run(run_job, job)

    check()


@pytest.mark.parametrize("kind", models.TWO_RANK_TYPES)
def test_norm_clipping_of_cores_under_the_jobs_own_optimizer(gloo_ranks, kind):
    kinds = dict.fromkeys(TT_NAMES, kind) | {"country": "table_wise"}
    job = Job(kinds, "sgd", "outside", frozenset(), frozenset(), GradientClipping.NORM, 1, (8, 8), 0.0, False)
    gloo_ranks(2).run(run_job, job)
