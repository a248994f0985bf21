import itertools

import pytest
import torch

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingCollection, TTEmbeddingConfig, decompress, load_fbtt
from tests.modules.helpers import tt
from tests.reference import assert_close, rows_of

ROWS, P, Q, RANKS = 55, (3, 4, 5), (2, 3, 2), (1, 6, 10, 1)


def collection(**changes):
    shapes = {"ranks": RANKS[1:3], "tt_p_shapes": P, "tt_q_shapes": Q, **changes}
    return TTEmbeddingBagCollection([tt(name, ROWS, 12, [name], **shapes) for name in "ab"])


def saved(prefix="", tables=(1,), cache=False):
    state = {f"{prefix}tt_cores.{k}": torch.randn(*tables, P[k], RANKS[k] * Q[k] * RANKS[k + 1]) for k in range(3)}
    return state | {
        f"{prefix}hashtbl": torch.tensor([-1, 54, 9, 7]),
        f"{prefix}cache_state": torch.tensor([-1, 2, -1, 0] if cache else [-1] * 4, dtype=torch.int32),
        f"{prefix}cache_weight": torch.randn(3, 12),
    }


def expected(state, prefix="", index=0):
    """The table, one entry at a time, as a product of matrices."""
    cores = [state[f"{prefix}tt_cores.{k}"].view(-1, P[k], RANKS[k], Q[k], RANKS[k + 1])[index] for k in range(3)]
    entries = [
        torch.linalg.multi_dot([core[i, :, j] for core, i, j in zip(cores, row, column, strict=True)])
        for row, column in itertools.product(itertools.product(*map(range, P)), itertools.product(*map(range, Q)))
    ]
    return torch.cat(entries).view(-1, 12)[:ROWS]


def table(target, name):
    return decompress(target).embedding_bags[name].weight


def test_old_and_new_modules_load_from_one_file(tmp_path):
    state, target = saved("emb_l.2.") | saved("emb_l.3.", tables=()), collection()
    torch.save({"state_dict": state, "epoch": 1}, tmp_path / "model.pt")
    assert load_fbtt(tmp_path / "model.pt", target, {"emb_l.2": "b", "emb_l.3": "a"}) == {}
    assert_close(table(target, "b"), expected(state, "emb_l.2."))
    assert_close(table(target, "a"), expected(state, "emb_l.3."))


@pytest.mark.parametrize("choice", ["skip", "refit"])
@pytest.mark.parametrize(("p", "q", "ranks"), [((8, 7), (3, 4), (24,)), ((2, 3, 2, 5), (2, 1, 3, 2), (4, 12, 10))])
def test_two_and_four_cores_load_into_a_sequence_table(p, q, ranks, choice):
    config = TTEmbeddingConfig(ROWS, 12, "a", tt_ranks=ranks, tt_p_shapes=p, tt_q_shapes=q)
    cores, target = [torch.randn(size) for size in config.tt_shape.core_shapes], TTEmbeddingCollection([config])
    state = {key: value for key, value in saved(cache=True).items() if "tt_cores" not in key}
    state |= {f"tt_cores.{k}": core.flatten(1)[None] for k, core in enumerate(cores)}
    ids, rows = load_fbtt(state, target, {"": "a"}, cached_rows=choice)["a"]
    whole = rows_of(cores, torch.arange(ROWS))
    assert_close(
        decompress(target).embeddings["a"].weight, whole.index_copy(0, ids, rows) if choice == "refit" else whole
    )


def test_a_table_batched_module_fills_one_table_for_each_name():
    state, target = saved(tables=(2,)), collection()
    load_fbtt(state, target, {"": ["a", "b"]})
    assert_close(table(target, "b"), expected(state, index=1))


@pytest.mark.parametrize("choice", ["skip", "refit"])
def test_cached_rows_are_handed_back_and_fitted_in_on_request(choice):
    state, target = saved(cache=True), collection()
    ids, rows = load_fbtt(state, target, {"": "a"}, cached_rows=choice)["a"]
    assert ids.tolist() == [54, 7]
    assert torch.equal(rows, state["cache_weight"][[2, 0]])
    whole = expected(state)
    assert_close(table(target, "a"), whole.index_copy(0, ids, rows) if choice == "refit" else whole)


@pytest.mark.parametrize(
    ("state", "name", "message"),
    [
        (saved("y.", cache=True), "b", "table 'b': 2 rows were trained in FBTT's cache"),
        (saved("y.", cache=True) | {"y.cache_weight": None}, "b", "cache_weight do not hold them"),
        (saved("y.", tables=(2,)), "b", "holds 2 tables, but 1 are named"),
        (saved("y.") | {"y.tt_cores.3": torch.ones(2, 2)}, "b", r"saved with tt_p_shapes=\(3, 4, 5, 2\)"),
        (saved("z."), "b", r"no y.tt_cores.0; .* \['x', 'z'\]"),
        (saved("y."), "c", "no TT table 'c'"),
        (saved("y."), "a", "named twice"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(state, name, message):
    target = collection()
    before = table(target, "a")
    with pytest.raises(ValueError, match=message):
        load_fbtt(saved("x.") | state, target, {"x": "a", "y": name})
    assert torch.equal(table(target, "a"), before)


@pytest.mark.parametrize(
    ("changes", "message"), [({"tt_p_shapes": None}, r"tt_p_shapes=\(3, 4, 5\)"), ({"ranks": 8}, r"tt_ranks=\(8, 8\)")]
)
def test_a_config_with_other_shapes_is_refused(changes, message):
    with pytest.raises(ValueError, match=f"table 'a'.* {message}"):
        load_fbtt(saved(), collection(**changes), {"": "a"})


def test_a_file_that_is_cut_short_or_holds_objects_is_refused(tmp_path):
    torch.save(saved(), tmp_path / "cut.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "cut.pt").read_bytes()[:-500])
    torch.save(torch.nn.Linear(1, 1), tmp_path / "module.pt")
    for name in "cut.pt", "module.pt":
        with pytest.raises(ValueError, match=f"{name}: damaged, or holds more than tensors"):
            load_fbtt(tmp_path / name, collection(), {"": "a"})


def test_cached_rows_stay_exact_as_hot_rows():
    state, target = saved(cache=True), collection(hot_rows=2)
    assert load_fbtt(state, target, {"": "a"})["a"].ids.tolist() == [54, 7]
    wanted = expected(state).index_copy(0, torch.tensor([54, 7]), state["cache_weight"][[2, 0]])
    assert_close(table(target, "a"), wanted, 1e-6)
    load_fbtt(state, target, {"": "a"}, cached_rows="skip")
    assert_close(table(target, "a"), expected(state))
    with pytest.raises(ValueError, match="hot_rows=2 or more"):
        load_fbtt(state, collection(hot_rows=1), {"": "a"})
