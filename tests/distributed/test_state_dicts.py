"""A sharded model's state dict in the hands of other people's checkpoint code, and dense weights in and out."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedTensor
from torchrec.inference.state_dict_transform import state_dict_gather, state_dict_to_device

from flowtt_torchrec import compress, decompress, dense_state_dict, get_default_sharders, load_dense
from tests.distributed import models
from tests.distributed.models import Model, dense, tt
from tests.reference import assert_close

KINDS = pytest.mark.parametrize("kind", models.TWO_RANK_TYPES)


def unsharded(seed, hot_rows=8):
    """`tiny` has a core with fewer slices than there are ranks."""
    torch.manual_seed(seed)
    packed = {"hot_rows": 8 * hot_rows, "hot_bits": 8} if hot_rows else {}
    ordered = tt("item", 1001, tt_order=torch.randperm(1001), **packed)
    tables = [ordered, tt("tiny", 3), tt("user", 333, hot_rows=hot_rows), dense("country", 50)]
    model = Model(tables, seed=seed)
    if hot_rows:
        model.bags.embedding_bags["user"].keep_rows(torch.arange(5) + seed, torch.randn(5, 16))
        model.bags.embedding_bags["item"].keep_rows(torch.arange(seed, 1001, 25), torch.randn(41 - seed, 16))
    return model


def sharded(device, kind, seed):
    kinds = {"item": kind, "tiny": kind, "user": kind, "country": "table_wise"}
    return models.shard(models.tag(unsharded(seed)), device, kinds)


def only_sharded(model):
    state = {key: value for key, value in model.state_dict().items() if isinstance(value, ShardedTensor)}
    assert list(state) == [key for key in model.state_dict() if key.startswith("bags.")]
    return state


def assert_same_rows(model, reference, device, tolerance=1e-5):
    """On each rank, for ids all over the tables."""
    features = models.make_batch(reference, dist.get_rank(), [40]).sparse
    with torch.no_grad():
        found, wanted = model.module.bags.eval()(features.to(device)), reference.bags.eval()(features)
    for key in reference.keys:
        assert_close(found[key], wanted[key], tolerance)


def by_dcp_in_place(saved, model, folder):
    dcp.save(saved, checkpoint_id=folder)
    dcp.load(only_sharded(model), checkpoint_id=folder)


def by_dcp_in_the_background(saved, model, folder):
    group = dist.new_group(backend="gloo")
    dcp.async_save(saved, storage_writer=dcp.FileSystemWriter(folder), process_group=group).result()
    dcp.load(state := only_sharded(model), checkpoint_id=folder)
    model.load_state_dict(state, strict=False)


def by_shards_in_place(saved, model, folder):
    for key, value in only_sharded(model).items():
        for target, source in zip(value.local_shards(), saved[key].local_shards(), strict=True):
            target.tensor.data.copy_(source.tensor)


def by_a_copy(saved, model, folder):
    model.load_state_dict({key: value.detach().clone() for key, value in copy.deepcopy(saved).items()}, strict=False)


def by_a_copy_on_the_host(saved, model, folder):
    moved = state_dict_to_device(saved, dist.new_group(backend="gloo"), torch.device("cpu"))
    model.load_state_dict(moved, strict=False)


def keep_only_sharded_tensors(device, kind, folder):
    saved = only_sharded(sharded(device, kind, seed=0))
    for way in by_dcp_in_place, by_dcp_in_the_background, by_shards_in_place, by_a_copy, by_a_copy_on_the_host:
        model = sharded(device, kind, seed=1)
        assert_same_rows(model, unsharded(1), device)
        way(saved, model, folder / way.__name__)
        assert_same_rows(model, unsharded(0), device)

    served = unsharded(1)
    state = {key: value for key, value in served.state_dict().items() if key in saved}
    dcp.load(state, checkpoint_id=folder / "by_dcp_in_place")
    served.load_state_dict(state, strict=False)
    assert_same_rows(model, served, device)


@KINDS
def test_a_job_that_keeps_only_sharded_tensors_keeps_whole_tables(gloo_ranks, kind, tmp_path):
    gloo_ranks(2).run(keep_only_sharded_tensors, kind, tmp_path)


def gather(device, kind):
    model = sharded(device, kind, seed=0)
    on_host = state_dict_to_device(model.state_dict(), dist.new_group(backend="gloo"), torch.device("cpu"))
    for state, target in (model.state_dict(), unsharded(1).to(device)), (on_host, unsharded(1)):
        state_dict_gather(state, target.state_dict())
        if dist.get_rank() == 0:
            models.assert_same_weights(target, unsharded(0))


@KINDS
def test_torchrecs_gather(gloo_ranks, kind):
    gloo_ranks(2).run(gather, kind)


def use_as_ordinary_tensors(device, folder):
    def build(seed):
        return Model([tt("item", 1001, tt_order=torch.arange(1001).roll(seed))], seed=seed)

    state = models.shard(models.tag(build(1)), device, "data_parallel").state_dict()
    dcp.async_save(state, checkpoint_id=folder).result()
    dcp.load(loaded := build(2).state_dict(), checkpoint_id=folder)
    torch.testing.assert_close(loaded, build(1).state_dict())
    if dist.get_rank() == 1:
        torch.save({key: value.cpu() for key, value in state.items()}, file := io.BytesIO())
        for each in state, torch.load(io.BytesIO(file.getvalue()), weights_only=True):
            model = compress(decompress(build(2)), like=each, from_weights=False)
            model.load_state_dict(each)
            torch.testing.assert_close(model.state_dict(), build(1).state_dict())


def test_one_rank_can_save_and_load_what_all_ranks_hold(gloo_ranks, tmp_path):
    gloo_ranks(2).run(use_as_ordinary_tensors, tmp_path)


def move_dense_weights(device, kind):
    model = sharded(device, kind, seed=0)
    out = dense_state_dict(model)
    holder = type("Holder", (), {"state_dict": lambda: out, "parameters": model.parameters})
    models.assert_same_weights(holder, decompress(unsharded(0)))
    assert isinstance(out["bags.embedding_bags.item.weight"], ShardedTensor) == (kind != "data_parallel")

    # Tables of the same order and ranks are fitted exactly.
    source = unsharded(0, hot_rows=0)
    for core in models.cores_of(source):
        core.data.mul_(torch.rand_like(core))
    load_dense(model, dense_state_dict(source))
    assert_same_rows(model, source, device, 1e-3)
    other = sharded(device, kind, seed=0)
    load_dense(other, dense_state_dict(model))
    assert_same_rows(other, source, device, 1e-3)


@KINDS
def test_dense_weights_come_out_and_go_in(gloo_ranks, kind):
    gloo_ranks(2).run(move_dense_weights, kind)


@pytest.mark.parametrize("ranks", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_kernels_see_what_was_loaded_either_way(ranks, tmp_path):
    ranks(2).run(keep_only_sharded_tensors, "row_wise", tmp_path)
    ranks(2).run(move_dense_weights, "row_wise")


def start_from_an_init_fn(device):
    pretrained = torch.arange(3000.0)[:, None] * torch.linspace(-1, 1, 16) / 3000

    def build(place):
        config = EmbeddingConfig(3000, 16, "t", feature_names=["f"], init_fn=lambda rows: rows.data.copy_(pretrained))
        model = nn.ModuleDict({"tables": EmbeddingCollection([config], device=torch.device(place))})
        sharders = get_default_sharders({"learning_rate": 0.1})
        return DistributedModelParallel(compress(model, min_rows=10, tt_ranks=4), device=device, sharders=sharders)

    with pytest.raises(ValueError, match="init_fn"):
        build("meta")
    model = build("cpu")
    assert all(isinstance(value, ShardedTensor) for value in model.state_dict().values())
    ids = torch.arange(0, 3000, 7)
    rows = model.module["tables"](KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids)))["f"].values()
    assert_close(rows, pretrained[ids], 1e-3)


def test_pretrained_rows_are_fitted_or_refused_on_every_rank(gloo_ranks):
    gloo_ranks(2).run(start_from_an_init_fn)
