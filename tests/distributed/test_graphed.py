"""`TrainPipelineGraphed` gives what the stock pipeline gives. Without a GPU, a replay reruns the captured function."""

import dataclasses
import functools
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError
from torchrec.optim import RowWiseAdagrad, WarmupOptimizer, WarmupPolicy, WarmupStage

from flowtt_torchrec import (
    TrainPipelineGraphed,
    get_default_sharders,
    internals,
    load_checkpoint,
    make_planner,
    save_checkpoint,
)
from flowtt_torchrec.distributed.graphed import steps
from flowtt_torchrec.dlrm.world import World, joined
from tests.distributed import graphed_jobs, models
from tests.distributed.graphed_jobs import compare, start
from tests.distributed.models import ADAGRAD, SGD, Model, dense, tt

ADAM = (torch.optim.Adam, {"lr": 0.01, "eps": 1e-3})
DENSE_ADAGRAD = (torch.optim.Adagrad, {"lr": 0.05, "eps": 1e-3})
DECAYING = (torch.optim.SGD, {"lr": 0.1, "weight_decay": 0.1})
ROW_WISE = (RowWiseAdagrad, {"lr": 0.05, "eps": 1e-3})

STOCK_RUNS = 5
GRAPHED_RUNS = 4
HOT_TABLES = {"fp32": {"hot_rows": 8}, "int8": {"hot_rows": 32, "hot_bits": 8}}
# How far a run may stray although all stock runs happen to agree. The last bits of a GPU's sums now and then turn a
# rounding to 8 bits, by one unit of 127.
ROUNDING_ERRORS = {"fp32": 2e-5, "int8": 0.02}


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, pools):
    return lambda size: pools(size, request.param)


def small_tables():
    return [tt("item", 1001, ["item", "history"]), dense("country", 50, pooling=PoolingType.MEAN)]


def small_model(kind=Model):
    return models.tag(kind(small_tables()))


def whole_jobs(device, folder, count, hot_table, stock_runs, graphed_runs):
    """Bags of varying length, a rate schedule, hot rows, short batches, an evaluation and a resume.

    Returns the distance between every two runs, of which the stock ones come first.
    """

    def scheduled(sharded):
        stages = [WarmupStage(WarmupPolicy.LINEAR, count // 4, 0.1), WarmupStage(WarmupPolicy.INVSQRT, 2 * count, 1)]
        return WarmupOptimizer(models.optimizer_of(sharded, ADAGRAD), stages, lr=0.05)

    def new_model(seed):
        return Model([*models.mixed_tables(), tt("hot", 101, **hot_table)], seed=seed)

    def new_run(pipeline, seed):
        return start(pipeline, device, models.tag(new_model(seed), ADAGRAD, DENSE_ADAGRAD), optimizer=scheduled)

    ranks = dist.get_world_size()
    batches = models.local_batches(new_model(0), range(count), [graphed_jobs.BATCH_SIZE] * ranks)
    saves = itertools.count()

    def script(pipeline):
        first = new_run(pipeline, 0)
        first.take(batches[: count // 4] + first.batches([0], size=5))
        first.evaluate(batches[:4])
        first.take(batches[count // 4 + 1 : count // 2])
        saved = folder / str(next(saves))
        save_checkpoint(saved, first.sharded, first.optimizer)
        second = new_run(pipeline, 1)
        second.take(batches[:4])
        load_checkpoint(saved, second.sharded, second.optimizer)
        second.outputs = first.outputs
        second.take(batches[count // 2 :])
        if pipeline is TrainPipelineGraphed:
            for each in first, second:
                assert each.pipeline.reason is None, each.pipeline.reason
            assert second.pipeline.replays >= count // 2 - 8
        return graphed_jobs.with_unpacked_hot_rows(second.values())

    runs = [script(TrainPipelineSparseDist) for _ in range(stock_runs)]
    with graphed_jobs.graphs_on(device):
        runs += [script(TrainPipelineGraphed) for _ in range(graphed_runs)]
    assert any(value.any() for key, value in runs[0].items() if ".hot.weight" in key)
    return graphed_jobs.distances_between(runs)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("bits", HOT_TABLES)
@pytest.mark.long
def test_a_whole_job_ends_with_the_stock_pipelines_weights(ranks, request, tmp_path, bits, size):
    if "cuda" not in request.node.name:
        # Runs on a CPU are deterministic.
        by_rank = ranks(size).run(whole_jobs, tmp_path, 20, HOT_TABLES[bits], stock_runs=1, graphed_runs=1)
        assert all(distances[1][0] <= 2e-5 for distances in by_rank), by_rank
        return
    by_rank = ranks(size).run(whole_jobs, tmp_path, 200, HOT_TABLES[bits], STOCK_RUNS, GRAPHED_RUNS)
    spread = graphed_jobs.Spread.of(torch.tensor(by_rank).amax(0), STOCK_RUNS)
    print(f"\n{size} ranks, {bits} hot rows\n{spread}")
    assert spread.includes_graphed_runs()
    # A fault in only some of the graphed runs would leave the others among the stock ones.
    assert spread.from_stock.max() <= max(4 * spread.among_stock.max(), ROUNDING_ERRORS[bits])


@pytest.mark.parametrize(("shift", "is_included"), [(0, True), (10, False)])
def test_a_shift_of_one_weight_is_outside_the_spread(shift, is_included):
    runs = torch.randn(STOCK_RUNS + GRAPHED_RUNS, 1000, generator=torch.Generator().manual_seed(0))
    runs[STOCK_RUNS:, 0] += shift
    spread = graphed_jobs.Spread.of(torch.cdist(runs, runs, p=torch.inf), STOCK_RUNS)
    assert spread.includes_graphed_runs() == is_included


def default_tables(device):
    def script(pipeline):
        tables = [*small_tables(), tt("hot", 101, hot_rows=32, hot_bits=8)]
        run = start(pipeline, device, models.tag(Model(tables), ADAGRAD, DENSE_ADAGRAD))
        run.take(run.batches(range(10)))
        assert any(value.dtype == torch.int8 and value.any() for value in run.values().values()) or dist.get_rank()
        return run

    # A GPU's sums differ in their last bits, which may turn a rounding by one unit of 127.
    assert compare(device, script, tolerance=0.02 if device.type == "cuda" else 2e-5).replays >= 6


@pytest.mark.parametrize("size", [1, 2])
def test_hot_rows_of_8_bits_train_alike(ranks, size):
    ranks(size).run(default_tables)


def rules(device):
    cases = [
        ("table_wise", SGD, SGD, True),
        ("table_wise", ADAM, ROW_WISE, False),
        ("table_wise", ADAGRAD, DECAYING, False),
        ("column_wise", SGD, ADAM if device.type == "cuda" else DENSE_ADAGRAD, True),
        ("data_parallel", ADAGRAD, None, False),
        ("row_wise", SGD, SGD, False),
        ({"item": "data_parallel", "user": "table_wise", "tags": "table_wise"}, None, None, False),
    ]

    def script(kinds, of_cores, of_dense, weighted, pipeline):
        model = models.tag(Model(models.mixed_tables(), weighted), of_cores, of_dense)
        run = start(pipeline, device, model, kinds, lambda sharded: models.optimizer_of(sharded, ADAM))
        run.take(run.batches(range(7)))
        return run

    for case in cases:
        assert compare(device, functools.partial(script, *case)).replays >= 3, case


def test_rules_plans_and_weights(ranks):
    ranks(1).run(rules)


def with_bags_of(batch, length):
    keys = batch.sparse.keys()
    lengths = torch.full((len(keys) * len(batch.labels),), length)
    ids = torch.randint(50, (int(lengths.sum()),), generator=torch.Generator().manual_seed(int(batch.labels.sum())))
    return dataclasses.replace(batch, sparse=KeyedJaggedTensor(keys, ids, lengths=lengths))


def growing_bags(device):
    def script(lengths, pipeline):
        run = start(pipeline, device, small_model())
        run.take(map(with_bags_of, run.batches(range(len(lengths))), lengths))
        return run

    fixed = compare(device, functools.partial(script, [2] * 6))
    assert (fixed.captures, fixed.replays) == (1, 4)
    # The ranks outgrow their capacities in different steps.
    lengths = [1] * dist.get_rank() + list(range(1, 31 - dist.get_rank())) + [0, 1]
    assert 2 <= compare(device, functools.partial(script, lengths)).captures <= 7 * dist.get_world_size()


@pytest.mark.parametrize("size", [1, 2])
def test_growing_bags_are_captured_again_a_few_times(ranks, size):
    ranks(size).run(growing_bags)


class Tempered(Model):
    temperature = 1.0

    def forward(self, batch):
        loss, logits = super().forward(batch.to(self.head.weight.device))
        return loss / self.temperature, logits


def changes_between_steps(device):
    def script(pipeline):
        run = start(pipeline, device, small_model(Tempered))
        seeds = itertools.count()

        def train():
            run.take(run.batches([next(seeds) for _ in range(4)]))

        def set_rates(rate):
            for group in run.optimizer.param_groups:
                group["lr"] = rate

        train()
        saved = {key: value.clone() for key, value in run.model.head.state_dict().items()}
        for trains in False, True:
            models.cores_of(run.sharded)[1].requires_grad_(trains)
            train()
        run.model.temperature = 2.0
        train()
        run.model.head.load_state_dict(saved)
        run.model.head.weight.data = run.model.head.weight.data * 0.5
        train()
        for rate in 0.0, 0.3:
            set_rates(rate)
            train()
        train()
        train()
        return run

    with mock.patch.object(steps, "STEADY_STEPS", 3):
        assert compare(device, script).replays >= 14


def test_freezing_loading_and_new_attributes_take_effect(ranks):
    ranks(1).run(changes_between_steps)


class KeepingGradients(torch.optim.SGD):
    def zero_grad(self, set_to_none=True):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad.mul_(0.5)


def reading_ahead(device):
    def script(pipeline):
        run = start(
            pipeline, device, small_model(), None, lambda own: KeepingGradients(own.module.head.parameters(), 0.1)
        )
        first = iter(run.batches(range(9)))
        run.outputs += [run.pipeline.progress(first) for _ in range(4)]
        run.evaluate(run.batches(range(10, 13)))
        run.take(first)
        run.outputs.append(run.model.head.weight.grad)
        return run

    assert compare(device, script).replays >= 5


def test_batches_that_were_read_ahead_and_gradients_that_are_kept(ranks):
    ranks(1).run(reading_ahead)


class Waiting(Model):
    def forward(self, batch):
        loss, logits = super().forward(batch)
        return loss * loss.item(), logits


class ReadingIds(Model):
    def forward(self, batch):
        loss, logits = super().forward(batch)
        return loss, logits + batch.sparse.values().float().mean()


class Counting(Model):
    calls = 0

    def forward(self, batch):
        loss, logits = super().forward(batch)
        # The stock pipeline traces the model once.
        self.calls += torch.is_tensor(loss)
        return loss / (1 + self.calls), logits


def hooked(model):
    model.head.weight.register_hook(lambda gradient: 2 * gradient)
    return model


def refusals(device):
    def script(make, kinds, count, pipeline):
        run = start(pipeline, device, make(), kinds)
        run.take(run.batches(range(count)))
        assert len(run.outputs) == count
        return run

    cases = [
        (lambda: small_model(Waiting), None, 4, "waits for the device"),
        (lambda: small_model(ReadingIds), None, 4, "reads its sparse features"),
        (lambda: small_model(Counting), None, 35, "the attribute calls changes too often"),
        (lambda: hooked(small_model()), None, 3, "has a hook"),
        (lambda: Model([tt("item", 1001, tt_hash_ids=True)]), "row_wise", 3, "hashes its ids and is row_wise"),
    ]
    for *case, reason in cases:
        assert not compare(device, functools.partial(script, *case), reason).replays


def test_what_cannot_be_captured_runs_the_stock_pipeline_and_says_why(ranks):
    ranks(1).run(refusals)


class OneHot(Model):
    classes = 2

    def forward(self, batch):
        loss, logits = super().forward(batch)
        return loss, logits * nn.functional.one_hot(batch.labels.long(), self.classes)[:, 0]


class OneHotOfAnyWidth(OneHot):
    classes = -1


def one_hot_in_inference_mode(device):
    def script(kind, pipeline):
        # FBGEMM's training operators do not run in inference mode.
        run = start(pipeline, device, models.tag(kind([tt("item", 1001)])))
        run.sharded.eval()
        with torch.inference_mode():
            run.take(run.batches(range(4)))
        return run

    assert compare(device, functools.partial(script, OneHot)).captures
    compare(device, functools.partial(script, OneHotOfAnyWidth), "waits for the device in aten.one_hot")


def test_one_hot_is_captured_if_it_is_told_the_classes(ranks):
    ranks(1).run(one_hot_in_inference_mode)


def hook_after_replays(device):
    def script(pipeline):
        run = start(pipeline, device, small_model())
        run.take(run.batches([0] * 4))
        models.cores_of(run.sharded)[1].register_hook(lambda gradient: 2 * gradient)
        run.take(run.batches([0] * 2))
        return run

    assert compare(device, script, "a TT core has a hook").replays == 2


def test_a_hook_on_a_core_ends_the_replays(ranks):
    ranks(1).run(hook_after_replays)


class DrawingOnTheHost(Model):
    def forward(self, batch):
        loss, logits = super().forward(batch)
        return loss * torch.rand(()), logits


class MakingTensors(Model):
    def forward(self, batch):
        loss, logits = super().forward(batch)
        return loss, logits + torch.tensor([1.0]).to(logits.device)


class Synchronizing(Model):
    """Nothing shows this wait before the capture."""

    def forward(self, batch):
        loss, logits = super().forward(batch)
        torch.cuda.current_stream().synchronize()
        return loss, logits + torch.rand_like(logits)


class Dropping(Model):
    def __init__(self, tables):
        super().__init__(tables)
        self.head = nn.Sequential(nn.BatchNorm1d(48), nn.Dropout(), self.head)


def hosts_part(device):
    def script(kind, pipeline):
        run = start(pipeline, device, small_model(kind))
        batches = run.batches(range(8))
        torch.cuda.manual_seed(0)
        run.take(batches)
        return run

    compare(device, functools.partial(script, MakingTensors), "between the host and the device")
    assert "aten.rand" in script(DrawingOnTheHost, TrainPipelineGraphed).pipeline.reason
    compare(device, functools.partial(script, Synchronizing), "capture failed")
    assert compare(device, functools.partial(script, Dropping), tolerance=1e-4).replays >= 4


@pytest.mark.gpu
def test_work_on_the_host_is_refused_and_random_numbers_are_the_same(pools):
    pools(1, "cuda").run(hosts_part)


def split_or_on_a_cpu(device):
    def script(pipeline):
        run = start(pipeline, device, small_model(), "table_wise")
        run.take(run.batches(range(3)))
        return run

    compare(device, script, "is not replicated")
    assert script(TrainPipelineGraphed).pipeline.reason == "the device is cpu"
    with graphed_jobs.graphs_on(device):
        with_option = functools.partial(TrainPipelineGraphed, execute_all_batches=False)
        assert "execute_all_batches" in start(with_option, device, small_model()).pipeline.reason


def one_rank_waits(device):
    def script(pipeline):
        run = start(pipeline, device, small_model([Model, Waiting][dist.get_rank()]))
        run.take(run.batches(range(4)))
        return run

    compare(device, script, ["another rank", "waits for the device"][dist.get_rank()])


@pytest.mark.parametrize("case", [split_or_on_a_cpu, one_rank_waits])
def test_all_ranks_give_up_together(pools, case):
    pools(2, "emulated").run(case)


def bad_batches(device):
    with graphed_jobs.graphs_on(device):
        run = start(TrainPipelineGraphed, device, small_model())
        run.take(run.batches(range(4)))
        batches = run.batches(range(3, -1, -1))
        batches[0].sparse.values()[0] = 5000
        replays = run.pipeline.replays
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.take(batches, after_step=lambda: run.outputs[-1].cpu())
    assert run.pipeline.replays == replays + 4
    assert ["id 5000 is out of range" in str(each.message) for each in caught] == [True]


def test_a_replay_reports_its_bad_ids(ranks):
    ranks(1).run(bad_batches)


def many_steps(device):
    tables = [*small_tables(), tt("hot", 101, hot_rows=8)]
    run = start(TrainPipelineGraphed, device, models.tag(Model(tables), ADAGRAD, DENSE_ADAGRAD))
    batches = itertools.cycle([batch.to("cpu") for batch in run.batches(range(50))])
    used = []
    for count in 500, 10_000:
        for _ in range(count):
            run.pipeline.progress(batches)
        with open("/proc/self/statm") as sizes:
            resident = int(sizes.read().split()[1]) * 4096
        used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), resident))
    print(f"allocated, reserved and resident bytes: {used}", flush=True)
    assert run.pipeline.replays > 10_400
    assert used[1][:2] == used[0][:2]
    assert used[1][2] - used[0][2] < 8e6


@pytest.mark.gpu
@pytest.mark.long
def test_memory_stays_flat(pools):
    pools(1, "cuda").run(many_steps)


def test_graphs_are_freed_before_the_process_groups_shut_down():
    was_initialized = []

    def callback():
        was_initialized.append(dist.is_initialized())

    with joined(World(0, 1, 1, torch.device("cpu"))):
        for _ in range(2):
            internals.before_destroying_process_groups(callback)
        dist.barrier(dist.new_group([0]))
    assert was_initialized == [True]


def test_the_planner_can_replicate_every_table():
    model = Model(models.mixed_tables(), device=torch.device("meta"))
    plan = make_planner(Topology(4, "cuda"), replicate=True).plan(model, get_default_sharders())
    assert {sharding.sharding_type for sharding in plan.plan["bags"].values()} == {"data_parallel"}
    constraints = {"country": ParameterConstraints(["table_wise"])}
    with pytest.raises(PlannerError, match=r"replicate=True .*bags\.country"):
        make_planner(Topology(4, "cuda"), constraints=constraints, replicate=True).plan(model, get_default_sharders())
