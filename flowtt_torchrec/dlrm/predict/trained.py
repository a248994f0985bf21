"""Rebuilds a trained model from its checkpoint alone: unsharded, on the CPU, with no process group."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from flowtt_torchrec.conversion.compress import compress
from flowtt_torchrec.data.criteo import DENSE_NAMES
from flowtt_torchrec.data.interactions.prepare import Prepared
from flowtt_torchrec.data.tabular import Reading
from flowtt_torchrec.distributed.checkpoint.folder import Folder
from flowtt_torchrec.distributed.checkpoint.reader import Reader
from flowtt_torchrec.distributed.checkpoint.save_load import load_checkpoint, read_header
from flowtt_torchrec.dlrm.interactions import interaction_tables
from flowtt_torchrec.dlrm.model import ClickModel, build_around, click_tables
from flowtt_torchrec.dlrm.options import Dataset, Options, stored_reader_version
from flowtt_torchrec.dlrm.run_folder import stored_settings
from flowtt_torchrec.dlrm.table import Scaling
from flowtt_torchrec.dlrm.trained_log import find_trained_log, has_names, histories_of, rebuild_log
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection

# The first two are not recorded as they were given. The tables' shapes come from the checkpoint, not from the others.
_UNUSED_SETTINGS = ("data", "validation_fraction", "tt_ranks", "tt_ratio", "hot_share")


@dataclass(frozen=True)
class Trained:
    model: ClickModel
    # The run's flags, but for those on how tables are stored.
    options: Options
    # That of the training data.
    fingerprint: str
    # How many of its test rows the run was to score; None if the checkpoint does not say.
    test_rows: int | None
    # Each is None for the other kinds of data.
    log: Prepared | None
    scaling: Scaling | None


def load_trained(step: Path, cache: Path, log_file: Path | None = None, log_columns: str | None = None) -> Trained:
    """A run's prepared log is looked for in `cache` too. Failing that, it is rebuilt from `log_file`, if given."""
    reader = Reader(Folder(step))
    record = read_header(reader)["extra"]
    if not isinstance(record, dict) or not isinstance(record.get("settings"), dict) or "data" not in record["settings"]:
        raise InputError(f"{step} was not saved by flowtt train, so it does not record its model")
    options, fingerprint = _options(record["settings"], step), record["settings"]["data"]
    scaling = Scaling(**record["scaling"]) if options.dataset == Dataset.table else None
    if not options.has_interactions:
        log, tables, dense_features = None, click_tables(options), scaling.width if scaling else len(DENSE_NAMES)
    else:
        log = _find_log(step, cache, fingerprint, options, log_file, log_columns)
        tables, dense_features = interaction_tables(log.sequences, options), 1
    model = build_around(TTEmbeddingBagCollection(tables, device=torch.device("meta")), dense_features, options)
    compress(model, like=step)
    model.collection.to_empty(device="cpu")
    load_checkpoint(step, model, optimizer_state=False)
    return Trained(model.eval(), options, fingerprint, record.get("test_rows"), log, scaling)


def _options(settings: dict[str, Any], step: Path) -> Options:
    used = {name: value for name, value in stored_settings(settings, step).items() if name not in _UNUSED_SETTINGS}
    used["reader_version"] = stored_reader_version(settings)
    return Options(**used)


def _find_log(
    step: Path, cache: Path, fingerprint: str, options: Options, log_file: Path | None, log_columns: str | None
) -> Prepared:
    found = find_trained_log(step, cache, fingerprint)
    if found is not None:
        return found[0]
    if has_names(step) and log_file is not None:
        reading = Reading(log_columns or options.columns, options.reading.version)
        return rebuild_log(log_file, reading, options.validate, step, fingerprint)
    if has_names(step):
        raise InputError(
            f"scoring needs the users' histories, which a step folder does not hold, and {histories_of(step)} has none "
            "that match it. Give the run's histories folder as --cache, or its training log as --log"
        )
    raise InputError(
        f"{step} does not hold the names of its users and items, and {cache} has no prepared log that matches it. "
        "Give the run's prepared folder as --cache, or repeat its flowtt train command with --resume, which adds them"
    )
