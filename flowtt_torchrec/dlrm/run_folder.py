"""A run's `--output`: who owns it, what it says of the run before, and which flags a resumed run takes from it."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from flowtt_torchrec.dlrm.options import Options, flag, idle_flags
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record

FORMAT_VERSION = 1
CHECKPOINTS, LATEST, METRICS, _LOCK = "checkpoints", "latest.json", "metrics.json", ".flowtt-owner"
STEP_NAME = re.compile(r"step-\d+(\.\d+)?")
# These change neither the model nor the rows of a step, so a resumed run may change them.
_FREE_OPTIONS = {
    "output", "resume", "overwrite", "checkpoint_every", "background_saves", "cache", "epochs", "batch_size",
    "test_batch_size", "limit_val_batches", "limit_test_batches", "validation_freq_within_epoch", "allow_tf32",
    "print_lr", "print_sharding_plan", "pin_memory", "mmap_mode", "shuffle_batches",
}  # fmt: skip


@contextlib.contextmanager
def owned(output: Path, world: World) -> Iterator[None]:
    """Keep other jobs out of `output`. The system frees the lock when the first rank ends, however it does."""
    with contextlib.ExitStack() as stack:
        refusal = None
        try:
            if world.rank == 0:
                output.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(output / _LOCK, timeout=0))
        except Timeout:
            refusal = f"another job is using {output}: wait for it to end, or choose another --output"
        except OSError as error:
            refusal = f"--output {output} cannot be used: {error}"
        if refusal := world.exchange("owner", refusal)[0]:
            raise InputError(refusal)
        yield


def refuse_foreign(path: Path, key: str) -> None:
    """Raise if the result file `path` is there, but is not one of ours, which all have `key`."""
    with contextlib.suppress(InputError):
        if not path.exists() or key in read_record(path, FORMAT_VERSION):
            return
    raise InputError(f"{path} was not written by flowtt, and would be replaced: move it, or choose another --output")


def read_latest(folder: Path) -> dict[str, Any] | None:
    """The record of the complete checkpoint in the `checkpoints` folder `folder`, if there is one."""
    if not (folder / LATEST).is_file():
        return None
    record = read_record(folder / LATEST, FORMAT_VERSION)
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
        if (before := saved.get(name, value)) != value:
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


def job_names() -> list[str]:
    """What the schedulers call this job. A requeued one keeps its names."""
    names = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "TORCHX_JOB_ID")
    return [f"{name}={os.environ[name]}" for name in names if os.environ.get(name, "none") != "none"]


def is_requeued(record: dict[str, Any]) -> bool:
    """Whether a scheduler has started this job again, and `record` is not known to be another job's."""
    restarted = any(os.environ.get(f"{name}_RESTART_COUNT", "0") != "0" for name in ("SLURM", "TORCHELASTIC"))
    return restarted and (not record.get("job") or not set(record["job"]).isdisjoint(job_names()))


def resumed_flags(flags: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """`flags`, with the checkpoint's settings in place of those that were not `given`, if the run is to resume.

    A job that its scheduler has started again resumes whatever its flags say, unless the checkpoint is another job's.
    """
    latest = read_latest(folder := Path(flags["output"], CHECKPOINTS))
    if latest is None:
        return flags
    if not flags["resume"]:
        if not is_requeued(latest):
            return flags
        flags = flags | {"resume": True, "overwrite": False}
        if not latest.get("job"):  # It may be an earlier job's, so every setting has to match as it stands.
            return flags
    stored = stored_settings(latest["settings"], folder)
    stored["data"] = latest.get("data") and Path(latest["data"])
    stored["epochs"] = max(latest.get("epochs", 1), flags["epochs"])
    stored["validation_fraction"] = stored.get("validation_fraction") or None
    if "batch_size" in given:
        del stored["global_batch_size"]
    return flags | {name: value for name, value in stored.items() if name not in given}
