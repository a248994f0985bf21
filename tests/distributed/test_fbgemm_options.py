"""Each of FBGEMM's options does to a TT table what it does to the dense one beside it, or is refused by name."""

import copy
import inspect
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchrec.optim
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import nn, optim
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig, TrackingMode

from flowtt_torchrec import TTEmbeddingBagCollectionSharder, get_default_sharders, load_checkpoint, save_checkpoint
from tests.distributed import models, test_sequences
from tests.distributed.models import LR, Model, dense, tt
from tests.reference import assert_close

ROWWISE = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
DECOUPLED = {"weight_decay_mode": fbgemm.WeightDecayMode.DECOUPLE}
DEPTHS = {"two": (8,), "three": (8, 8), "four": (4, 8, 8)}


def shard(model, device, fused_params, kind="table_wise"):
    return models.shard(model, device, kind, TTEmbeddingBagCollectionSharder(fused_params))


def one_id_each(model, device, value=1):
    keys = [table.name for table in model.tables]
    ones = torch.ones(len(keys), dtype=torch.int64)
    return KeyedJaggedTensor(keys, ones * value, lengths=ones).to(device)


def shares_left(bags, batch, steps=20):
    """The share of each row's norm that is left after steps in which only a decay can move it."""
    before = {key: row.detach().norm() for key, row in bags(batch).to_dict().items()}
    for _ in range(steps):
        (bags(batch).values() * 0).sum().backward()
    return {key: float(row.detach().norm() / before[key]) for key, row in bags(batch).to_dict().items()}


def ignore_decay(device, kind, where):
    decay = {"weight_decay": 0.1}
    model = Model([tt("item", 1000), dense("country", 1000)])
    models.apply_in_backward(kind, model.bags.parameters(), {"lr": 0.02} | (decay if where == "arguments" else {}))
    sharded = shard(model, device, decay if where == "fused_params" else {})
    if where == "later":
        sharded.fused_optimizer.update_hyper_parameters(decay)
    assert shares_left(sharded.module.bags, one_id_each(model, device)) == {"item": 1, "country": 1}


@pytest.mark.parametrize("where", ["arguments", "fused_params", "later"])
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, torchrec.optim.Adagrad, torchrec.optim.RowWiseAdagrad])
def test_a_weight_decay_that_fbgemm_ignores_shrinks_no_table(gloo_ranks, kind, where):
    gloo_ranks(2).run(ignore_decay, kind, where)


def every_depth():
    """Once id 1 is hot, its row in the last table has an addend that is as large as the cores' part."""
    model = Model([*(tt(name, 1000, tt_ranks=ranks) for name, ranks in DEPTHS.items()), tt("hot", 1000, hot_rows=16)])
    table = model.bags.embedding_bags["hot"]
    table.keep_rows(torch.tensor([1]), 2 * table.rebuild()[1:2])
    return model


def decay_sharded(device, choice, fused_params, later):
    model = every_depth()
    if choice:
        models.apply_in_backward(choice[0], model.bags.parameters(), dict(choice[1]))
    sharded = shard(model, device, fused_params)
    sharded.fused_optimizer.update_hyper_parameters(later)
    left = shares_left(sharded.module.bags, one_id_each(model, device))
    assert left == pytest.approx(dict.fromkeys(left, 0.95**20), rel=1e-4)


@pytest.mark.parametrize(
    ("choice", "fused_params", "later"),
    [
        ((optim.Adam, {"lr": 0.1, "weight_decay": 0.5}), {}, {}),
        ((optim.AdamW, {"lr": 0.1, "weight_decay": 0.5}), {}, {}),
        ((optim.AdamW, {"lr": 5.0}), {}, {}),
        (None, {"optimizer": EmbOptimType.ADAM}, {"lr": 0.1, "weight_decay": 0.5}),
        (None, ROWWISE | DECOUPLED | {"learning_rate": 0.1, "weight_decay": 0.5}, {}),
    ],
    ids=["Adam", "AdamW", "AdamW's default", "set later", "row-wise Adagrad"],
)
def test_a_sharded_row_decays_as_fast_as_a_dense_one(ranks, choice, fused_params, later):
    ranks(2).run(decay_sharded, choice, fused_params, later)


@pytest.mark.parametrize(
    ("kind", "more"),
    [(optim.AdamW, {}), (optim.SGD, {}), (torchrec.optim.Adam, {}), (optim.NAdam, {"decoupled_weight_decay": True})],
)
def test_an_unsharded_row_decays_as_fast_as_a_dense_one(device, kind, more):
    model = every_depth().to(device)
    models.apply_in_backward(kind, model.bags.parameters(), {"lr": 0.1, "weight_decay": 0.5, **more})
    left = shares_left(model.bags, one_id_each(model, device))
    assert left == pytest.approx(dict.fromkeys(left, 0.95**20), rel=1e-4)


def clip(device, kind, bounds):
    """The reference clamps the gradient that each table's output has under the loss of the global batch."""
    tables = [tt("item", 1001), dense("country", 50), tt("user", 333)]
    model, reference = Model(tables), Model(tables)
    for name, bound in bounds.items():
        arguments = {"lr": 1.0, "gradient_clipping": bound is not None, "max_gradient": bound or 1.0}
        models.apply_in_backward(torchrec.optim.SGD, model.bags.embedding_bags[name].parameters(), arguments)
    sharded = shard(model, device, {}, {"item": kind, "user": kind, "country": "table_wise"})
    (batch,) = models.local_batches(model, [0])
    sharded.module.bags(batch.sparse.to(device)).values().square().sum().backward()

    pooled = reference.bags(models.make_batch(model, 0, [24]).sparse)
    for name, bound in bounds.items():
        gradient = 2 * pooled[name].detach() / dist.get_world_size()
        pooled[name].backward(gradient.clamp(-bound, bound) if bound else gradient, retain_graph=True)
    optim.SGD(reference.bags.parameters(), 1.0).step()
    models.assert_same_weights(sharded, reference)


@pytest.mark.parametrize("kind", models.TWO_RANK_TYPES)
@pytest.mark.parametrize("user", [0.25, 0.1, None])
def test_gradient_clipping_clamps_the_gradient_of_the_output(ranks, kind, user):
    ranks(2).run(clip, kind, {"item": 0.25, "country": 0.25, "user": user})


@pytest.mark.parametrize("how", ["pooled", "sequences", "compiled"])
def test_unsharded_tables_are_clipped_too(device, how):
    def rows(collection, name):
        found = collection(features)[name]
        return found.values() if how == "sequences" else found

    if how == "sequences":
        model = test_sequences.SequenceModel([test_sequences.tt(name, 333, [name]) for name in ("item", "user", "tag")])
    else:
        model = Model([tt(name, 333) for name in ("item", "user", "tag")])
    features = models.make_batch(model, 0, [24]).sparse.to(device)
    fused, reference = model.bags.to(device), copy.deepcopy(model.bags)
    bounds = {"item": 0.25, "user": None, "tag": 0.1}
    for name, table in next(fused.children()).items():
        arguments = {"lr": 1.0, "gradient_clipping": bounds[name] is not None, "max_gradient": bounds[name]}
        models.apply_in_backward(torchrec.optim.SGD, table.parameters(), arguments)
    called = torch.compile(fused, backend="aot_eager") if how == "compiled" else fused
    sum(rows(called, name).square().sum() for name in bounds).backward()
    for name, bound in bounds.items():
        output = rows(reference, name)
        output.backward((2 * output).clamp(-bound, bound) if bound else 2 * output)
    optim.SGD(reference.parameters(), 1.0).step()
    for pair in zip(fused.parameters(), reference.parameters(), strict=True):
        assert_close(*pair)


def overflow(device):
    """A scaler overflows by design while it finds its scale."""
    model = Model([tt("item", 3000)])
    arguments = {"lr": 0.01, "gradient_clipping": True}
    models.apply_in_backward(torchrec.optim.Adagrad, model.bags.parameters(), arguments)
    bags, batch = shard(model, device, {}).module.bags, one_id_each(model, device)
    before = bags(batch).values()
    before.backward(torch.full_like(before, torch.inf))
    after = bags(batch).values()
    assert after.isfinite().all() and not after.equal(before)


def test_a_clipped_overflow_makes_a_finite_step(ranks):
    ranks(2).run(overflow)


def meet_a_bad_id(device, mode, where, kind):
    """Returns what this rank reports. The table beside it keeps the collection's own way."""
    model = Model([tt("item", 1000), tt("user", 333)])
    models.tag(model, (torchrec.optim.SGD, {"bounds_check_mode": mode} if where == "arguments" else {}))
    sharders = get_default_sharders({"bounds_check_mode": mode} if where == "fused_params" else {})
    plan = models.make_plan(model, device, kind, sharders)
    if where == "plan":
        plan.plan["bags"]["item"].bounds_check_mode = mode
    with mock.patch.dict(os.environ, {"FBGEMM_TBE_BOUNDS_CHECK_MODE": str(mode.value)} if where == "variable" else {}):
        bags = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders).module.bags
    batch = KeyedJaggedTensor(["item", "user"], torch.tensor([1000, 5]), lengths=torch.tensor([1, 1])).to(device)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            pooled = bags(batch)
            assert not pooled["item"].any() and pooled["user"].any()
            pooled.values().sum().backward()
            bags.check_ids()
        except IndexError as error:
            assert "'item'" in str(error)
            return "raises"
    return "warns" if any("'item'" in str(each.message) for each in seen) else "is silent"


@pytest.mark.parametrize(
    ("where", "kind"),
    [("fused_params", "table_wise"), ("plan", "row_wise"), ("arguments", "data_parallel"), ("variable", "table_wise")],
)
@pytest.mark.parametrize(
    ("mode", "expected"),
    [("FATAL", "raises"), ("V2_FATAL", "raises"), ("WARNING", "warns"), ("IGNORE", "is silent"), ("NONE", "is silent")],
)
def test_bounds_check_mode_is_followed(ranks, mode, expected, where, kind):
    assert ranks(1).run(meet_a_bad_id, BoundsCheckMode[mode], where, kind) == [expected]


def refuse(device, fused_params, message):
    with pytest.raises(ValueError, match=f"table 'item'.*{message}"):
        shard(Model([tt("item", 99)]), device, fused_params)


REFUSED = {
    "optimizer": (EmbOptimType.LAMB, "LAMB"),
    "weight_decay_mode": (fbgemm.WeightDecayMode.COUNTER, "weight_decay_mode"),
    "max_norm": (1.0, "max_norm"),
    "global_weight_decay": (fbgemm.GlobalWeightDecayDefinition(), "global_weight_decay"),
    "counter_based_regularization": (fbgemm.CounterBasedRegularizationDefinition(), "counter_based"),
    "cowclip_regularization": (fbgemm.CowClipDefinition(), "cowclip"),
    "extra_optimizer_config": (fbgemm.UserEnabledConfigDefinition(use_rowwise_bias_correction=True), "bias_correction"),
    "enable_raw_embedding_streaming": (True, "streaming"),
    "is_qr_tbe": (True, "is_qr_tbe"),
    "learning_rat": (0.1, "no option 'learning_rat'"),
}


@pytest.mark.parametrize("option", REFUSED)
def test_what_cores_cannot_follow_is_refused_on_every_rank(gloo_ranks, option):
    value, message = REFUSED[option]
    gloo_ranks(2).run(refuse, ROWWISE | {option: value}, message)


def test_fbgemm_has_no_option_that_nobody_has_looked_at():
    followed = (
        "learning_rate eps beta1 beta2 weight_decay gradient_clipping max_gradient bounds_check_mode output_dtype"
    )
    of_refused_rules = (
        "momentum eta ensemble_mode emainplace_mode optimizer_state_dtypes ar_alpha ema_beta min_shrinkage"
    )
    set_by_torchrec = "embedding_specs feature_table_map weights_precision pooling_mode device table_names res_params"
    of_dense_storage = """enforce_hbm stochastic_rounding use_experimental_tbe prefetch_pipeline embedding_shard_info
        stats_reporter_config multipass_prefetch_config tbe_input_multiplexer_config embedding_table_index_type
        embedding_table_offset_type preallocated_host_buffers"""
    seen = {*REFUSED, *f"{followed} {of_refused_rules} {set_by_torchrec} {of_dense_storage}".split()}
    options = inspect.signature(fbgemm.SplitTableBatchedEmbeddingBagsCodegen).parameters
    assert [name for name in options if name not in seen and "cache" not in name and "uvm" not in name] == []


def promise_single_rows(device, field):
    model = test_sequences.SequenceModel([test_sequences.tt("item", 99, ["item"], **{field: True})])
    with pytest.raises(ValueError, match=f"table 'item' has {field}=True"):
        test_sequences.shard(model, device, "row_wise")


@pytest.mark.parametrize("field", ["enable_embedding_update", "use_virtual_table"])
def test_a_config_that_promises_single_rows_is_refused(gloo_ranks, field):
    gloo_ranks(2).run(promise_single_rows, field)


def track(device, mode, sequences):
    if sequences:
        model = test_sequences.SequenceModel([test_sequences.tt("item", 99, ["item"])])
    else:
        model = Model([tt("item", 99)])
    sharded = test_sequences.shard(models.tag(model), device, "table_wise")
    with pytest.raises(ValueError, match=r"cannot list the changed rows of the TT tables \['item'\]"):
        sharded.init_torchrec_delta_tracker(DeltaTrackerConfig(tracking_mode=mode))
    tracker = sharded.init_torchrec_delta_tracker(DeltaTrackerConfig(tracking_mode=mode, fqns_to_skip=["bags"]))
    assert not tracker.get_tracked_modules()


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("mode", list(TrackingMode), ids=lambda mode: mode.name)
def test_the_delta_tracker_is_refused_unless_it_skips_the_collection(gloo_ranks, mode, sequences):
    gloo_ranks(2).run(track, mode, sequences)


def resume_counting(device, folder, fused_params, kind):
    def build():
        return shard(Model([tt("item", 1001), dense("country", 50)]), device, fused_params, kind)

    def train(sharded, steps):
        for batch in models.local_batches(sharded.module, steps):
            pooled = sharded.module.bags(batch.sparse.to(device))
            (pooled.values() - 3).square().mean().backward()
        return pooled.values().detach()

    def counts(sharded):
        lookups = nn.ModuleList(sharded.module.bags._lookups).modules()
        return [(int(each.iter), int(each.iter_cpu)) for each in lookups if hasattr(each, "iter_cpu")]

    first, fresh, used = build(), build(), build()
    train(first, range(20))
    train(used, range(2))
    save_checkpoint(folder, first)
    wanted = train(first, range(20, 24))
    for resumed in fresh, used:
        load_checkpoint(folder, resumed)
        assert_close(train(resumed, range(20, 24)), wanted)
        assert counts(resumed) == counts(first)
    return counts(first)


@pytest.mark.parametrize("kind", ["table_wise", "row_wise"])
def test_a_checkpoint_has_the_step_count_of_fbgemm(gloo_ranks, tmp_path, kind):
    counts = gloo_ranks(2).run(resume_counting, tmp_path, ROWWISE | {"learning_rate": LR}, kind)
    assert [(24, 24)] in counts


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["table_wise", "row_wise"])
def test_a_dense_table_resumes_under_fbgemms_adam(pools, tmp_path, kind):
    pools(2, "cuda").run(resume_counting, tmp_path, {"optimizer": EmbOptimType.ADAM, "eps": 1e-3}, kind)
