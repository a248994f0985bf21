"""The two tasks: their data, models and measures. Ids are shuffled first, as hashed ids are."""

import functools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from benchmarks.accuracy.functions import LogPartition, normalize, sums_and_cosines
from benchmarks.accuracy.optimizer import TableOptimizer
from benchmarks.accuracy.tables import Method, Need
from flowtt_torchrec import order_from_interactions
from flowtt_torchrec.locks import locked


class Retrieval:
    """Recall@20 over all items on LightGCN's split of Gowalla.

    A user is the mean of their items, and the loss a sampled softmax over cosines. `folder` has train.txt, valid.txt
    and test.txt, with a line `user item item ...` for each user. The test trains on the first two.
    """

    name, measure, ratios, rates = "gowalla", "Recall@20", (10.0, 30.0), (0.02, 0.03, 0.05, 0.1)
    has_order = True
    DIM, STD, TEMPERATURE, USERS_A_STEP, NEGATIVES, EPOCHS, TOP = 64, 0.1, 0.08, 1024, 8192, 24, 20

    def __init__(self, folder: Path, validate: bool, device: torch.device, output: Path) -> None:
        train, valid, test = (_read_lists(folder / f"{part}.txt") for part in ("train", "valid", "test"))
        self.user_count, self.item_count = (np.concatenate([train, valid, test], axis=1).max(1) + 1).tolist()
        shuffle = np.random.default_rng(0).permutation(self.item_count)
        known, held_out = (train, valid) if validate else (np.concatenate([train, valid], axis=1), test)
        self.users, self.items, self.wanted_by, self.wanted = (
            torch.from_numpy(part).to(device) for users, items in (known, held_out) for part in (users, shuffle[items])
        )
        self.device = device
        self._order_path = output / f"{self.name}-order-{'validation' if validate else 'test'}.npy"

    @functools.cached_property
    def order(self) -> Tensor:
        """It is learned once, and kept beside the results."""
        with locked(self._order_path.with_suffix(".lock")):
            if not self._order_path.exists():
                np.save(self._order_path, order_from_interactions(self.items, self.users, self.item_count))
        return torch.from_numpy(np.load(self._order_path)).long().to(self.device)

    def needs(self, method: Method, ratio: float) -> list[Need]:
        return [Need(self.item_count, self.DIM, self.STD, ratio, self.order if method.needs_order else None)]

    def train(self, method: Method, tables: nn.ModuleList, rate: float) -> float:
        (table,), device = tables, self.device
        row_of = self.order if method.applies_order else torch.arange(self.item_count, device=device)
        optimizer = TableOptimizer(table, torch.optim.Adam, rate)
        for epoch in range(self.EPOCHS):
            optimizer.set_rate(rate * min(1, 2 * (1 - epoch / self.EPOCHS)))
            places, by_place = torch.randperm(self.user_count, device=device)[self.users].sort()
            sizes = torch.bincount(places // self.USERS_A_STEP).tolist()
            steps = zip(
                row_of[self.items[by_place]].split(sizes), (places % self.USERS_A_STEP).split(sizes), strict=True
            )
            for own, bags in steps:
                drawn = torch.randint(self.item_count, (self.NEGATIVES,), device=device)
                taken, negatives = normalize(table(torch.cat([own, drawn]))).split([len(own), len(drawn)])
                sums, cosines = sums_and_cosines(taken, bags, self.USERS_A_STEP)
                positive = cosines / self.TEMPERATURE
                negative = LogPartition.apply(normalize(sums) / self.TEMPERATURE, negatives)
                (negative.index_select(0, bags) - positive).mean().backward()
                optimizer.step()
        with torch.no_grad():
            return self._recall(normalize(table.eval()(row_of)))

    def _recall(self, rows: Tensor) -> float:
        """Popularity breaks ties, and a user's known items are left out."""
        users = normalize(rows.new_zeros(self.user_count, rows.shape[1]).index_add_(0, self.users, rows[self.items]))
        popularity, tops = 1e-6 * torch.bincount(self.items, minlength=self.item_count).log1p(), []
        for first in range(0, self.user_count, self.USERS_A_STEP):
            scores = torch.addmm(popularity, users[first : first + self.USERS_A_STEP], rows.T)
            own = self.users // self.USERS_A_STEP == first // self.USERS_A_STEP
            scores[self.users[own] - first, self.items[own]] = -torch.inf
            tops.append(scores.topk(self.TOP).indices)
        hits = (torch.cat(tops)[self.wanted_by] == self.wanted[:, None]).any(1).float()
        wanted = torch.bincount(self.wanted_by)
        return (torch.bincount(self.wanted_by, hits) / wanted)[wanted > 0].mean().item()


def _read_lists(path: Path) -> np.ndarray:
    """The users and the items of all pairs."""
    lines = [np.array(line.split(), np.int64) for line in path.read_text().splitlines()]
    return np.concatenate([np.stack([line[:1].repeat(len(line) - 1), line[1:]]) for line in lines], axis=1)


class Stream:
    """Pairwise AUC over the last fifth of one pass through Globo's clicks, in time order.

    A click's score is (user + previous article) . article, against another click of its batch and before the update.
    `folder` has the published CSV files. Validation stops before the last fifth, and scores the one before it.
    """

    name, measure, ratios, rates = "globo", "AUC", (10.0, 30.0, 100.0), (0.1, 0.15, 0.2, 0.3)
    has_order = False
    DIM, STD, BATCH = 32, 0.03, 4096
    COLUMNS = ("user_id", "click_article_id", "click_timestamp")

    def __init__(self, folder: Path, validate: bool, device: torch.device, output: Path) -> None:
        types = dict.fromkeys(self.COLUMNS, pa.int64())
        options = pyarrow.csv.ConvertOptions(include_columns=self.COLUMNS, column_types=types)
        files = [pyarrow.csv.read_csv(path, convert_options=options) for path in sorted(folder.glob("*.csv"))]
        *columns, _ = (column.to_numpy() for column in pa.concat_tables(files).sort_by(self.COLUMNS[-1]).columns)
        rng = np.random.default_rng(0)
        users, items = (rng.permutation(ids.max() + 1)[ids] for ids in columns)
        self.sizes = [int(ids.max()) + 1 for ids in columns]
        by_user, previous = np.argsort(users, kind="stable"), np.full(len(users), -1)
        previous[by_user[1:]] = np.where(np.diff(users[by_user]) == 0, items[by_user[:-1]], -1)
        clicks = torch.from_numpy(np.stack([users, previous, items])[:, previous >= 0]).to(device)
        self.device = device
        fifth = clicks.shape[1] // 5
        self.clicks, self.scored_from = (clicks[:, : 4 * fifth], 3 * fifth) if validate else (clicks, 4 * fifth)

    def needs(self, method: Method, ratio: float) -> list[Need]:
        return [Need(rows, self.DIM, self.STD, ratio) for rows in self.sizes]

    def train(self, method: Method, tables: nn.ModuleList, rate: float) -> float:
        optimizer = TableOptimizer(tables, torch.optim.Adagrad, rate, initial_accumulator_value=0.01)
        won, count = self.clicks.new_zeros(2, dtype=torch.float64)
        for step, (users, previous, clicked) in enumerate(self.clicks.split(self.BATCH, dim=1)):
            other = torch.randperm(len(users), device=users.device)
            context, candidate = tables[1](torch.cat([previous, clicked])).chunk(2)
            margins = ((tables[0](users) + context) * (candidate - candidate.index_select(0, other))).sum(1)
            differs = clicked != clicked[other]
            if step * self.BATCH > self.scored_from:
                won, count = won + (((margins > 0) + 0.5 * (margins == 0)) * differs).sum(), count + differs.sum()
            (softplus(-margins) * differs).sum().backward()
            optimizer.step()
        return float(won / count)
