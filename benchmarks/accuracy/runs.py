"""One training of the comparison. It is unsharded, so that many share a process and their batches."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torchrec import EmbeddingBagConfig

from benchmarks.accuracy.rivals import Hashed, QuotientRemainder, RivalCollection
from benchmarks.accuracy.settings import Settings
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
from flowtt_torchrec.modules.config import stock_fields
from flowtt_torchrec.ops.lookup import describe_backend
from flowtt_torchrec.tt.shape import MAX_RANK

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
    settings: Settings

    @property
    def options(self) -> Options:
        own = {"data": self.data, "validate": self.validate, "tt_ratio": self.ratio, "order": self.order == "ordered"}
        return Options(**INTERACTION_DEFAULTS, **own, dataset=Dataset.amazon, seed=self.seed)


_read = functools.lru_cache(1)(read_interactions)


@functools.lru_cache(2)
def _sequences(options: Options) -> Sequences:
    return to_sequences(_read(options.data), options)


@functools.lru_cache(1)
def _batches(
    options: Options, one_user_row: bool, device: torch.device
) -> tuple[Sequences, list[ClickBatch], list[ClickBatch]]:
    sequences = _sequences(dataclasses.replace(options, seed=0, epochs=INTERACTION_DEFAULTS["epochs"]))
    fed = dataclasses.replace(sequences, user_rows=np.zeros_like(sequences.user_rows)) if one_user_row else sequences
    train, validation, test = split_sequences(fed, options, World(0, 1, 1, device))
    held_out = validation if options.validate else test
    steps = (train, len(train) * options.epochs), (held_out, len(held_out))
    return sequences, *([batch.to(device) for batch in loader.batches(range(count))] for loader, count in steps)


def _has_one_user_row(run: Run) -> bool:
    """Only where the trainer would compress both tables."""
    sequences = _sequences(dataclasses.replace(run.options, seed=0))
    return run.settings.one_user_row and all(map(_is_tt, interaction_tables(sequences, run.options)))


def _scaled(table: EmbeddingBagConfig, scale: float) -> EmbeddingBagConfig:
    spread = scale * table.weight_init_max
    return dataclasses.replace(table, weight_init_min=-spread, weight_init_max=spread, init_fn=None)


def _tables(run: Run, sequences: Sequences, options: Options) -> list[EmbeddingBagConfig]:
    """The trainer's tables under `options`, changed as the run's settings say."""
    users, items = interaction_tables(sequences, options)
    users, items = _scaled(users, run.settings.user_scale), _scaled(items, run.settings.item_scale)
    if not _has_one_user_row(run):
        return [users, items]
    if _is_tt(items):
        floats = users.tt_shape.numel + items.tt_shape.numel - users.embedding_dim
        wider = (
            dataclasses.replace(items, tt_ranks=(rank, items.tt_shape.ranks[1])) for rank in range(MAX_RANK, 0, -1)
        )
        items = next(table for table in wider if table.tt_shape.numel <= floats)
    return [EmbeddingBagConfig(**stock_fields(users) | {"num_embeddings": 1}), items]


def _collection(run: Run, sequences: Sequences) -> nn.Module:
    """Tables that TT leaves dense are dense under every method; the rest get ordered TT's bytes."""
    settings = run.settings
    tables = _tables(run, sequences, dataclasses.replace(run.options, order=run.options.order or run.method != "tt"))
    dense = _tables(run, sequences, dataclasses.replace(run.options, embedding=Embedding.dense))
    if run.method == "tt":
        return TTEmbeddingBagCollection(
            [dataclasses.replace(t, tt_init=settings.init) if settings.init and _is_tt(t) else t for t in tables]
        )
    if run.method == "dense":
        return TTEmbeddingBagCollection(dense)
    bags = [
        RIVALS[run.method](plain, table.tt_shape.numel, settings)
        if _is_tt(table)
        else Hashed(plain, plain.num_embeddings * plain.embedding_dim, Settings(settings.rate))
        for plain, table in zip(dense, tables, strict=True)
    ]
    return RivalCollection(dense, bags)


def train(run: Run, device: torch.device, folder: Path) -> dict[str, Any]:
    """The results of `run`; its curves go to `folder`."""
    settings = run.settings
    options = dataclasses.replace(run.options, epochs=settings.epochs)
    sequences, batches, held_out = _batches(options, _has_one_user_row(run), device)
    torch.manual_seed(run.seed)
    model = build_around(_collection(run, sequences), 1, options).to(device)
    bags = model.collection.embedding_bags
    groups = [{"params": [p for name, p in model.named_parameters() if "embedding_bags" not in name]}]
    own_rate = "table_learning_rate" if run.method == "dense" else "tt_learning_rate"
    for table in interaction_tables(sequences, options):
        rate = dataclasses.replace(
            options, user_rate_factor=settings.user_rate_factor, **{own_rate: settings.rate}
        ).table_rate
        groups.append(
            {"params": bags[table.name].parameters(), "lr": rate(table.name, run.method != "dense" and _is_tt(table))}
        )
    optimizer = torch.optim.Adagrad(groups, settings.mlp_rate, eps=options.eps)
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
    size = sum(4 * parameter.numel() for parameter in bags.parameters())
    results = {"auc": scores.auc, "bytes": size, "one_user_row": _has_one_user_row(run)}
    if run.method == "tt":
        results |= {
            "backend": describe_backend(device),
            "trace": _trace(batches, model.collection.embedding_bag_configs()[1]),
        }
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
