"""Outputs and gradients for the inputs that have broken sharded embeddings before."""

import re
import warnings

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import embedding_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from flowtt_torchrec import TTEmbeddingBagCollectionSharder
from flowtt_torchrec.ops.cuda import runtime
from tests.distributed import models
from tests.distributed.models import Model, dense, tt

MEAN = PoolingType.MEAN


def pool_twos(device):
    options = {"weight_init_min": 2.0, "weight_init_max": 2.0}
    tables = [
        tt("tt_mean", 50, ["ids"], pooling=MEAN, **options),
        dense("dense_mean", 50, ["ids"], pooling=MEAN, **options),
        tt("tt_sum", 50, ["ids"], **options),
        dense("dense_sum", 50, ["ids"], **options),
        tt("split_sum", 50, ["ids"], **options),
    ]
    kinds = {table.name: "table_wise" if table.name in ("tt_sum", "dense_sum") else "row_wise" for table in tables}
    bags = models.shard(Model(tables), device, kinds).module.bags
    features = KeyedJaggedTensor(["ids"], torch.tensor([0, 49, 7, 30]), lengths=torch.tensor([3, 0, 1])).to(device)
    pooled = bags(features).wait()
    for table in tables:
        expected = torch.tensor([2.0 if table.pooling == MEAN else 6.0, 0.0, 2.0])[:, None].expand(3, 16)
        torch.testing.assert_close(pooled[f"ids@{table.name}"].cpu(), expected, rtol=1e-5, atol=0)
    assert (features.lengths().tolist(), features.values().tolist()) == ([3, 0, 1], [0, 49, 7, 30])


def test_row_wise_means_leave_sum_tables_and_the_input_alone(ranks):
    ranks(2).run(pool_twos)


def variable_batch(model, rank):
    """Each feature has its own number of distinct bags, and inverse indices spread them over six samples."""
    generator = torch.Generator().manual_seed(rank)
    rows = {name: table.num_embeddings for table in model.tables for name in table.feature_names}
    sizes = [1 + (place + 2 * rank) % 5 for place in range(len(rows))]
    lengths = [torch.randint(4, (size,), generator=generator) for size in sizes]
    ids = [
        torch.randint(n, (int(each.sum()),), generator=generator)
        for n, each in zip(rows.values(), lengths, strict=True)
    ]
    inverse = torch.stack([torch.randint(size, (6,), generator=generator) for size in sizes])
    sparse = KeyedJaggedTensor(
        list(rows),
        torch.cat(ids),
        lengths=torch.cat(lengths),
        stride_per_key_per_rank=[[size] for size in sizes],
        inverse_indices=(list(rows), inverse),
    )
    return models.Batch(sparse, torch.randint(2, (6,), generator=generator).float(), torch.tensor(1 / 6))


def step_on_variable_batches(device, kind, tables):
    model, reference, size = models.tag(Model(tables)), Model(tables), dist.get_world_size()
    sharded = models.shard(model, device, kind)
    optimizer = models.optimizer_of(sharded)
    loss, logits = sharded(variable_batch(model, dist.get_rank()))
    loss.backward()
    optimizer.step()
    results = [reference(variable_batch(model, rank)) for rank in range(size)]
    torch.testing.assert_close(logits, results[dist.get_rank()][1])
    (sum(loss for loss, _ in results) / size).backward()
    torch.optim.SGD(reference.parameters(), models.LR).step()
    models.assert_same_weights(sharded, reference)


@pytest.mark.parametrize("one_table", [False, True])
@pytest.mark.parametrize(
    ("size", "kind"), [*((2, kind) for kind in models.TWO_RANK_TYPES), (4, "table_row_wise"), (4, "table_column_wise")]
)
def test_variable_batch_per_feature_with_inverse_indices(gloo_ranks, size, kind, one_table):
    tables = [table for table in models.mixed_tables() if table.name != "tags"]
    kinds = {table.name: kind for table in tables}
    if kind == "data_parallel":
        kinds["country"] = "table_wise"  # FBGEMM's data-parallel kernel takes no variable batches on the CPU.
    gloo_ranks(size).run(step_on_variable_batches, kinds, tables[:1] if one_table else tables)


def refuse_variable_batches(device):
    with pytest.raises(ValueError, match=r"grid sharding takes no variable batch.*item"):
        step_on_variable_batches(device, "grid_shard", [tt("item", 99)])


def test_grid_sharding_refuses_variable_batches(gloo_ranks):
    gloo_ranks(4).run(refuse_variable_batches)


class PositionWeighted(Model):
    def __init__(self, tables):
        super().__init__(tables, weighted=True)
        weights = PositionWeightedModuleCollection({name: 3 for table in tables for name in table.feature_names})
        self.bags, self.weighted = FeatureProcessedEmbeddingBagCollection(self.bags, weights), False


def learn_position_weights(device, kind):
    tables = [tt("item", 1001), dense("country", 50), tt("user", 333)]
    model, reference = PositionWeighted(tables), PositionWeighted(tables)
    models.apply_in_backward(torch.optim.SGD, model.bags._embedding_bag_collection.parameters(), {"lr": models.LR})
    sharder = FeatureProcessedEmbeddingBagCollectionSharder(TTEmbeddingBagCollectionSharder())
    model.bags._feature_processors.to(device)
    sharded = models.shard(model, device, kind, sharder)
    optimizer = models.optimizer_of(sharded)
    for batch in models.local_batches(model):
        optimizer.zero_grad()
        sharded(batch.to(device))[0].backward()
        optimizer.step()
    models.assert_same_weights(sharded, models.train_unsharded(reference))


@pytest.mark.parametrize("kind", ["table_wise", "column_wise", "data_parallel"])
def test_learned_per_sample_weights_get_the_global_gradient(gloo_ranks, kind):
    gloo_ranks(2).run(learn_position_weights, kind)


def train_with_half_precision_collectives(device, kind):
    tables = [tt("item", 1001), tt("user", 333)]
    codecs = get_qcomm_codecs_registry(QCommsConfig(CommType.FP16, CommType.FP16), device=device)
    model = models.tag(Model(tables))
    sharded = models.shard(model, device, kind, TTEmbeddingBagCollectionSharder(qcomm_codecs_registry=codecs))
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model))
    reference = models.train_unsharded(Model(tables))
    models.assert_same_weights(sharded, reference, tolerance=1e-3)
    with pytest.raises(AssertionError):
        models.assert_same_weights(sharded, reference, tolerance=1e-6)


@pytest.mark.parametrize("kind", ["table_wise", "row_wise"])
def test_quantized_communication_is_used_and_costs_only_its_rounding(ranks, kind):
    ranks(2).run(train_with_half_precision_collectives, kind)


def pool_in_half_precision(device, kind):
    model, sharder = Model([tt("item", 1001)]), TTEmbeddingBagCollectionSharder({"output_dtype": SparseType.FP16})
    (batch,) = models.local_batches(model, [0])
    expected = model.bags(batch.sparse).values().half()
    pooled = models.shard(model, device, kind, sharder).module.bags(batch.sparse).values()
    torch.testing.assert_close(pooled, expected, rtol=0, atol=4e-3)
    pooled.sum().backward()


@pytest.mark.parametrize("kind", ["table_wise", "row_wise"])
def test_output_dtype_is_honoured(gloo_ranks, kind):
    gloo_ranks(2).run(pool_in_half_precision, kind)


def dense_gradient_without_sync(device):
    model = Model([tt("item", 1001), dense("country", 50)])
    embedding_modules.mark_data_parallel_skip_grad_sync(model.bags)
    bags = models.shard(model, device, "data_parallel").module.bags
    bags(models.local_batches(model, [0])[0].sparse).values().sum().backward()
    return bags.embedding_bags["country"].weight.grad.tolist()


@pytest.mark.skipif(not hasattr(embedding_modules, "mark_data_parallel_skip_grad_sync"), reason="new in TorchRec 1.9")
def test_a_collection_marked_to_skip_gradient_sync_does(gloo_ranks):
    first, second = gloo_ranks(2).run(dense_gradient_without_sync)
    assert first != second


def look_up_bad_id(device, kind, bad):
    sharded = models.shard(models.tag(Model([tt("item", 998)])), device, kind)
    features = KeyedJaggedTensor(["item"], torch.tensor([bad]), lengths=torch.tensor([1])).to(device)
    quoted = "an id" if (kind, device.type) == ("row_wise", "cuda") else f"id {bad}"
    message = f"'item': {quoted} is out of range"
    if device.type == "cpu" and (kind == "row_wise" or not runtime.gpu_of(device)):
        with pytest.raises(IndexError, match=message):
            sharded.module.bags(features)
        return True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pooled = sharded.module.bags(features).wait().values()
        pooled.sum().backward()
        sharded.module.bags.check_ids()
    assert not pooled.any()
    models.assert_same_weights(sharded, Model([tt("item", 998)]), tolerance=0)
    return any(re.search(message, str(warning.message)) for warning in caught)


@pytest.mark.parametrize("bad", [-1, 998, 2**40])
@pytest.mark.parametrize("kind", ["row_wise", "data_parallel"])
def test_a_bad_id_is_reported_by_table(ranks, kind, bad):
    assert any(ranks(2).run(look_up_bad_id, kind, bad))


def replicas(device, kind, on):
    model = Model([tt("item", 1001), dense("country", 50)], device=torch.device(on), seed=dist.get_rank())
    state = models.shard(model, device, {"item": kind, "country": "data_parallel"}).state_dict()
    return torch.cat([value.flatten().cpu().float() for value in state.values()]).tolist()


@pytest.mark.parametrize("on", ["meta", "cpu"])
@pytest.mark.parametrize("kind", ["data_parallel", "row_wise"])
def test_ranks_with_different_seeds_start_from_identical_replicas(gloo_ranks, kind, on):
    first, second = gloo_ranks(2).run(replicas, kind, on)
    assert first == second
    assert torch.tensor(first).isfinite().all()


def shard_by_hand(device, compute_kernel):
    model, sharder = models.tag(Model([tt("item", 1001), tt("user", 333)])), TTEmbeddingBagCollectionSharder()
    choices = {
        "item": sharding_plan.table_wise(1, compute_kernel=compute_kernel),
        "user": sharding_plan.column_wise([1, 0, 1, 1]),
    }
    tables = sharding_plan.construct_module_sharding_plan(model.bags, choices, sharder, device_type="cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sharded = DistributedModelParallel(model, plan=ShardingPlan({"bags": tables}), sharders=[sharder])
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model))
    models.assert_same_weights(sharded, models.train_unsharded(Model(model.tables)))
    with pytest.raises(NotImplementedError, match=r"item.*checkpoint"):
        sharded.reshard({"bags": (0, {"item": tables["item"]})}, "bags")
    return any("'item'" in str(warning.message) and "device memory" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("compute_kernel", "warns"), [("fused", False), ("fused_uvm", True)])
def test_a_plan_made_by_hand_trains_and_a_host_memory_kernel_is_warned_of(gloo_ranks, compute_kernel, warns):
    assert gloo_ranks(2).run(shard_by_hand, compute_kernel) == [warns, warns]
