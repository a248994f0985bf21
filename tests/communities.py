"""Interactions with a known structure: each user takes the items of one community."""

import numpy as np


def communities(count=16, items_each=16, users_each=20, taken=8, seed=0):
    """Users, their items in time order, and each item's community. The ids say nothing about it."""
    random = np.random.default_rng(seed)
    members = random.permutation(count * items_each).reshape(count, items_each)
    users = np.arange(count * users_each)
    items = np.concatenate([random.choice(members[user % count], taken, replace=False) for user in users])
    return users.repeat(taken), items, np.argsort(members.ravel()) // items_each


def write_log(path, users, items):
    rows = (f"u{user},i{item},{1_000_000 + time}\n" for time, (user, item) in enumerate(zip(users, items, strict=True)))
    path.write_text("user_id,item_id,timestamp\n" + "".join(rows))
    return path
