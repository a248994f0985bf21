"""Finds the log that a stored run was trained on, or rebuilds it with the table rows that the run gave its names."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from flowtt_torchrec.data import version_1
from flowtt_torchrec.data.interactions.prepare import HISTORIES, MANIFEST, NAME_FILES, Prepared, prepare
from flowtt_torchrec.data.interactions.reader import read_interactions
from flowtt_torchrec.data.interactions.sequences import Sequences
from flowtt_torchrec.data.tabular import Reading
from flowtt_torchrec.dlrm.checkpoints import LOG_FOLDER
from flowtt_torchrec.dlrm.fingerprint import Fingerprint
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.errors import InputError


def resumed_log(
    options: Options, data: Path, cache: Path, trained: tuple[Prepared, Path] | None, step: Path, fingerprint: str
) -> tuple[Prepared, Path]:
    """A resumed run learns no order, since other defaults or another CPU would give its ids other rows."""

    def read(reading: Reading) -> tuple[Prepared, Path]:
        settings = {"validate": options.validate}
        return prepare(data, reading, cache, settings, lambda log: Sequences.of(log, options.validate), is_new=False)

    for reading in _possible_readings(options.reading):
        with contextlib.suppress(InputError):
            given, folder = read(reading)
            if trained is not None and _have_same_interactions(trained[0], given):
                return trained
            if trained is None:
                rebuilt = _with_trained_rows(given, step, fingerprint)
                if rebuilt is not None:
                    return rebuilt, folder
    # It cannot be read, or its fingerprint is not the checkpoint's. Either way the run is refused.
    return read(options.reading)


def rebuild_log(data: Path, reading: Reading, validate: bool, step: Path, fingerprint: str) -> Prepared:
    """The log that the checkpoint `step` was trained on, from its file `data` and the names in `step`."""
    for given in _possible_logs(data, reading, validate):
        rebuilt = _with_trained_rows(given, step, fingerprint)
        if rebuilt is not None:
            return rebuilt
    raise InputError(f"{data} is not the run's training log")


def check_training_log(data: Path, reading: Reading, validate: bool, trained: Prepared) -> None:
    if not any(_have_same_interactions(trained, given) for given in _possible_logs(data, reading, validate)):
        raise InputError(f"{data} is not the run's training log. Leave --data out: --test-rows does not need it")


def _possible_logs(data: Path, reading: Reading, validate: bool) -> Iterator[Prepared]:
    """`data` in each possible reading that it allows. If `reading` itself fails, its error comes after them."""
    failure = None
    for each in _possible_readings(reading):
        try:
            log = read_interactions(data, each.columns, version=each.version, is_new=False)
        except InputError as error:
            if each == reading:
                failure = error
        else:
            yield Prepared(Sequences.of(log, validate), log.user_names, log.item_names)
    if failure is not None:
        raise failure


def has_names(step: Path) -> bool:
    return all((step / LOG_FOLDER / name).is_file() for name in NAME_FILES)


def find_trained_log(step: Path, cache: Path, fingerprint: str) -> tuple[Prepared, Path] | None:
    """The log that the checkpoint `step` was trained on and its folder: in `step`, in its run, or else in `cache`."""
    own = step / LOG_FOLDER
    if (own / MANIFEST).exists():
        log = Prepared.read(own)
        if Fingerprint.of(log.sequences.rows()) != fingerprint:
            raise InputError(f"{own} belongs to another run than the weights beside it")
        return log, own
    for folder in (histories_of(step), cache, *sorted(cache.glob("interactions-*"))):
        try:
            log = Prepared.read(folder)
        except InputError:
            continue
        if Fingerprint.of(log.sequences.rows()) != fingerprint:
            continue
        # Another log can have the same rows under other names.
        if not has_names(step) or log.with_rows_of(own) is not None:
            return log, folder
    return None


def histories_of(step: Path) -> Path:
    """Where the run that saved the checkpoint `step` keeps its prepared log."""
    return step.resolve().parent.parent / HISTORIES


def _possible_readings(reading: Reading) -> list[Reading]:
    """How a stored run may have read its log. Version 1 of the reader chose a layout by itself, and left no record."""
    if reading.version > 1 or reading.columns is not None:
        return [reading]
    return [reading, *(dataclasses.replace(reading, columns=layout) for layout in version_1.LOG_LAYOUTS)]


def _with_trained_rows(given: Prepared, step: Path, fingerprint: str) -> Prepared | None:
    """`given` with the table rows that `step` has for its names, if it is the log that `step` was trained on."""
    log = given.with_rows_of(step / LOG_FOLDER)
    if log is None or Fingerprint.of(log.sequences.rows()) != fingerprint:
        return None
    return log


def _have_same_interactions(first: Prepared, second: Prepared) -> bool:
    return (
        np.array_equal(first.sequences.users, second.sequences.users)
        and np.array_equal(first.sequences.items, second.sequences.items)
        and first.user_names == second.user_names
        and first.item_names == second.item_names
    )
