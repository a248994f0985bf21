"""A checkpoint continues training at another world size, under another plan, or unsharded."""

import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec import KeyedJaggedTensor
from torchrec.optim import RowWiseAdagrad, WarmupOptimizer, WarmupPolicy, WarmupStage
from torchrec.optim.keyed import KeyedOptimizerWrapper

from flowtt_torchrec import TTEmbeddingBagCollection, load_checkpoint, save_checkpoint
from flowtt_torchrec.distributed.checkpoint import save_load
from tests.distributed import models
from tests.distributed.models import ADAGRAD, Model, dense, mixed_tables, tt

ADAM = (torch.optim.Adam, {"lr": 0.01, "eps": 1e-3})
RMSPROP = (torch.optim.RMSprop, {"lr": 0.01, "eps": 1e-2, "momentum": 0.5})
TABLE_ADAGRAD = (torch.optim.Adagrad, {"lr": 0.1, "eps": 1e-2})
BEFORE, AFTER = range(3), range(3, 5)


def job(device, kind, cores, in_backward, seed):
    """The cores take `cores`, in backward or not; everything else takes Adagrad. A `kind` of None is unsharded."""
    model = models.tag(Model(mixed_tables(), seed=seed), cores if in_backward else None, TABLE_ADAGRAD)
    if kind:
        model = models.shard(model, device, kind)
    untagged = {name: p for name, p in model.named_parameters() if not hasattr(p, "_in_backward_optimizers")}
    rest = {name: p for name, p in untagged.items() if ".cores." not in name}
    optimizers = [KeyedOptimizerWrapper(rest, lambda p: TABLE_ADAGRAD[0](p, **TABLE_ADAGRAD[1]))]
    if not in_backward:
        optimizers.append(cores[0](models.cores_of(model), **cores[1]))
    return model, optimizers


def train(model, optimizers, steps, device=None):
    layout = Model(mixed_tables())
    whole = [models.make_batch(layout, step, [24]) for step in steps]
    for batch in models.local_batches(layout, steps) if device else whole:
        model.zero_grad()
        model(batch.to(device or "cpu"))[0].backward()
        for optimizer in optimizers:
            optimizer.step()


def start(device, folder, kind, cores, in_backward=True):
    model, optimizers = job(device, kind, cores, in_backward, seed=0)
    train(model, optimizers, BEFORE, kind and device)
    save_checkpoint(folder, model, optimizers, extra={"step": len(BEFORE)})


def resume(device, folder, kind, cores, in_backward=True):
    model, optimizers = job(device, kind, cores, in_backward, seed=1)
    assert load_checkpoint(folder, model, optimizers) == {"step": len(BEFORE)}
    train(model, optimizers, AFTER, kind and device)
    reference, optimizers = job(None, None, cores, in_backward=False, seed=0)
    train(reference, optimizers, [*BEFORE, *AFTER])
    models.assert_same_weights(model, reference)


@pytest.mark.parametrize("size", [1, 3])
def test_adagrad_state_from_two_ranks_continues_on_others(gloo_ranks, tmp_path, size):
    gloo_ranks(2).run(start, tmp_path, "table_wise", ADAGRAD)
    gloo_ranks(size).run(resume, tmp_path, "table_wise", ADAGRAD)


@pytest.mark.parametrize(
    ("saved", "loaded"), [("table_wise", "data_parallel"), ("data_parallel", "row_wise"), ("column_wise", "table_wise")]
)
def test_adam_state_continues_under_another_plan_and_world_size(ranks, tmp_path, saved, loaded):
    ranks(2).run(start, tmp_path, saved, ADAM)
    ranks(4).run(resume, tmp_path, loaded, ADAM)


@pytest.mark.parametrize("in_backward", [True, False])
@pytest.mark.parametrize("cores", [ADAGRAD, RMSPROP], ids=["adagrad", "rmsprop"])
def test_checkpoints_pass_between_sharded_and_unsharded_models(gloo_ranks, tmp_path, cores, in_backward):
    gloo_ranks(2).run(start, tmp_path / "sharded", "table_wise", cores, in_backward)
    resume(None, tmp_path / "sharded", None, cores, not in_backward)
    start(None, tmp_path / "unsharded", None, cores, in_backward)
    gloo_ranks(2).run(resume, tmp_path / "unsharded", "table_wise", cores, in_backward)


def row_wise_adagrad_round_trip(device, folder):
    choice = (RowWiseAdagrad, {"lr": 0.1, "eps": 1e-2})
    sharded = models.shard(models.tag(Model(mixed_tables()), choice, choice), device, "row_wise")
    train(sharded, [], BEFORE, device)
    save_checkpoint(folder, sharded)
    unsharded = models.tag(Model(mixed_tables(), seed=1), choice, choice)
    load_checkpoint(folder, unsharded)
    train(sharded, [], AFTER, device)
    train(unsharded, [], AFTER)
    models.assert_same_weights(sharded, unsharded)


def test_row_wise_adagrad_means_the_same_sharded_and_unsharded(gloo_ranks, tmp_path):
    gloo_ranks(2).run(row_wise_adagrad_round_trip, tmp_path)


def with_plain_dcp(device, folder, kind, steps):
    tables = [tt("item", 1001), tt("user", 333)]
    model = models.tag(Model(tables, seed=steps.start), ADAGRAD)
    sharded = models.shard(model, device, kind)
    state = {"model": sharded, "optimizer": sharded.fused_optimizer}
    if steps.start:
        dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(flatten_sharded_tensors=False))
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model, steps))
    if steps.start:
        models.assert_same_weights(sharded, models.train_unsharded(Model(tables), ADAGRAD))
    else:
        dcp.save(state, checkpoint_id=folder)


@pytest.mark.parametrize(("saved", "loaded"), [("table_wise", "row_wise"), ("data_parallel", "table_wise")])
def test_plain_torch_distributed_checkpoint_works_too(gloo_ranks, tmp_path, saved, loaded):
    gloo_ranks(2).run(with_plain_dcp, tmp_path, saved, BEFORE)
    gloo_ranks(3).run(with_plain_dcp, tmp_path, loaded, AFTER)


def evaluate_from(device, folder):
    model = Model(mixed_tables(), device=torch.device("meta"), seed=1)
    sharded = models.shard(model, device, "table_wise").eval()
    load_checkpoint(folder, sharded, optimizer_state=False)
    reference = Model(mixed_tables())
    load_checkpoint(folder, reference)
    (batch,) = models.local_batches(model, [7])
    with torch.no_grad():
        logits = sharded(batch.to(device))[1].cpu()
    torch.testing.assert_close(logits, reference(batch)[1], rtol=1.3e-6, atol=models.tolerance_on(device))


def test_shard_load_and_evaluate_with_no_optimizer(ranks, tmp_path):
    start(None, tmp_path, None, ADAGRAD)
    ranks(2).run(evaluate_from, tmp_path)


def refuse(device, folder, tables, cores, message):
    sharded = models.shard(models.tag(Model(tables, seed=1), cores), device, "table_wise")
    with pytest.raises(ValueError, match=message):
        load_checkpoint(folder, sharded)
    models.assert_same_weights(sharded, Model(tables, seed=1), tolerance=0)


@pytest.mark.parametrize(
    ("table", "cores", "message"),
    [
        (tt("item", 999), ADAGRAD, "'item' was saved with num_embeddings=1000.*has num_embeddings=999"),
        (tt("item", 1000, tt_ranks=4), ADAGRAD, r"'item' was saved with .*tt_ranks=\(8, 8\).*tt_ranks=\(4, 4\)"),
        (tt("other", 1000), ADAGRAD, "the checkpoint lacks .*other.cores.0"),
        (dense("item", 1000), None, "the checkpoint lacks .*item.weight"),
        (tt("item", 1000), ADAM, "item.cores.0 was saved with Adagrad, but now has Adam"),
    ],
    ids=["rows", "ranks", "name", "dense", "optimizer"],
)
def test_a_mismatch_is_refused_by_name_on_every_rank_and_changes_nothing(gloo_ranks, tmp_path, table, cores, message):
    save_checkpoint(tmp_path, models.tag(Model([tt("item", 1000)]), ADAGRAD))
    gloo_ranks(2).run(refuse, tmp_path, [table], cores, message)


def load_other_rows(device):
    sharded = models.shard(Model([tt("item", 999)]), device, "table_wise")
    with pytest.raises(ValueError, match="'item' was saved with num_embeddings=1000"):
        sharded.load_state_dict(Model([tt("item", 1000)]).state_dict())
    dist.barrier()


def test_load_state_dict_refuses_equal_cores_of_another_table(gloo_ranks):
    gloo_ranks(2).run(load_other_rows)
    with pytest.raises(ValueError, match="'item' was saved with num_embeddings=1000"):
        Model([tt("item", 999)]).load_state_dict(Model([tt("item", 1000)]).state_dict())


def test_cores_alone_load_strictly():
    source, target = Model([tt("item", 99)]), Model([tt("item", 99)], seed=1)
    target.load_state_dict(dict(source.named_parameters()))
    models.assert_same_weights(target, source, tolerance=0)


def test_later_format_versions_are_refused(tmp_path, monkeypatch):
    model = Model([tt("item", 99)])
    state = model.state_dict()
    state["bags.embedding_bags.item.definition"][0] = 99
    with pytest.raises(ValueError, match="'item' was saved in format version 99"):
        model.load_state_dict(state)
    with monkeypatch.context() as patch:
        patch.setattr(save_load, "FORMAT_VERSION", 2)
        save_checkpoint(tmp_path, model)
    with pytest.raises(ValueError, match="format version 2"):
        load_checkpoint(tmp_path, model)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.RMSprop, {}),
        (torch.optim.Adagrad, {}),
    ],
)
def test_loading_drops_the_optimizer_state_that_was_not_there_at_the_save(tmp_path, kind, options, in_backward):
    bags = TTEmbeddingBagCollection([tt("item", 999), dense("user", 99)])
    ids = torch.arange(8)
    features = KeyedJaggedTensor(["item", "user"], ids, lengths=torch.ones_like(ids))
    optimizers = []
    if in_backward:
        apply_optimizer_in_backward(kind, bags.parameters(), {"lr": 0.01, **options})
    else:
        optimizers.append(kind(bags.parameters(), lr=0.01, **options))

    def rows_after_training():
        for _ in range(3):
            (bags(features).values() - 1).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return bags(features).values().detach()

    save_checkpoint(tmp_path, bags, optimizers)
    first = rows_after_training()
    load_checkpoint(tmp_path, bags, optimizers)
    assert rows_after_training().equal(first)


def test_warmup_continues_where_it_was(tmp_path):
    def make():
        model = Model([tt("item", 99)])
        inner = KeyedOptimizerWrapper(dict(model.named_parameters()), lambda p: torch.optim.SGD(p, 0.1))
        return model, WarmupOptimizer(inner, [WarmupStage(WarmupPolicy.LINEAR, max_iters=10, value=0.0)], lr=1.0)

    model, optimizer = make()
    for _ in range(4):
        optimizer.step()
    save_checkpoint(tmp_path, model, optimizer)
    model, optimizer = make()
    load_checkpoint(tmp_path, model, optimizer)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.4)


def test_damaged_folders_are_refused_and_complete_ones_kept(tmp_path):
    model = Model([tt("item", 99)])
    save_checkpoint(tmp_path, model)
    with pytest.raises(ValueError, match="already holds a checkpoint"):
        save_checkpoint(tmp_path, model)
    (data,) = tmp_path.glob("*.distcp")
    data.write_bytes(data.read_bytes()[:-100])
    with pytest.raises(ValueError, match="cannot be read"):
        load_checkpoint(tmp_path, model)
    (tmp_path / ".metadata").unlink()
    with pytest.raises(ValueError, match="no complete checkpoint"):
        load_checkpoint(tmp_path, model)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class WithExtraState(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def get_extra_state(self):
        return self.value

    def set_extra_state(self, value):
        self.value = value


def test_loading_runs_no_code_from_the_checkpoint(tmp_path):
    save_checkpoint(tmp_path / "plain", WithExtraState(("text", 3)))
    load_checkpoint(tmp_path / "plain", model := WithExtraState(None))
    assert model.value == ("text", 3)

    witness = tmp_path / "witness"
    with mock.patch.object(torch, "load"):  # A save checks that it can be loaded.
        save_checkpoint(tmp_path / "value", WithExtraState(MakesFolder(witness)))
    (tmp_path / "plain" / ".metadata").write_bytes(pickle.dumps(MakesFolder(witness)))
    for folder in "value", "plain":
        with pytest.raises(ValueError, match="mkdir"):
            load_checkpoint(tmp_path / folder, model)
    assert not witness.exists()
