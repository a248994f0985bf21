from functools import partial

import numpy as np
import pytest
import torch

from flowtt_torchrec import order_from_interactions, order_from_table
from flowtt_torchrec.tt import ordering
from tests.communities import communities

P = (8, 2, 16)


def purity(order, community):
    """The share of ids whose prefix group is mostly of their own community."""
    groups = community[np.argsort(order.numpy())].reshape(-1, P[2])
    return np.mean([np.bincount(group).max() for group in groups]) / P[2]


def is_permutation(order, rows):
    return order.dtype == torch.int32 and order.sort().values.tolist() == list(range(rows))


@pytest.mark.parametrize("refine", [False, True])
def test_items_of_the_same_users_share_a_prefix(refine):
    users, items, community = communities()
    assert purity(torch.arange(256), community) < 0.3
    assert purity(order_from_interactions(items, users, 256, tt_p_shapes=P, refine=refine), community) > 0.95


def test_refining_tells_many_small_communities_apart_and_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(ordering, "PROGRESS_SECONDS", 0)
    users, items, community = communities(count=512)
    contexts, ids = np.concatenate([users, users[::4]]), np.concatenate([items, np.roll(items[::4], 4321)])
    learn = partial(order_from_interactions, ids, contexts, 8192, tt_p_shapes=(16, 32, 16))
    plain = purity(learn(refine=False), community)
    refined = purity(learn(), community)
    assert refined > max(plain + 0.1, 0.9)
    assert "Ordering ids: 100%" in capsys.readouterr().err


def test_close_rows_of_a_table_share_a_prefix():
    community = communities()[2]
    weight = torch.randn(16, 8)[community] + 0.01 * torch.randn(256, 8)
    assert purity(order_from_table(weight.requires_grad_().half(), tt_p_shapes=P), community) > 0.95


def test_group_size_stands_for_its_row_factors():
    users, items, _ = communities()
    weight = torch.randn(256, 8)
    for learn in partial(order_from_interactions, items, users, 256), partial(order_from_table, weight):
        assert torch.equal(learn(group_size=16), learn(tt_p_shapes=P))
        assert torch.equal(learn(group_size=16), learn())
        assert not torch.equal(learn(group_size=16), learn(group_size=7))
        with pytest.raises(ValueError, match="only one of tt_p_shapes and group_size"):
            learn(group_size=16, tt_p_shapes=P)


def test_many_tiny_islands_do_not_hide_the_communities():
    users, items, community = communities()
    islands = np.arange(256 * 3)
    ids, contexts = np.concatenate([items, 256 + islands]), np.concatenate([users, 1000 + islands])
    groups = order_from_interactions(ids, contexts, 1024, tt_p_shapes=(8, 8, 16))[:256].numpy() // 16
    assert np.mean([len(set(groups[community == each])) for each in range(16)]) < 3


def test_unseen_ids_come_last():
    users, items, _ = communities()
    order = order_from_interactions(torch.from_numpy(items * 2), torch.from_numpy(users), 512)
    assert is_permutation(order, 512)
    assert order[1::2].tolist() == list(range(256, 512))


def test_contexts_may_be_any_integers_and_a_seed_fixes_the_result():
    users, items, _ = communities()
    assert torch.equal(
        order_from_interactions(items, users, 256), order_from_interactions(items, users * 2**40 - 7, 256)
    )


@pytest.mark.parametrize(("ids", "contexts", "rows"), [([0], [5], 1), ([2, 2], [0, 1], 9), (range(50), [0] * 50, 50)])
def test_interactions_without_structure_still_give_a_permutation(ids, contexts, rows):
    assert is_permutation(order_from_interactions(list(ids), contexts, rows), rows)
    assert is_permutation(order_from_interactions(list(ids), contexts, rows, refine=False), rows)
    assert is_permutation(order_from_table(torch.zeros(rows, 4)), rows)


@pytest.mark.parametrize(
    ("ids", "contexts", "message"),
    [
        ([0, 9], [0, 0], "id 9 is out of range"),
        ([-1], [0], "id -1 is out of range"),
        ([0.5], [0], "ids must be 1-D integers"),
        ([0, 1], [0], "2 ids and 1 contexts"),
        ([], [], "0 ids"),
    ],
)
def test_bad_interactions_are_named(ids, contexts, message):
    with pytest.raises(ValueError, match=message):
        order_from_interactions(ids, contexts, 9)


def test_a_diverged_table_is_refused():
    with pytest.raises(ValueError, match="row 1 of the table is not finite"):
        order_from_table(torch.tensor([[0.0], [torch.nan]]))
