"""Each of TorchRec's train pipelines gives TT tables the weights that its semantics call for, or is refused by name."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline import experimental_pipelines, train_pipelines
from torchrec.distributed.train_pipeline.pipeline_stage import PipelineStage, SparseDataDistUtil

from flowtt_torchrec import get_default_sharders
from flowtt_torchrec.ops.cuda.grouping import Grouper
from tests.distributed import models
from tests.distributed.models import LR, Model, dense, tt

STEPS = 6
KINDS = {"owned": "table_wise", "replicated": "data_parallel", "split": "row_wise"}


class SlowModel(Model):
    """Its backward keeps the caller's stream busy after the tables' turn, which shows a lookup that does not wait."""

    def __init__(self, stock=False):
        table = dense if stock else tt
        super().__init__([table("owned", 1001), dense("country", 50), table("replicated", 333), table("split", 99)])
        self.bottom = Bottom()
        if stock:
            self.bags = EmbeddingBagCollection(self.tables)

    def forward(self, batch):
        shift = self.bottom(batch.labels)
        return self.loss(self.bags(batch.sparse), shift, batch)

    def loss(self, pooled, shift, batch):
        logits = self.head(torch.cat([pooled[key] for key in self.keys], dim=1)).squeeze(1) + shift
        losses = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="none")
        return (losses * batch.share).sum(), logits.detach()


@torch.fx.wrap
def delayed(values):
    if values.is_cuda and values.requires_grad and not torch.compiler.is_compiling():
        values.register_hook(lambda _: torch.cuda._sleep(20_000_000))
    return values


class Bottom(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.1))

    def forward(self, labels):
        return delayed(self.scale * labels)


def staged(model, optimizer, device):
    stream = torch.cuda.Stream()
    util = SparseDataDistUtil(model, torch.cuda.Stream())
    stages = [
        PipelineStage("copy", lambda batch: batch.to(device, non_blocking=True), stream),
        PipelineStage(
            "dist",
            util.start_sparse_data_dist,
            util.data_dist_stream,
            util.wait_sdd_fill_callback,
            util.data_exhausted_callback,
        ),
    ]
    pipeline = train_pipelines.StagedTrainPipeline(stages)

    class Stepper:
        def progress(self, batches):
            optimizer.zero_grad()
            model(pipeline.progress(batches))[0].backward()
            optimizer.step()

    return Stepper()


def named(name, module=train_pipelines, **options):
    return lambda *arguments: getattr(module, name)(*arguments, **options)


experimental = functools.partial(named, module=experimental_pipelines)
PIPELINES = {
    "base": named("TrainPipelineBase"),
    "sparse dist": named("TrainPipelineSparseDist"),
    "lite": named("TrainPipelineSparseDistLite"),
    "prefetch": named("PrefetchTrainPipelineSparseDist"),
    "fused": named("TrainPipelineFusedSparseDist"),
    "fused, new stream": named("TrainPipelineFusedSparseDist", emb_lookup_stream="new"),
    "fused, current stream": named("TrainPipelineFusedSparseDist", emb_lookup_stream="current"),
    "fused, after dist": named("TrainPipelineFusedSparseDist", embedding_lookup_after_data_dist=True),
    "semi-sync, not started": named("TrainPipelineSemiSync"),
    "semi-sync": named("TrainPipelineSemiSync", start_batch=0),
    "staged": staged,
    "hybrid": experimental("TrainEvalHybridPipelineBase"),
    "threaded": experimental("TrainPipelineSparseDistT"),
    "optimizer in backward": experimental("TrainPipelineSparseDistBwdOpt", site_fqn="bags"),
    "optimizer stash": experimental("TrainPipelineSparseDistOptStash", site_fqn="bags"),
    "embedding stash": experimental("TrainPipelineSparseDistEmbStash", site_fqn="head"),
    "pt2": named("TrainPipelinePT2", compile_configs=train_pipelines.TorchCompileConfig(backend="aot_eager")),
    "compiled autograd": named("TrainPipelineSparseDistCompAutograd"),
}
ON_A_CPU = ["base", "sparse dist", "lite", "pt2"]


def optimizer_of(sharded, name):
    """The pipeline that steps in the middle of backward would race DDP's all-reduce, so it gets nothing to step."""
    return models.optimizer_of(sharded, (torch.optim.SGD, {"lr": 0.0 if name == "optimizer in backward" else LR}))


def reference(name, core_optimizer):
    """Semi-synchronous training looks a batch up before the previous batch has updated the tables."""
    model = SlowModel()
    optimizers = [
        core_optimizer[0](models.cores_of(model), **core_optimizer[1]),
        torch.optim.SGD(model.bags.embedding_bags["country"].parameters(), LR),
        torch.optim.SGD([*model.head.parameters(), model.bottom.scale], 0.0 if name == "optimizer in backward" else LR),
    ]
    bags = copy.deepcopy(model.bags)
    for step in range(STEPS):
        batch = models.make_batch(model, step, [24])
        model.zero_grad()
        model.loss(bags(batch.sparse), model.bottom(batch.labels), batch)[0].backward()
        for parameter, used in zip(model.bags.parameters(), bags.parameters(), strict=True):
            parameter.grad = used.grad
        before = copy.deepcopy(model.bags)
        for optimizer in optimizers:
            optimizer.step()
        bags = before if name == "semi-sync" else copy.deepcopy(model.bags)
        bags.zero_grad()
    return model


def train(device, name, core_optimizer, stock=False):
    model, sharders = models.tag(SlowModel(stock), core_optimizer), get_default_sharders()
    # Torch 2.11 cannot compile TorchRec's row-wise input distribution.
    without_rows = {"split": "column_wise"} if name == "pt2" else {}
    plan = models.make_plan(model, device, KINDS | {"country": "table_wise"} | without_rows, sharders)
    sharded = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)
    # Some pipelines end an epoch early, and keep what is under way.
    batches = iter(models.local_batches(model, range(STEPS + 4)))
    pipeline = PIPELINES[name](sharded, optimizer_of(sharded, name), device)
    for _ in range(STEPS):
        pipeline.progress(batches)
    if name == "optimizer stash":
        pipeline._stash_future.result()[1]()
    if not stock:
        models.assert_same_weights(sharded, reference(name, core_optimizer or models.SGD))
    return sharded.module.head.weight.detach().cpu()


@pytest.mark.parametrize("name", ON_A_CPU)
def test_on_a_cpu(gloo_ranks, name):
    gloo_ranks(2).run(train, name, models.ADAGRAD)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "core_optimizer"),
    [
        *(
            pytest.param(name, None, id=f"{name}, own optimizer")
            for name in ("fused", "fused, new stream", "semi-sync")
        ),
        *(pytest.param(name, models.ADAGRAD, id=name) for name in PIPELINES if name != "compiled autograd"),
    ],
)
def test_on_a_gpu(pools, name, core_optimizer):
    pools(2, "cuda").run(train, name, core_optimizer)


def step_between_a_lookup_and_its_backward(device):
    """As semi-synchronous training does, with the job's own optimizer."""
    tables = [tt("item", 1001), tt("user", 333)]
    sharded = models.shard(Model(tables), device, "data_parallel")
    bags = sharded.module.bags
    optimizer = models.optimizer_of(sharded)
    outputs = [bags(batch.sparse).wait().values() for batch in models.local_batches(sharded.module, range(2))]
    for output in outputs:
        optimizer.zero_grad()
        output.square().sum().backward()
        optimizer.step()

    reference = Model(tables)
    for step in range(2):
        reference.bags(models.make_batch(reference, step, [24]).sparse).values().square().sum().div(2).backward()
    torch.optim.SGD(reference.bags.parameters(), LR).step()
    models.assert_same_weights(sharded, reference)


def test_an_own_optimizer_may_step_between_a_lookup_and_its_backward(gloo_ranks):
    gloo_ranks(2).run(step_between_a_lookup_and_its_backward)


def group_ahead(device):
    tables = [tt("item", 1001), dense("country", 50), tt("user", 333)]
    sharded = models.shard(models.tag(Model(tables)), device, "row_wise")
    bags, optimizer = sharded.module.bags, models.optimizer_of(sharded)
    for batch in models.local_batches(sharded.module):
        batch, context = batch.to(device), bags.create_context()
        features = bags.input_dist(context, batch.sparse).wait().wait()
        with mock.patch.object(Grouper, "finish", autospec=True, side_effect=Grouper.finish) as group:
            bags.prefetch(features, None, context)
            assert group.call_count == 1
            pooled = bags.compute_and_output_dist(context, features)
            assert group.call_count == 1
        optimizer.zero_grad()
        with mock.patch.object(bags, "forward", return_value=pooled):
            sharded(batch)[0].backward()
        optimizer.step()
    models.assert_same_weights(sharded, models.train_unsharded(Model(tables)))


@pytest.mark.parametrize("device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_prefetched_batch_is_grouped_already(pools, device):
    pools(2, device).run(group_ahead)


def refuse(device):
    torch._dynamo.config.optimize_ddp = "python_reducer"
    with pytest.raises(RuntimeError, match="TrainPipelineSparseDistCompAutograd"):
        train(device, "compiled autograd", models.SGD)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_autograd_is_refused_by_name(pools, device):
    pool = pools(2, device)
    pool.run(refuse)
    pool.close()  # The pipeline has changed the compiler's settings.
