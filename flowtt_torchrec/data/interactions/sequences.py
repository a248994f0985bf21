"""Each user's items in time order, as the rows that they take in the tables."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from flowtt_torchrec.data.hashing import uniform
from flowtt_torchrec.data.interactions.reader import Interactions
from flowtt_torchrec.tt.ordering import order_from_interactions


@dataclass(frozen=True)
class Sequences:
    """One entry per interaction, a user's entries together. Users and items have the reader's numbers."""

    users: np.ndarray
    items: np.ndarray
    # True for the last entry of each user who has two or more.
    held_out: np.ndarray
    # The table row of each user and of each item.
    user_rows: np.ndarray
    item_rows: np.ndarray

    @classmethod
    def of(cls, log: Interactions, validate: bool = False) -> "Sequences":
        """With `validate`, each user's last item is thrown away, and the one before it is held out."""
        by_time = np.lexsort((log.users,) if log.times is None else (log.times, log.users))
        users, items = log.users[by_time], log.items[by_time]
        # A repeat would put a held-out item into its own history.
        firsts = np.sort(np.unique(users * len(log.item_names) + items, return_index=True)[1])
        users, items = users[firsts], items[firsts]
        if validate:
            kept = ~_last_of_several(users)
            users, items = users[kept], items[kept]
        # Names often follow the time or the category, which would be half an order.
        rows = [np.argsort(uniform(np.arange(len(names)), salt=0)) for names in (log.user_names, log.item_names)]
        return cls(users, items, _last_of_several(users), *rows)

    def ordered(self, row_factors: Callable[[int], Sequence[int] | None]) -> "Sequences":
        """With rows learned from what is not held out. `row_factors` gives those of a table with so many rows.

        A table without row factors is dense, so the plainer and quicker order will do for it.
        """
        users, items = self.users[~self.held_out], self.items[~self.held_out]

        def learn(ids: np.ndarray, contexts: np.ndarray, rows: int) -> np.ndarray:
            factors = row_factors(rows)
            order = order_from_interactions(ids, contexts, rows, tt_p_shapes=factors, refine=bool(factors))
            return order.long().numpy()

        return dataclasses.replace(
            self, user_rows=learn(users, items, len(self.user_rows)), item_rows=learn(items, users, len(self.item_rows))
        )

    def keys(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """One number for each pair of a user and an item."""
        return users * len(self.item_rows) + items  # type: ignore[no-any-return]

    def rows(self) -> np.ndarray:
        """The user's and the item's table row for each entry, by which a checkpoint recognizes its data."""
        return np.column_stack([self.user_rows[self.users], self.item_rows[self.items]])


def _last_of_several(users: np.ndarray) -> np.ndarray:
    same = users[1:] == users[:-1]
    return np.append(~same, True) & np.append(False, same)  # type: ignore[no-any-return]
