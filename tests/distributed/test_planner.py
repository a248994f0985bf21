import time

import pytest
import torch
from torchrec import EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from typer.testing import CliRunner

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagConfig, get_default_sharders, make_planner
from flowtt_torchrec.cli import app
from flowtt_torchrec.distributed.planner.cost_model import CostModel, all_terms
from flowtt_torchrec.distributed.planner.work import Work
from tests.distributed import models

MIB = 2**20


def collection(*tables, optimizer=torch.optim.SGD, **options):
    bags = TTEmbeddingBagCollection(list(tables), device=torch.device("meta"), **options)
    models.apply_in_backward(optimizer, bags.parameters(), {"lr": 0.1}, register_hook=False)
    return torch.nn.ModuleDict({"bags": bags})


def table(name="item", rows=40_000_000, dim=128, **options):
    return TTEmbeddingBagConfig(rows, dim, name, **options)


def plan_of(planner, model):
    return planner.plan(model, get_default_sharders()).get_plan_for_module("bags")


@pytest.mark.parametrize("make", [EmbeddingShardingPlanner, make_planner])
def test_ten_billion_rows_fit_in_the_memory_of_their_cores(make):
    plan = plan_of(make(Topology(2, "cuda", hbm_cap=1024 * MIB)), collection(table(rows=10**10)))
    assert plan["item"].compute_kernel in ("fused", "dense")


@pytest.mark.parametrize("make", [EmbeddingShardingPlanner, make_planner])
def test_a_constraint_that_cannot_be_met_names_the_table(make):
    constraints = {"item": ParameterConstraints(["data_parallel"], ["fused"])}
    with pytest.raises(RuntimeError, match="item"):
        plan_of(make(Topology(2, "cuda"), constraints=constraints), collection(table()))


def test_host_memory_kernels_are_refused_for_tt_tables_and_kept_for_dense_ones():
    model = collection(table(), EmbeddingBagConfig(10_000_000, 128, "huge"))
    plan = plan_of(make_planner(Topology(2, "cuda", hbm_cap=1024 * MIB)), model)
    assert "uvm" in plan["huge"].compute_kernel
    assert "uvm" not in plan["item"].compute_kernel
    topology, constraints = Topology(2, "cuda"), {"item": ParameterConstraints(compute_kernels=["fused_uvm"])}
    for options in {"constraints": constraints}, {"enumerator": EmbeddingEnumerator(topology, 512, constraints)}:
        with pytest.raises(PlannerError, match="item"):
            plan_of(make_planner(topology, **options), model)


@pytest.mark.parametrize("kind", models.TWO_RANK_TYPES + models.TWO_HOST_TYPES)
def test_dense_tables_keep_the_stock_estimates(kind):
    estimates = []

    def record(plan):
        estimates.append([(shard.size, shard.perf, shard.storage) for shard in plan[0].shards])
        return plan

    constraints = {"dense": ParameterConstraints([kind], min_partition=64, pooling_factors=[5])}
    for make in EmbeddingShardingPlanner, make_planner:
        planner = make(Topology(8, "cuda", local_world_size=4), constraints=constraints, callbacks=[record])
        plan_of(planner, collection(EmbeddingBagConfig(1001, 128, "dense")))
    assert estimates[0] == estimates[1]


def test_a_forgotten_sharder_is_refused():
    with pytest.raises(PlannerError, match="no sharder takes the TTEmbeddingBagCollection at 'bags'"):
        make_planner(Topology(2, "cuda")).plan(collection(table()), sharding_plan.get_default_sharders())


@pytest.mark.parametrize(
    ("optimizer", "copies"), [(torch.optim.SGD, 2), (torch.optim.Adagrad, 3), (torch.optim.Adam, 4)]
)
def test_memory_counts_replicas_optimizer_state_and_workspace(optimizer, copies):
    constraints = {"item": ParameterConstraints(["column_wise"], min_partition=64)}
    planner = make_planner(Topology(4, "cuda"), 1, constraints=constraints)
    ranks = plan_of(planner, collection(table(), optimizer=optimizer, workspace_bytes=7 * MIB))["item"].ranks
    assert len(set(ranks)) == 2
    cores, batch = copies * 4 * table().tt_shape.numel, 4 * (8 + 64 * 4)
    assert [load.bytes for load in planner.rank_loads] == [cores + (r in ranks) * (7 * MIB + batch) for r in range(4)]


def test_a_plan_without_room_for_the_workspace_is_refused():
    def planner():
        return make_planner(
            Topology(2, "cuda", hbm_cap=100 * MIB), storage_reservation=FixedPercentageStorageReservation(0)
        )

    assert plan_of(planner(), collection(table(), workspace_bytes=50 * MIB))
    with pytest.raises(PlannerError, match="workspace"):
        plan_of(planner(), collection(table(), workspace_bytes=99 * MIB))


def test_one_rank_is_predicted_to_take_the_cost_models_time():
    tables = [table("a"), table("b", 100_000, 32)]
    constraints = {each.name: ParameterConstraints(["data_parallel"], pooling_factors=[10]) for each in tables}
    planner = make_planner(Topology(1, "cuda"), 4096, constraints=constraints, zipf_exponent=0.9)
    plan_of(planner, collection(*tables))
    terms = all_terms([Work.expected(each.tt_shape, 4096, 40_960, 0.9) for each in tables])
    assert planner.rank_loads[0].ms == pytest.approx(CostModel.load().train_ms(terms))


@pytest.mark.parametrize(
    ("offered", "chosen"), [(None, {"data_parallel", "row_wise"}), (["table_wise", "row_wise"], {"row_wise"})]
)
def test_a_table_that_takes_most_lookups_is_spread(offered, chosen):
    tables = [table(f"t{place}") for place in range(8)]
    constraints = {each.name: ParameterConstraints(offered, pooling_factors=[3]) for each in tables}
    constraints["t0"].pooling_factors = [100]
    plan = plan_of(make_planner(Topology(8, "cuda"), 8192, constraints=constraints), collection(*tables))
    assert plan["t0"].sharding_type in chosen


def test_large_cores_with_few_lookups_get_one_owner():
    tables = [table(f"t{place}", 10**10, tt_ranks=64) for place in range(8)]
    plan = plan_of(make_planner(Topology(8, "cuda"), 16), collection(*tables))
    assert sorted(sharding.ranks for sharding in plan.values()) == [[rank] for rank in range(8)]


def test_788_tables_on_64_gpus_take_under_a_minute():
    tables = [table(f"t{place}", round(1e5 * 400 ** (place / 787)), 32) for place in range(788)]
    poolings = (1, 2, 3, 5, 8, 12, 20, 58)
    constraints = {t.name: ParameterConstraints(pooling_factors=[poolings[i % 8]]) for i, t in enumerate(tables)}
    model, start = collection(*tables), time.process_time()
    planner = make_planner(Topology(64, "cuda", local_world_size=8), 512, constraints=constraints)
    assert len(plan_of(planner, model)) == 788
    assert time.process_time() - start < 60
    times = [load.ms for load in planner.rank_loads]
    assert max(times) < 1.2 * min(times)


def train_as_planned(device):
    model = models.tag(models.Model(models.mixed_tables()))
    plan = make_planner(Topology(2, device.type), batch_size=12).collective_plan(model)
    sharded = DistributedModelParallel(
        model, device=device, plan=models.on_device(plan, device), sharders=get_default_sharders()
    )
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model))
    models.assert_same_weights(sharded, models.train_unsharded(models.Model(models.mixed_tables())))


def test_its_plan_trains(ranks):
    ranks(2).run(train_as_planned)


def test_plan_command_prints_placement_memory_and_time():
    tt, dense = (CliRunner().invoke(app, ["plan", flag]).output for flag in ("--tt-ranks=32", "--embedding=dense"))
    for output, form in (tt, "TT"), (dense, "dense"):
        (row,) = (line.split() for line in output.splitlines() if " t20 " in line)
        assert row[:4] == ["t20", "40,000,000", "100", form]
        assert row[5] in ("data_parallel", "row_wise")
        assert "per training step" in output
    tt_gib, dense_gib = (float(output.split("fullest GPU:")[1].split()[0]) for output in (tt, dense))
    assert tt_gib < 1 < 20 < dense_gib


@pytest.mark.parametrize(("flags", "ratio"), [([], 100), (["--tt-ratio=30"], 30)])
def test_plan_command_plans_the_tables_of_compress(flags, ratio):
    output = CliRunner().invoke(app, ["plan", "--num-embeddings-per-feature=40000000", *flags]).output
    (row,) = (line.split() for line in output.splitlines() if " t0 " in line)
    assert float(row[4]) == pytest.approx(40e6 * 512 / 2**20 / ratio, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tt-ranks 8 --tt-ratio 9", "not both"),
        ("--world-size 12", "not a multiple"),
        ("--num-embeddings-per-feature 10,x", "positive integers"),
        ("--multi-hot-sizes 1,2", "2 entries for 26 tables"),
        ("--tt-ranks 1000", "tt_ranks"),
        ("--num-embeddings-per-feature 1000000000000 --embedding dense", "do not fit"),
    ],
)
def test_plan_command_names_bad_input(arguments, message):
    error = CliRunner().invoke(app, ["plan", *arguments.split()]).exception
    assert type(error).__name__ == "InputError"
    assert message in str(error)
