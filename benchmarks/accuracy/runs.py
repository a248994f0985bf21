"""One training of the comparison. It is unsharded, so that many share a process and their batches."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.accuracy.rivals import Hashed, QuotientRemainder, RivalCollection
from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagConfig
from flowtt_torchrec.data.interactions.reader import read_interactions
from flowtt_torchrec.data.interactions.sequences import Sequences
from flowtt_torchrec.data.loader import ClickBatch
from flowtt_torchrec.dlrm.curves import curves
from flowtt_torchrec.dlrm.interactions import interaction_tables, split_sequences, to_sequences
from flowtt_torchrec.dlrm.model import build_around
from flowtt_torchrec.dlrm.options import INTERACTION_DEFAULTS, Dataset, Embedding, Options
from flowtt_torchrec.dlrm.schedule import rate_factor
from flowtt_torchrec.dlrm.scores import Scores
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.ops.backend import describe

RIVALS = {"hashing": Hashed, "qr": QuotientRemainder}
STEPS_PER_POINT = 20


class Run(NamedTuple):
    """In the order that lets consecutive runs share the most."""

    data: Path
    validate: bool
    ratio: float
    # "ordered", or "" for ids in random order.
    order: str
    seed: int
    method: str
    rate: float
    mlp_rate: float
    # Replaces the `tt_init` of the TT tables.
    init: str | None = None

    @property
    def options(self) -> Options:
        own = {"data": self.data, "validate": self.validate, "tt_ratio": self.ratio, "order": self.order == "ordered"}
        return Options(**INTERACTION_DEFAULTS, **own, dataset=Dataset.amazon, seed=self.seed)


_read = functools.lru_cache(1)(read_interactions)


@functools.lru_cache(2)
def _sequences(options: Options) -> Sequences:
    return to_sequences(_read(options.data), options)


@functools.lru_cache(1)
def _batches(options: Options, device: torch.device) -> tuple[Sequences, list[ClickBatch], list[ClickBatch]]:
    sequences = _sequences(dataclasses.replace(options, seed=0))
    train, validation, test = split_sequences(sequences, options, World(0, 1, 1, device))
    held_out = validation if options.validate else test
    steps = (train, len(train) * options.epochs), (held_out, len(held_out))
    return sequences, *([batch.to(device) for batch in loader.batches(range(count))] for loader, count in steps)


def _collection(run: Run, sequences: Sequences) -> nn.Module:
    """Tables that the trainer would leave dense are dense under every method; the rest get ordered TT's bytes."""
    tables = interaction_tables(
        sequences, dataclasses.replace(run.options, order=run.options.order or run.method != "tt")
    )
    dense = interaction_tables(sequences, dataclasses.replace(run.options, embedding=Embedding.dense))
    if run.method == "tt":
        return TTEmbeddingBagCollection([dataclasses.replace(t, tt_init=run.init) if run.init else t for t in tables])
    if run.method == "dense":
        return TTEmbeddingBagCollection(dense)
    bags = [
        RIVALS[run.method](plain, table.tt_shape.numel)
        if isinstance(table, TTEmbeddingBagConfig)
        else Hashed(plain, plain.num_embeddings * plain.embedding_dim)
        for plain, table in zip(dense, tables, strict=True)
    ]
    return RivalCollection(dense, bags)


def train(run: Run, device: torch.device, folder: Path) -> dict[str, Any]:
    """The results of `run`; its curves go to `folder`."""
    options = run.options
    sequences, batches, held_out = _batches(options, device)
    torch.manual_seed(run.seed)
    model = build_around(_collection(run, sequences), 1, options).to(device)
    bags = model.collection.embedding_bags
    groups = [{"params": [p for name, p in model.named_parameters() if "embedding_bags" not in name]}]
    own_rate = "table_learning_rate" if run.method == "dense" else "tt_learning_rate"
    for table in interaction_tables(sequences, options):
        rate = dataclasses.replace(options, **{own_rate: run.rate}).table_rate
        groups.append(
            {"params": bags[table.name].parameters(), "lr": rate(table.name, run.method != "dense" and _is_tt(table))}
        )
    optimizer = torch.optim.Adagrad(groups, run.mlp_rate, eps=options.eps)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(options, step + 1))
    with curves(folder) as record:
        for step, batch in enumerate(batches, 1):
            loss = model(batch)[0]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if step % STEPS_PER_POINT == 0:
                record(step, {"train/loss": loss.item()})
        with torch.no_grad():
            logits = torch.cat([model(batch)[1][1] for batch in held_out]).cpu()
        scores = Scores.of(logits, torch.cat([batch.labels for batch in held_out]).cpu())
        record(len(batches), {f"{'validation' if run.validate else 'test'}/auc": scores.auc})
    results = {"auc": scores.auc, "bytes": sum(4 * parameter.numel() for parameter in bags.parameters())}
    if run.method == "tt":
        results |= {"backend": describe(device), "trace": _trace(batches, model.collection.embedding_bag_configs()[1])}
    return results


def _is_tt(table: object) -> bool:
    return isinstance(table, TTEmbeddingBagConfig)


def _trace(batches: list[ClickBatch], items: Any) -> dict[str, float] | None:
    """What the item table's lookups in a training batch have in common, on average over the first 20 batches."""
    if not _is_tt(items):
        return None
    lookups = unique = groups = 0
    for batch in batches[:20]:
        ids = torch.cat([batch.sparse[name].values() for name in items.feature_names]).cpu()
        lookups, unique = lookups + len(ids), unique + len(ids.unique())
        groups += len((ids // items.tt_shape.p[2]).unique())
    return {"lookups": lookups / len(batches[:20]), "unique_ratio": unique / lookups, "group_size": unique / groups}
