"""Trains every candidate with every seed, and keeps each result in `compare.json` as it comes."""

import dataclasses
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from rich.console import Console
from rich.filesize import decimal

from flowtt_torchrec.dlrm.compare.advice import advise
from flowtt_torchrec.dlrm.compare.candidates import Candidate, Kind, choose_candidates, large_tables
from flowtt_torchrec.dlrm.compare.report import results_table, write_plot
from flowtt_torchrec.dlrm.console import plain_console
from flowtt_torchrec.dlrm.options import Embedding, Options
from flowtt_torchrec.dlrm.run_folder import (
    CHECKPOINTS,
    FORMAT_VERSION,
    check_settings,
    is_requeued,
    owned,
    read_latest,
    refuse_foreign,
    settings_of,
)
from flowtt_torchrec.dlrm.setup import set_up
from flowtt_torchrec.dlrm.trainer import train
from flowtt_torchrec.dlrm.world import World, joined
from flowtt_torchrec.errors import DoesNotFit, InputError
from flowtt_torchrec.modules.config import dense_bytes
from flowtt_torchrec.records import read_record, write_record
from flowtt_torchrec.timing import release_memory

RESULTS, PLOT = "compare.json", "compare.png"
_SECONDS_BETWEEN_REPORTS = 10
# What sets the runs apart, and what a single run may change but a comparison may not.
_VARIED = ("seed", "embedding", "tt_ranks", "tt_ratio", "hot_share", "hashed_rows", "narrow_dim", "min_rows")
_ALSO_FIXED = ("epochs", "limit_val_batches", "limit_test_batches")


def run(
    base: Options,
    given: Collection[str],
    ratios: Sequence[float],
    hot_share: float | None,
    seeds: int,
    tolerance: float,
) -> None:
    world = World.from_environment()
    console = plain_console(quiet=world.rank > 0)
    with owned(base.output, world):
        cache = base.cache or base.output / "prepared"
        setup = set_up(dataclasses.replace(base, cache=cache, embedding=Embedding.dense), world, console)
        base, tables = setup.options, setup.model.collection.embedding_bag_configs()
        settings = settings_of(base, world, setup.fingerprint) | {name: getattr(base, name) for name in _ALSO_FIXED}
        journal = _Journal(base, world, {name: value for name, value in settings.items() if name not in _VARIED})
        candidates = choose_candidates(base, tables, ratios, hot_share, given)
        console.print(f"Dense tables take {decimal(sum(map(dense_bytes, tables)))}.")
        for floor in (candidate for candidate in candidates if candidate.kind == Kind.floor):
            large = ", ".join(table.name for table in large_tables(tables, floor.options.min_rows))
            console.print(f"Large: {large} (from {floor.options.min_rows:,} rows)")
        for candidate in candidates:
            if candidate.obstacle:
                console.print(f"{candidate.label}: {candidate.obstacle}")

        # Seed by seed, so that an interrupted comparison has a first look at every candidate.
        able = [candidate for candidate in candidates if not candidate.obstacle]
        turns = [(candidate, base.seed + offset) for offset in range(seeds) for candidate in able]
        with joined(world):
            world.barrier()
            for number, (candidate, seed) in enumerate(turns, 1):
                if not candidate.obstacle:
                    _take_turn(candidate, seed, journal, world, console, f"[{number}/{len(turns)}] {candidate.label}")

        advice = advise(candidates, tolerance)
        if world.rank == 0 and any(candidate.runs for candidate in candidates):
            write_plot(candidates, advice.choice, base.output / PLOT)
        journal.write(
            obstacles={candidate.key: candidate.obstacle for candidate in candidates if candidate.obstacle},
            recommendation={
                "candidate": advice.choice and advice.choice.key,
                "call": advice.call,
                "reasons": advice.reasons,
            },
        )
    console.print(f"\n{results_table(candidates)}\n\nWrote {base.output / RESULTS} and {base.output / PLOT}\n")
    console.print("\n".join(advice.reasons) + (f"\n\n{advice.call}" if advice.call else ""))


class _Journal:
    """The results so far, by the name of their run's folder, and the runs that have begun."""

    def __init__(self, base: Options, world: World, settings: dict[str, Any]) -> None:
        self._path, self._writes, self._settings = base.output / RESULTS, world.rank == 0, settings
        self._job = world.job
        refuse_foreign(self._path, "runs")
        saved = read_record(self._path, FORMAT_VERSION) if self._path.exists() else {}
        if not saved and (base.output / PLOT).exists():
            refuse_foreign(base.output / PLOT, "runs")
        if base.overwrite and not is_requeued(saved, world.job):
            saved = {}
        if saved:
            refusal = f"{self._path} holds another comparison; pass --overwrite or another --output"
            check_settings(saved["settings"], settings, refusal)
        self.runs: dict[str, dict[str, Any]] = saved.get("runs", {})
        self.begun: set[str] = set(saved.get("begun", ()))

    def write(self, **conclusions: Any) -> None:
        if self._writes:
            record = {"settings": self._settings, "begun": sorted(self.begun), "runs": self.runs}
            write_record(self._path, FORMAT_VERSION, record | self._job.fields() | conclusions)
            if not conclusions:
                self._path.with_name(PLOT).unlink(missing_ok=True)


def _take_turn(candidate: Candidate, seed: int, journal: _Journal, world: World, console: Console, title: str) -> None:
    name, started = f"{candidate.key}-seed{seed}", time.perf_counter()
    if not (is_done := name in journal.runs):
        output = candidate.options.output / "runs" / name
        resume = name in journal.begun
        with owned(output, world):
            if not resume and not candidate.options.overwrite and read_latest(output / CHECKPOINTS):
                raise InputError(
                    f"{output} holds a checkpoint that is not this comparison's: move it, or pass --overwrite or "
                    "another --output"
                )
            journal.begun.add(name)
            journal.write()
            options = dataclasses.replace(
                candidate.options, output=output, seed=seed, resume=resume, overwrite=not resume
            )
            result = _trained(options, world, _throttled(lambda text: console.print(f"{title}, seed {seed}: {text}")))
        journal.begun.remove(name)
        if isinstance(result, str):
            candidate.obstacle = result
            console.print(f"{title}: {result}")
            return
        if options.narrow_dim:
            # FBGEMM pads the rows to four columns, but the model reads only those that count.
            result["bytes"] = candidate.planned_bytes
        journal.runs[name] = result
        journal.write()
    candidate.runs.append(journal.runs[name])
    if journal.runs[name]["bytes"] != candidate.bytes:
        console.print(
            f"{title}, seed {seed}: its tables are not the size of the first seed's, which began under other "
            "defaults. Pass --overwrite to train all seeds alike."
        )
    when = "from an earlier run" if is_done else f"in {time.perf_counter() - started:.0f} s"
    console.print(f"{title}, seed {seed}: AUC {journal.runs[name]['auc']:.4f}, {when}")


def _trained(options: Options, world: World, on_step: Callable[[str], None]) -> dict[str, Any] | str:
    """The run's figures, or why there are none."""
    release_memory()
    try:
        metrics = train(options, world, plain_console(quiet=True), on_step, keep_model=False)
    except DoesNotFit as error:
        return f"left out: {error.summary}"
    except torch.OutOfMemoryError:
        # One rank cannot tell the others, which wait for it in a collective.
        if world.size > 1:
            raise
        return "left out: it does not fit in the GPU's memory"
    part = "validation" if "validation_auc" in metrics else "test"
    if metrics[f"{part}_auc"] is None:
        raise InputError(f"all {part} rows have the same label, so there is no AUC to compare")
    recall = f"recall@{options.recall_at}"
    recalls = {recall: metrics[f"{part}_{recall}"]} if options.recall_at else {}
    return recalls | {
        "auc": metrics[f"{part}_auc"],
        "logloss": metrics[f"{part}_logloss"],
        "bytes": metrics["embedding_bytes"],
        "dense_bytes": metrics["dense_embedding_bytes"],
        "samples_per_second": metrics["samples_per_second"],
    }


def _throttled(show: Callable[[str], None]) -> Callable[[str], None]:
    last = time.monotonic()

    def report(text: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_REPORTS:
            last = time.monotonic()
            show(text)

    return report
