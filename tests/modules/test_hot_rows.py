"""Hot rows in an unsharded collection: what changes them, their optimizers, their state, and conversions."""

import copy
import io

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward as apply_in_backward
from torch.utils.checkpoint import checkpoint
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from flowtt_torchrec import (
    TTEmbeddingBagCollection,
    TTEmbeddingCollection,
    TTEmbeddingConfig,
    compress,
    decompress,
    grow,
    prepare_for_inference,
)
from tests.modules.helpers import tt
from tests.reference import addends_of, assert_close, doubles, rows_of
from tests.serving.helpers import assert_same_output, in_forms

ROWS, SLOTS, INDEX, WEIGHT = 300, 20, "embedding_bags.t.hot.index", "embedding_bags.t.hot.weight"
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.002}),
    "momentum": (torch.optim.SGD, {"lr": 0.0005, "momentum": 0.8}),
    "adagrad": (torch.optim.Adagrad, {"lr": 0.05, "initial_accumulator_value": 0.5}),
    "adam": (torch.optim.Adam, {"lr": 0.01, "eps": 1e-3}),
    "rmsprop": (torch.optim.RMSprop, {"lr": 0.003, "eps": 1e-2}),
}


def collection(device="cpu", **more):
    torch.manual_seed(0)
    return TTEmbeddingBagCollection([tt("t", ROWS, 16, ["f"], **{"hot_rows": SLOTS, **more})], device=device)


def features(ids, device="cpu"):
    return KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids)).to(device)


def drifting(step):
    """Twelve ids at a time, which move on every third step."""
    return torch.randint(12, (60,), generator=torch.Generator().manual_seed(step)) + 12 * (step // 3)


def keys_of(model):
    return model.state_dict()[INDEX][1 : 1 + SLOTS].cpu().clone()


def trained(device="cpu", **more):
    model = collection(device, **more)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(12):
        optimizer.zero_grad()
        model(features(drifting(step), device)).values().sin().sum().backward()
        optimizer.step()
    assert model.state_dict()[WEIGHT].abs().max() > 0.01
    return model.eval()


def whole(model):
    with torch.no_grad():
        return model(features(torch.arange(ROWS), next(model.parameters()).device)).values()


@pytest.mark.parametrize("ordered", [False, True])
def test_tables_may_move_between_steps(kernel_device, ordered):
    more = {"tt_order": torch.randperm(ROWS)} if ordered else {}
    still = collection(**more).to(kernel_device)
    moved, old = copy.deepcopy(still), []
    table = moved.embedding_bags["t"]
    for model in still, moved:
        apply_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.01})
    for step in range(9):
        for tensor in list(table.parameters()) * (step % 4 == 3):
            old.append(tensor.data)
            tensor.data = tensor.data.clone()
            old[-1].zero_()
        for model in still, moved:
            model(features(drifting(step), kernel_device)).values().sin().sum().backward()
    assert torch.equal(keys_of(moved), keys_of(still))
    assert_close(whole(moved), whole(still))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("how", ["in backward", "outside", "accumulating"])
def test_an_admitted_row_trains_as_a_new_parameter(device, name, how):
    model, (kind, options) = collection(device), OPTIMIZERS[name]
    *cores, weight = exact = doubles(each.cpu() for each in model.parameters())
    reference, optimizer, evictions = kind(exact, **options), kind(model.parameters(), **options), 0
    if how == "in backward":
        apply_in_backward(kind, model.parameters(), options)
    for step in range(60 if how == "accumulating" else 30):
        ids = drifting(step)
        before = keys_of(model)
        out = model(features(ids, device)).values()
        wanted = rows_of(cores, ids) + addends_of(weight, model.state_dict()[INDEX].cpu().clone(), ids)
        assert_close(out, wanted, 1e-4)
        for values in out, wanted:
            values.sin().sum().backward()
        if how != "accumulating" or step % 5 == 4:
            for each in reference, optimizer:
                each.step()
                each.zero_grad()
        taken = keys_of(model) != before
        evictions += int((taken & (before > 0)).sum())
        weight.data[taken] = 0
        for key, value in reference.state[weight].items():
            if value.dim():
                value[taken] = 0.5 if key == "sum" else 0
    assert evictions > 3
    for pair in zip(model.parameters(), exact, strict=True):
        assert_close(*pair, 1e-4)


def test_admitting_changes_no_output(device):
    model = collection(device)
    apply_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    before = whole(model)
    for step in range(5):
        (0 * model(features(drifting(step), device)).values()).sum().backward()
    assert keys_of(model).count_nonzero() == 5
    assert torch.equal(whole(model), before)


@pytest.mark.parametrize("how", ["eval", "no_grad", "inference_mode", "frozen"])
def test_evaluation_changes_nothing(device, how):
    model = trained(device).train(how != "eval").requires_grad_(how != "frozen")
    before = copy.deepcopy(model.state_dict())
    with getattr(torch, how if hasattr(torch, how) else "enable_grad")():
        model(features(torch.full((50,), ROWS - 1), device))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_a_batch_once(reentrant, fused):
    plain, model = collection(), collection()
    scale = torch.ones((), requires_grad=True)
    for own in plain, model:
        optimizer = torch.optim.SGD(own.parameters(), 0.01)
        if fused:
            apply_in_backward(torch.optim.SGD, own.parameters(), {"lr": 0.01})
        for step in range(4):

            def block(by, own=own, step=step):
                return by * own(features(drifting(step))).values()

            out = checkpoint(block, scale, use_reentrant=reentrant) if own is model else block(scale)
            out.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert model.state_dict()[INDEX][0] == 4 * 60
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_compiled_model_trains_and_evaluates_alike():
    eager, model = collection(), collection()
    compiled = torch.compile(lambda batch: model(batch).values(), backend="aot_eager")
    for own, call in (eager, lambda batch: eager(batch).values()), (model, compiled):
        optimizer = torch.optim.Adagrad(own.parameters(), 0.05, initial_accumulator_value=0.1)
        for step in range(30):
            optimizer.zero_grad()
            call(features(drifting(step))).sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    whole_graph = torch.compile(model.eval(), backend="aot_eager", fullgraph=True)
    assert_close(whole(whole_graph), whole(eager.eval()))


def test_sequences_hashed_ids_and_growth():
    configs = [
        TTEmbeddingConfig(ROWS, 16, name, feature_names=["f"], tt_ranks=8, hot_rows=4, tt_hash_ids=name == "raw")
        for name in ("raw", "plain")
    ]
    model, batch = TTEmbeddingCollection(configs), features(torch.tensor([7, 7, 9]))
    apply_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    for _ in range(2):
        sum(each.values().sum() for each in model(batch).values()).backward()
    assert all(table.hot.weight.any() for table in model.embeddings.values())
    before = model.eval()(batch)["f@plain"].values()
    assert torch.equal(grow(model, {"plain": 5 * ROWS})(batch)["f@plain"].values(), before)


def test_the_state_survives_copies_pickles_and_the_meta_device():
    model, file = trained(tt_order=torch.randperm(ROWS)), io.BytesIO()
    torch.save(model, file)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    for assign in False, True:
        copies.append(collection("meta", tt_order=torch.arange(ROWS)))
        (copies[-1] if assign else copies[-1].to_empty(device="cpu")).load_state_dict(model.state_dict(), assign=assign)
    for each in *copies, decompress(copy.deepcopy(model)):
        assert_close(whole(each), whole(model), 1e-6)
    model.reset_parameters()
    assert not model.state_dict()[INDEX].any()
    assert not model.state_dict()[WEIGHT].any()


def test_a_state_that_does_not_fit_is_refused():
    state = trained().state_dict()
    with pytest.raises(ValueError, match=r"saved with .* hot_rows=20 .* the model has .* hot_rows=8"):
        collection(hot_rows=8).load_state_dict(state)
    with pytest.raises(ValueError, match=r"saved with .* hot_rows=20"):
        collection(hot_rows=0).load_state_dict(state)
    with pytest.raises(ValueError, match="belong together"):
        collection().load_state_dict({WEIGHT: state[WEIGHT]}, strict=False)
    state[INDEX][3] = ROWS + 1
    with pytest.raises(ValueError, match=r"hot\.index is damaged"):
        collection().load_state_dict(state)


@pytest.mark.parametrize("count", [-1, ROWS + 1, 2.5])
def test_an_impossible_count_is_refused(count):
    with pytest.raises(ValueError, match="table 't': hot_rows must be an integer from 0 to 300"):
        collection(hot_rows=count)


@pytest.mark.parametrize("form", ["tt", "cached", "dense"])
def test_every_frozen_form_has_the_hot_rows(device, form):
    model = trained(tt_order=torch.randperm(ROWS))
    frozen = in_forms(model, device, [form], cached=torch.arange(0, ROWS, 2).numpy(), keys=["f"])
    assert_same_output(frozen, model, features(torch.arange(ROWS)), device)


def test_a_frozen_model_counts_their_bytes():
    model, batches = trained(), [features(torch.arange(9))]
    held = sum(value.nbytes for key, value in model.state_dict().items() if not key.endswith("definition"))
    served = prepare_for_inference(model, batches, gpu_bytes=1e9, device="cpu")
    table = served.placement.tables["t"]
    assert table.gpu_bytes == held if table.form == "tt" else table.gpu_bytes > held


def stock():
    tables = [EmbeddingBagConfig(rows, 16, name) for name, rows in (("a", 20_000), ("b", 10_000), ("small", 100))]
    return EmbeddingBagCollection(tables)


@pytest.mark.parametrize("orders", [{}, {"b": torch.randperm(10_000)}])
def test_compress_spends_the_share_within_the_size(orders):
    model = compress(stock(), min_rows=1000, max_bytes=200_000, hot_share=0.7, orders=orders, from_weights=False)
    sizes = {key: value.nbytes for key, value in model.state_dict().items() if not key.endswith("definition")}
    free = 200_000 - 100 * 16 * 4 - 20_000 * len(orders)
    assert 190_000 < sum(sizes.values()) <= 200_000
    assert 0.69 * free < sum(size for key, size in sizes.items() if ".hot." in key) <= 0.7 * free
    a, b, _ = model.embedding_bag_configs()
    assert a.hot_rows == b.hot_rows


def test_compress_keeps_the_most_used_rows_exactly():
    dense, counts, errors = stock(), torch.randperm(20_000), {}
    options = {"orders": {"a": torch.randperm(20_000)}, "report": errors.__setitem__, "id_counts": {"a": counts}}
    model = compress(copy.deepcopy(dense), min_rows=1000, ratio=5, hot_share=0.8, **options)
    found, wanted = decompress(model).embedding_bags["a"].weight, dense.embedding_bags["a"].weight
    exact = (found - wanted).norm(dim=1) < 1e-6 * wanted.norm(dim=1)
    assert torch.equal(exact, counts >= 20_000 - model.embedding_bag_configs()[0].hot_rows)
    assert errors["a"] == pytest.approx(((found - wanted).norm() / wanted.norm()).item(), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hot_share": 0.5, "tt_ranks": 8}, "ratio or max_bytes"),
        ({"ratio": 5, "hot_share": 1}, "below 1"),
        ({"ratio": 100, "hot_share": 0.999}, "cannot fit .* hot_share=0.999"),
        ({"tt_ranks": 8, "id_counts": {"a": torch.ones(20_000)}}, "needs hot rows"),
        ({"ratio": 5, "hot_share": 0.5, "id_counts": {"a": torch.ones(7)}}, "20000 counts"),
        ({"ratio": 5, "hot_share": 0.5, "id_counts": {"small": torch.ones(100)}}, r"id_counts has \['small'\]"),
    ],
)
def test_compress_names_a_wrong_argument(options, message):
    with pytest.raises(ValueError, match=message):
        compress(stock(), min_rows=1000, **options)


def test_decompress_states_a_size_that_does_not_fit():
    with pytest.raises(ValueError, match="table 't', decompressed, would take 70,368,744,177,664 bytes"):
        decompress(TTEmbeddingBagCollection([tt("t", 2**40, 16, ["f"], ranks=2)]))
