"""A run's checkpoints: `step-<n>` folders, and `latest.json`, which names the one that is complete.

`latest.json` is replaced atomically after a save, so a job killed at any moment leaves a whole checkpoint.
`written.json` lists a folder before it is made, and no other is ever deleted or written to.
A step of a run on users and items also holds the prepared log, and with it the table row of each name.
"""

import contextlib
import itertools
import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from flowtt_torchrec.conversion.compress import compress
from flowtt_torchrec.data.interactions.prepare import FILES, MANIFEST, Prepared
from flowtt_torchrec.distributed.checkpoint import load_checkpoint, save_checkpoint
from flowtt_torchrec.distributed.checkpoint.index import INDEX_FILE
from flowtt_torchrec.distributed.checkpoint.ranks import gather, on_every_rank
from flowtt_torchrec.distributed.checkpoint.writer import SAVED_FILE
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.dlrm.run_folder import (
    CHECKPOINTS,
    FORMAT_VERSION,
    LATEST,
    METRICS,
    STEP_NAME,
    check_settings,
    job_names,
    read_latest,
)
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record, write_record

WRITTEN, LOG_FOLDER = "written.json", "interactions"
# Earlier releases gave the files of every save the same names.
_SAVED_FILE = re.compile(rf"{SAVED_FILE.pattern}|__\d+_0\.distcp|{re.escape(INDEX_FILE)}\.tmp")


class Checkpoints:
    def __init__(
        self, options: Options, world: World, settings: dict[str, Any], extra: dict[str, Any], log: Prepared | None
    ) -> None:
        """Find the step to start from. This comes before the ranks join, so all see the folder as it was.

        `extra` and `log` are saved beside the step and the `settings`, for `flowtt predict`.
        """
        self._options, self._world, self._settings, self._extra, self._log = options, world, settings, extra, log
        self._folder = options.output / CHECKPOINTS
        self._saving: Future[None] | None = None
        self.step, self._name = 0, None
        latest = read_latest(self._folder)
        self._written = self._read_written() | ({latest["folder"]} if latest else set())
        if latest is None or options.overwrite:
            return
        if not options.resume:
            raise InputError(
                f"{options.output} holds an earlier run's checkpoint: pass --resume, --overwrite or another --output"
            )
        check_settings(latest["settings"], settings, f"cannot resume from {self._folder}")
        self.step, self._name = latest["step"], latest["folder"]

    def build_saved_tables(self, model: nn.Module) -> None:
        """Give the unsharded `model` of a resumed run the tables of its checkpoint."""
        if self._name:
            try:
                compress(model, like=self._folder / self._name)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot resume: {error}") from error

    def restore(self, model: nn.Module, optimizer: Optimizer, last_step: int) -> None:
        """Load the checkpoint of `step`, and clear away the results and the folders that this run outdates."""
        if self._name:
            try:
                load_checkpoint(self._folder / self._name, model, optimizer)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot resume: {error}") from error
        self._world.barrier()
        with on_every_rank(None):
            if self._world.rank == 0:
                if self.step < last_step:
                    (self._options.output / METRICS).unlink(missing_ok=True)
                if self._name:
                    self._add_log(self._name)
                self._keep_only(self._name)

    def save(self, step: int, model: nn.Module, optimizer: Optimizer, background: bool = False) -> None:
        self.wait()
        name = None
        with on_every_rank(None):
            if self._world.rank == 0:
                name = self._begin(step)
        name = gather(name, None)[0]
        record = {"step": step, "settings": self._settings}
        writing = save_checkpoint(
            self._folder / name, model, optimizer, extra=record | self._extra, background=background
        )

        def finish() -> None:
            if writing:
                writing.result()
            if self._world.rank == 0:
                data = self._options.data and str(self._options.data.absolute())
                more = {"folder": name, "epochs": self._options.epochs, "data": data, "job": job_names()}
                write_record(self._folder / LATEST, FORMAT_VERSION, record | more)
                self._keep_only(name)

        pool = ThreadPoolExecutor(1)
        self.step, self._saving = step, pool.submit(finish)
        pool.shutdown(wait=False)
        if not background:
            self.wait()

    def wait(self) -> None:
        """Finish the save that is under way, and raise its error on every rank."""
        saving, self._saving = self._saving, None
        if saving:
            with on_every_rank(None):
                saving.result()

    def discard(self) -> None:
        if self._world.rank == 0:
            self._keep_only(None)

    def _begin(self, step: int) -> str:
        """Claim a folder for `step`, under another name if its own is taken."""
        names = itertools.chain([f"step-{step}"], (f"step-{step}.{number}" for number in itertools.count(1)))
        name = next(name for name in names if not (path := self._folder / name).exists() and not path.is_symlink())
        self._note_written(self._written | {name})
        self._add_log(name)
        return name

    def _add_log(self, name: str) -> None:
        folder = self._folder / name / LOG_FOLDER
        if self._log is not None and not (folder / MANIFEST).exists():
            self._log.write(folder)

    def _keep_only(self, kept: str | None) -> None:
        if not self._written:
            return
        self._note_written(self._written)
        if kept is None:
            (self._folder / LATEST).unlink(missing_ok=True)
        for name in self._written - {kept}:
            _remove_step(self._folder / name)
        self._note_written({kept} if kept else set())

    def _read_written(self) -> set[str]:
        if not (path := self._folder / WRITTEN).exists():
            return set()
        names = read_record(path, FORMAT_VERSION).get("folders")
        if not isinstance(names, list) or not all(STEP_NAME.fullmatch(str(name)) for name in names):
            raise InputError(f"{path}: damaged, or not written by flowtt train")
        return set(names)

    def _note_written(self, names: set[str]) -> None:
        self._folder.mkdir(exist_ok=True)
        write_record(self._folder / WRITTEN, FORMAT_VERSION, {"folders": sorted(names)})
        self._written = names


def _remove_step(folder: Path) -> None:
    """Remove what a save wrote. Whatever else has been put there stays, and so does a folder that has been moved."""
    if folder.is_symlink():
        return
    saved = [path for path in folder.glob("*") if _SAVED_FILE.fullmatch(path.name)]
    for path in (folder / INDEX_FILE, *saved, *(folder / LOG_FOLDER / name for name in FILES)):
        path.unlink(missing_ok=True)
    for path in folder / LOG_FOLDER, folder:
        with contextlib.suppress(OSError):
            path.rmdir()


def find_step(path: Path) -> Path:
    """The complete step's folder, given itself, the `checkpoints` folder or the run's."""
    if (path / INDEX_FILE).is_file():
        return path
    for folder in (path, path / CHECKPOINTS):
        if latest := read_latest(folder):
            return folder / str(latest["folder"])
    if not path.is_dir():
        raise InputError(f"{path}: " + ("a checkpoint is a folder" if path.exists() else "no such folder"))
    raise InputError(
        f"{path} holds no complete checkpoint. Give the --output of a run that saved one, its checkpoints folder, "
        f"or a step folder with its hidden {INDEX_FILE} file"
    )
