"""A run's `--output`: who owns it, what it says of the run before, and which flags a resumed run takes from it."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from flowtt_torchrec.distributed.checkpoint.folder import Folder
from flowtt_torchrec.distributed.checkpoint.reader import Reader
from flowtt_torchrec.distributed.checkpoint.save_load import read_header
from flowtt_torchrec.dlrm.job import Job
from flowtt_torchrec.dlrm.options import Options, flag, idle_flags
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.locks import LockIsHeld, locked
from flowtt_torchrec.records import read_record

FORMAT_VERSION = 1
CHECKPOINTS = "checkpoints"
LATEST = "latest.json"
WRITTEN = "written.json"
METRICS = "metrics.json"
_LOCK = ".flowtt-owner"
# How long a restarted job waits for its earlier ranks, which may still be saving.
_HANDOVER_SECONDS = 600
STEP_NAME = re.compile(r"step-\d+(\.\d+)?")
# These change neither the model nor the rows of a step, so a resumed run may change them.
_FREE_OPTIONS = {
    "output", "resume", "overwrite", "checkpoint_every", "background_saves", "cache", "epochs", "batch_size",
    "test_batch_size", "limit_val_batches", "limit_test_batches", "validation_freq_within_epoch", "allow_tf32",
    "print_lr", "print_sharding_plan", "pin_memory", "mmap_mode", "shuffle_batches", "recall_at",
}  # fmt: skip


@contextlib.contextmanager
def owned(output: Path, world: World) -> Iterator[None]:
    """Keep other jobs out of `output`. It is free again when the first rank ends, however it does."""
    with contextlib.ExitStack() as stack:
        refusal = None
        try:
            if world.rank == 0:
                output.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(output / _LOCK, _patience(output, world.job)))
        except LockIsHeld:
            refusal = f"another job is using {output}: wait for it to end, or choose another --output"
        except OSError as error:
            refusal = f"--output {output} cannot be used: {error}"
        refusal = world.exchange(refusal)[0]
        if refusal:
            raise InputError(refusal)
        yield


def _patience(output: Path, job: Job) -> float:
    """The seconds for which `job` waits for `output`."""
    with contextlib.suppress(InputError):
        if is_requeued(read_latest(output / CHECKPOINTS) or {}, job):
            return _HANDOVER_SECONDS
    return 0


def refuse_foreign(path: Path, key: str) -> None:
    """Raise if the result file `path` is there, but is not one of ours, which all have `key`."""
    with contextlib.suppress(InputError):
        if not path.exists() or key in read_record(path, FORMAT_VERSION):
            return
    raise InputError(f"{path} was not written by flowtt, and would be replaced: move it, or choose another --output")


def read_latest(folder: Path) -> dict[str, Any] | None:
    """The record of the newest complete checkpoint in the `checkpoints` folder `folder`, if there is one.

    That is the one in `latest.json`, unless a job was killed before it could name its last, or that file is lost.
    """
    latest = _read_named_latest(folder)
    written = read_written(folder)
    for name in sorted(written["folders"], key=_step_of, reverse=True):
        if latest and _step_of(name) <= latest["step"]:
            break
        # A save that was cut short has no header to read.
        with contextlib.suppress(InputError), Reader(Folder(folder / name)) as reader:
            extra = read_header(reader)["extra"]
            run = (latest or {}) | written.get("run", {})
            return run | {"step": extra["step"], "settings": extra["settings"], "folder": name}
    return latest


def read_written(folder: Path) -> dict[str, Any]:
    """The record of what runs have written: their step `folders`, and whose `run` these are."""
    record = _read_if_there(folder / WRITTEN)
    if record is None:
        return {"folders": []}
    names = record.get("folders")
    if not isinstance(names, list) or not all(STEP_NAME.fullmatch(str(name)) for name in names):
        raise InputError(f"{folder / WRITTEN}: damaged, or not written by flowtt train")
    return record


def _read_if_there(path: Path) -> dict[str, Any] | None:
    """Unlike `Path.exists`, this takes no other error for a missing file."""
    try:
        return read_record(path, FORMAT_VERSION)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _step_of(name: str) -> int:
    return int(name.removeprefix("step-").partition(".")[0])


def _read_named_latest(folder: Path) -> dict[str, Any] | None:
    record = _read_if_there(folder / LATEST)
    if record is None:
        return None
    name = record.setdefault("folder", f"step-{record.get('step')}")
    if not (isinstance(record.get("step"), int) and isinstance(record.get("settings"), dict)):
        raise InputError(f"{folder / LATEST}: damaged, or not written by flowtt train")
    if not STEP_NAME.fullmatch(str(name)) or name.split(".")[0] != f"step-{record['step']}":
        raise InputError(f"{folder / LATEST}: damaged: step {record['step']} cannot be in {name}")
    return record


def settings_of(options: Options, world: World, fingerprint: str) -> dict[str, Any]:
    """All that a resumed run must have in common with the saved one, as JSON holds it."""
    settings = {name: value for name, value in vars(options).items() if name not in _FREE_OPTIONS} | {
        "data": fingerprint,
        "global_batch_size": options.rows_per_step(world.size),
        "validation_fraction": options.validation_share,
    }
    return json.loads(json.dumps(settings))  # type: ignore[no-any-return]


def check_settings(saved: dict[str, Any], settings: dict[str, Any], refusal: str) -> None:
    saved = stored_settings(saved, refusal)
    for name, value in settings.items():
        before = saved.get(name, value)
        # The columns may be named in another way: the fingerprint tells whether they are the same.
        if before != value and name != "columns":
            raise InputError(f"{refusal}: {flag(name)} was {before} and is now {value}")


def stored_settings(saved: dict[str, Any], where: object) -> dict[str, Any]:
    """The `saved` settings that bind a later run. The others are left to its own defaults, which may have changed."""
    # The first release had no hot rows.
    settings = {"hot_share": 0} | saved
    # Stored runs may have this flag. Their checkpoints hold the shapes and the id order that it chose.
    settings.pop("tt_shape", None)
    unknown = sorted(settings.keys() - {field.name for field in fields(Options)})
    if unknown:
        raise InputError(f"{where}: it was trained with {flag(unknown[0])}, which this release does not have")
    idle = idle_flags(settings)
    return {name: value for name, value in settings.items() if name not in idle}


def resumed_record(options: Options) -> dict[str, Any] | None:
    """The record of the checkpoint that a run goes on from; None if it starts from the beginning."""
    if not options.resume:
        return None
    return read_latest(options.output / CHECKPOINTS)


def is_requeued(record: dict[str, Any], job: Job | None = None) -> bool:
    """Whether a scheduler has started `job` again, and `record` is not known to be another job's.

    By default, the job is taken as this rank sees it.
    """
    job = job or Job.here()
    if job.shares_an_agent_with(record):
        return True
    return job.is_restarted and (not record.get("job") or not set(record["job"]).isdisjoint(job.names))


def resumed_flags(flags: dict[str, Any], given: Collection[str], job: Job) -> dict[str, Any]:
    """`flags`, with the checkpoint's settings in place of those that were not `given`, if the run is to resume.

    A job that its scheduler has started again resumes whatever its flags say, unless the checkpoint is another job's.
    """
    folder = Path(flags["output"], CHECKPOINTS)
    latest = read_latest(folder)
    if latest is None:
        return flags
    if not flags["resume"]:
        if not is_requeued(latest, job):
            return flags
        flags = flags | {"resume": True, "overwrite": False}
        if not latest.get("job") and not job.shares_an_agent_with(latest):
            # It may be an earlier job's, so every setting has to match as it stands.
            return flags
    stored = stored_settings(latest["settings"], folder)
    stored["data"] = latest.get("data") and Path(latest["data"])
    stored["epochs"] = max(latest.get("epochs", 1), flags["epochs"])
    stored["validation_fraction"] = stored.get("validation_fraction") or None
    if "batch_size" in given:
        del stored["global_batch_size"]
    return flags | {name: value for name, value in stored.items() if name not in given}
