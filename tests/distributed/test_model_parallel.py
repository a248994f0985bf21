"""`TTModelParallel` takes a stock job's arguments, and its state dict is enough to resume the TT tables."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.planner import Topology
from torchrec.distributed.types import ShardedTensor, ShardingPlan
from torchrec.optim import RowWiseAdagrad

from flowtt_torchrec import (
    TrainPipelineGraphed,
    TTEmbeddingBagCollectionSharder,
    TTEmbeddingCollection,
    TTModelParallel,
    compress,
    dense_state_dict,
    get_default_sharders,
    internals,
    load_checkpoint,
    make_planner,
    save_checkpoint,
)
from flowtt_torchrec.distributed.sharder import with_tt_sharders
from tests.distributed import graphed_jobs, models
from tests.distributed.models import ADAGRAD, Model, tt
from tests.distributed.test_collisions import collisions

RULES = {
    "row-wise": (RowWiseAdagrad, {"lr": 0.05, "eps": 1e-3}),
    "adam": (torch.optim.Adam, {"lr": 0.01}),
    "momentum": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
}


def stock_job(device, kind):
    tables = [
        EmbeddingBagConfig(rows, 16, name, feature_names=[name]) for name, rows in (("item", 60_000), ("country", 50))
    ]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    sharders = [EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.03})]
    plan = None
    if kind:
        kinds = {"item": getattr(sharding_plan, kind)(), "country": sharding_plan.table_wise(0)}
        plan = ShardingPlan({"": sharding_plan.construct_module_sharding_plan(bags, kinds, device_type=device.type)})
    model = TTModelParallel(bags, None, device, plan, sharders)
    assert list(model.module.tt_configs) == ["item"]
    assert not kind or model.module.module_sharding_plan["item"].sharding_type == kind
    assert all(group["lr"] == pytest.approx(0.03) for group in model.fused_optimizer.param_groups)
    assert "embedding_bags.item.optimizer_state.cores.0.sum" in model.state_dict()
    assert set(dense_state_dict(model)) == {"embedding_bags.item.weight", "embedding_bags.country.weight"}
    ids = torch.tensor([59_999, 7])
    features = KeyedJaggedTensor(["item", "country"], ids, lengths=torch.ones_like(ids)).to(device)
    before = model(features)["item"]
    before.sum().backward()
    assert not torch.equal(model(features)["item"], before)


@pytest.mark.parametrize("kind", [None, "row_wise"])
def test_it_takes_the_sharders_and_the_plan_of_the_dense_model(gloo_ranks, kind):
    gloo_ranks(2).run(stock_job, kind)


def with_collisions(device):
    sharders = [ManagedCollisionEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder({"learning_rate": 0.03}))]
    model = collisions("meta")
    plan = make_planner(Topology(1, "cpu")).plan(model, get_default_sharders())
    model = TTModelParallel(model, device=device, plan=plan, sharders=sharders)
    assert {group["lr"] for group in model.fused_optimizer.param_groups} == {0.03}
    ids = torch.arange(4)
    model(KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids)))[0]["item"].sum().backward()


def test_a_wrappers_sharder_is_followed(gloo_ranks):
    gloo_ranks(1).run(with_collisions)


def test_only_stock_sharders_get_a_tt_sharder():
    class Own(EmbeddingBagCollectionSharder):
        pass

    own = Own()
    assert with_tt_sharders([own]) == [own]
    given = TTEmbeddingBagCollectionSharder({"learning_rate": 1.0})
    assert given in with_tt_sharders([*sharding_plan.get_default_sharders(), given])
    _, added = with_tt_sharders([EmbeddingCollectionSharder({"eps": 0.5}, use_index_dedup=True)])
    assert added.module_type is TTEmbeddingCollection
    assert added.fused_params == {"eps": 0.5} and internals.deduplicates(added)


def unsharded(seed):
    tables = [tt("item", 1001, hot_rows=32, hot_bits=8), tt("user", 333, hot_rows=8), tt("tiny", 3)]
    return Model(tables, seed=seed)


def sharded(device, kind, rule, seed, **options):
    model = unsharded(seed)
    model.head.load_state_dict(unsharded(0).head.state_dict())
    internals.apply_optimizer_in_backward(rule[0], model.bags.parameters(), dict(rule[1]))
    sharders = [TTEmbeddingBagCollectionSharder()]
    return TTModelParallel(model, None, device, models.make_plan(model, device, kind, sharders), sharders, **options)


def train(model, steps):
    """Only the tables move."""
    for batch in models.local_batches(model.module, steps):
        loss, logits = model(batch.to(model.device))
        loss.backward()
    return logits


def only_sharded(model):
    return {key: value for key, value in model.state_dict().items() if isinstance(value, ShardedTensor)}


def resumes(device, folder, kind, rule):
    first = sharded(device, kind, rule, 0)
    train(first, range(2))
    dcp.save(only_sharded(first), checkpoint_id=folder)
    in_place = sharded(device, kind, rule, 1)
    dcp.load(state := only_sharded(in_place), checkpoint_id=folder)
    in_place.load_state_dict(state, strict=False)
    copied = sharded(device, kind, rule, 1)
    assert not any(copied.load_state_dict(copy.copy(first.state_dict())))
    without = sharded(device, kind, rule, 1, saves_optimizer_state=False)
    assert not any(without.load_state_dict(copy.copy(first.state_dict())))
    expected = train(first, range(2, 4))
    tolerance = 1e-4 if device.type == "cuda" else 0
    for model in in_place, copied:
        torch.testing.assert_close(train(model, range(2, 4)), expected, rtol=0, atol=tolerance)
    assert not torch.allclose(train(without, range(2, 4)), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("kind", "rule"), [("table_wise", "adam"), ("row_wise", "row-wise")])
def test_a_job_that_saves_only_sharded_tensors_resumes_exactly(ranks, tmp_path, kind, rule):
    ranks(2).run(resumes, tmp_path, kind, RULES[rule])


@pytest.mark.parametrize(("kind", "rule"), [("table_wise", "momentum"), ("data_parallel", "adam")])
def test_so_it_does_under_other_rules(gloo_ranks, tmp_path, kind, rule):
    gloo_ranks(2).run(resumes, tmp_path, kind, RULES[rule])


def other_readers(device, folder):
    model = sharded(device, "data_parallel", ADAGRAD, 0)
    train(model, range(2))
    state = model.state_dict()
    plain = unsharded(1)
    plain.load_state_dict(state)
    assert torch.equal(plain.bags.embedding_bags["item"].cores[1], state["bags.embedding_bags.item.cores.1"].whole())
    assert compress(unsharded(1), like=state) is not None
    save_checkpoint(folder, model)
    load_checkpoint(folder, sharded(device, "table_wise", ADAGRAD, 1, saves_optimizer_state=False))
    load_checkpoint(folder, sharded(device, "table_wise", ADAGRAD, 1))
    other = sharded(device, "data_parallel", RULES["adam"], 1)
    with pytest.warns(UserWarning, match="state of another optimizer"):
        other.load_state_dict(state)
    assert not any(value.whole().any() for key, value in other.state_dict().items() if "exp_avg" in key)
    with pytest.warns(UserWarning, match="RMSprop makes its state in the first step"):
        sharded(device, "data_parallel", (torch.optim.RMSprop, {"lr": 0.1}), 0)


def test_other_readers_pass_over_the_optimizer_state(gloo_ranks, tmp_path):
    gloo_ranks(2).run(other_readers, tmp_path)


def graphed(device):
    model = sharded(device, "table_wise", ADAGRAD, 0)
    with graphed_jobs.graphs_on(device):
        assert TrainPipelineGraphed(model, models.optimizer_of(model), device).reason is None


def test_the_graphed_pipeline_takes_it(gloo_ranks):
    gloo_ranks(1).run(graphed)
