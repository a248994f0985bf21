import numpy as np
import pyarrow as pa
import pytest
import torch

from flowtt_torchrec.data.interactions.examples import ExampleLoader, Examples
from flowtt_torchrec.data.interactions.reader import Interactions
from flowtt_torchrec.data.interactions.sequences import Sequences
from tests.communities import communities


def sequences(users, items, times=None, validate=False):
    names = pa.array(range(max(users) + 1)), pa.array(range(256))
    return Sequences.of(Interactions(np.array(users), np.array(items), times, *names), validate)


def flat(loader, steps):
    parts = [(b.dense.ravel(), b.sparse.values(), b.sparse.lengths(), b.labels) for b in loader.batches(steps)]
    return torch.cat([part.double() for batch in parts for part in batch])


@pytest.mark.parametrize(("validate", "target", "history"), [(False, 13, [11, 12]), (True, 12, [10, 11])])
def test_the_latest_new_item_is_held_out_after_the_ones_before_it(validate, target, history):
    log = sequences([0, 0, 0, 0, 0, 1], [13, 11, 10, 12, 11, 20], np.array([4, 2, 1, 3, 5, 0]), validate)
    _, sparse, labels = Examples(log, history=2, held_out=True).inputs(np.arange(2), draw=0)
    assert labels.tolist() == [1, 0]
    assert sparse["item"].values().tolist() == log.item_rows[[target, 20]].tolist()
    assert sparse["history"].values().tolist() == log.item_rows[history * 2].tolist()


@pytest.mark.parametrize("validate", [False, True])
def test_other_held_out_items_change_neither_the_order_nor_any_training_batch(validate):
    users, items, _ = communities()
    changed = items.reshape(-1, 8).copy()
    changed[:, -1 - validate :] = np.roll(changed[:, -1 - validate :], 1, axis=0)
    logs = [sequences(users, each, validate=validate).ordered(lambda rows: None) for each in (items, changed.ravel())]
    assert np.array_equal(logs[0].item_rows, logs[1].item_rows)
    assert np.array_equal(logs[0].user_rows, logs[1].user_rows)
    assert torch.equal(*(flat(ExampleLoader(Examples(log, 5, False), 1000, seed=0), range(8)) for log in logs))


def test_negatives_follow_popularity_and_avoid_the_users_own_items():
    # A fifth of the users take items 0 to 2. The rest take 3 or, a third as often, 4, and then 5, which is held out.
    histories = [[0, 1, 2]] * 1000 + [[3, 5]] * 3000 + [[4, 5]] * 1000
    log = sequences([user for user, items in enumerate(histories) for _ in items], np.concatenate(histories))
    rows = Examples(log, 5, False).inputs(np.arange(1, 2000, 2), draw=0)[1]["item"].values()
    shares = np.bincount(np.argsort(log.item_rows)[rows.numpy()], minlength=6) / 1000
    assert shares.tolist() == [0, 0, 0, pytest.approx(0.75, abs=0.04), pytest.approx(0.25, abs=0.04), 0]


def test_ranks_share_out_one_global_batch_and_epochs_differ():
    examples = Examples(sequences(*communities()[:2]), 5, False)

    def items(step, rank=0, size=1):
        (batch,) = ExampleLoader(examples, 1000, rank, size, seed=3).batches(range(step, step + 1))
        return batch.sparse["item"].values()[batch.weights > 0]

    for step in 0, 3, 4:
        assert torch.equal(items(step), torch.cat([items(step, rank, 3) for rank in range(3)]))
    assert len(items(3)) == len(examples) - 3000
    assert not torch.equal(items(0), items(4))
