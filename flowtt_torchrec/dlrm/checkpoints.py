"""A run's checkpoints: `step-<n>` folders, and `latest.json`, which names the one that is complete.

A step is removed only once a later one is complete, so a job killed at any moment leaves a whole checkpoint.
`written.json` lists a folder before it is made, and no other is ever deleted or written to.
A step of a run on users and items also holds the table row of each name. Who took which item stays outside it.
"""

import contextlib
import itertools
import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from flowtt_torchrec.conversion.compress import compress
from flowtt_torchrec.data.interactions.prepare import FILES, Prepared
from flowtt_torchrec.distributed.checkpoint import load_checkpoint, save_checkpoint
from flowtt_torchrec.distributed.checkpoint.index import INDEX_FILE
from flowtt_torchrec.distributed.checkpoint.ranks import gather, on_every_rank
from flowtt_torchrec.distributed.checkpoint.writer import SAVED_FILE
from flowtt_torchrec.dlrm.histories import Histories
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.dlrm.run_folder import (
    CHECKPOINTS,
    FORMAT_VERSION,
    LATEST,
    METRICS,
    WRITTEN,
    check_settings,
    read_latest,
    read_written,
)
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import write_record

LOG_FOLDER = "interactions"
# Earlier releases gave the files of every save the same names.
_SAVED_FILE = re.compile(rf"{SAVED_FILE.pattern}|__\d+_0\.distcp|{re.escape(INDEX_FILE)}\.tmp")


class Checkpoints:
    def __init__(
        self, options: Options, world: World, settings: dict[str, Any], extra: dict[str, Any], log: Prepared | None
    ) -> None:
        """Find the step to start from. This comes before the ranks join, so all see the folder as it was.

        `extra` and the names of `log` are saved beside the step and the `settings`, for `flowtt predict`.
        """
        self._options = options
        self._world = world
        self._settings = settings
        self._extra = extra
        self._log = log
        self._folder = options.output / CHECKPOINTS
        self._saving: Future[None] | None = None
        # The latest step that was saved or resumed, and the record of the one that is resumed.
        self.step = 0
        self._resumed: dict[str, Any] | None = None
        # The content of `written.json`.
        self._written = read_written(self._folder)
        self._histories = Histories(options.output, is_claimed=self._written.get("histories", False))
        if log is not None and options.checkpoint_every:
            self._histories.refuse_foreign()
        latest = read_latest(self._folder)
        if latest is not None:
            self._written["folders"] = sorted({*self._written["folders"], latest["folder"]})
        if latest is None or options.overwrite:
            return
        if not options.resume:
            raise InputError(
                f"{options.output} holds an earlier run's checkpoint: pass --resume, --overwrite or another --output"
            )
        check_settings(latest["settings"], settings, f"cannot resume from {self._folder}")
        self.step = latest["step"]
        self._resumed = latest

    def build_saved_tables(self, model: nn.Module) -> None:
        """Give the unsharded `model` of a resumed run the tables of its checkpoint."""
        if self._resumed:
            try:
                compress(model, like=self._folder / self._resumed["folder"])
            except (OSError, ValueError) as error:
                raise InputError(f"cannot resume: {error}") from error

    def restore(self, model: nn.Module, optimizer: Optimizer, last_step: int) -> None:
        """Load the checkpoint of `step`, and clear away the results and the folders that this run outdates."""
        steps = gather(self.step, None)
        if len(set(steps)) > 1:
            raise InputError(f"the ranks do not see the same {self._folder}: they would start after the steps {steps}")
        if self._resumed:
            try:
                load_checkpoint(self._folder / self._resumed["folder"], model, optimizer)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot resume: {error}") from error
        self._world.barrier()
        with on_every_rank(None):
            if self._world.rank == 0:
                if self.step < last_step:
                    (self._options.output / METRICS).unlink(missing_ok=True)
                if self._resumed:
                    self._add_log(self._resumed["folder"])
                    # The checkpoint is now this job's, which may be restarted before it saves one itself.
                    self._make_latest(self._resumed | self._world.job.fields())
                else:
                    self._keep_only(None)

    def save(self, step: int, model: nn.Module, optimizer: Optimizer, background: bool = False) -> None:
        self.wait()
        data = self._options.data and str(self._options.data.absolute())
        run = {"epochs": self._options.epochs, "data": data} | self._world.job.fields()
        name = None
        with on_every_rank(None):
            if self._world.rank == 0:
                name = self._begin(step, run)
        name = gather(name, None)[0]
        record = {"step": step, "settings": self._settings}
        writing = save_checkpoint(
            self._folder / name, model, optimizer, extra=record | self._extra, background=background
        )

        def finish() -> None:
            if writing:
                writing.result()
            if self._world.rank == 0:
                self._make_latest(record | run | {"folder": name})

        pool = ThreadPoolExecutor(1)
        self._saving = pool.submit(finish)
        pool.shutdown(wait=False)
        self.step = step
        if not background:
            self.wait()

    def wait(self) -> None:
        """Finish the save that is under way, and raise its error on every rank."""
        saving = self._saving
        self._saving = None
        if saving:
            with on_every_rank(None):
                saving.result()

    def discard(self) -> None:
        if self._world.rank == 0:
            self._keep_only(None)

    def _begin(self, step: int, run: dict[str, Any]) -> str:
        """Claim a folder for `step`, under another name if its own is taken."""
        names = itertools.chain([f"step-{step}"], (f"step-{step}.{number}" for number in itertools.count(1)))
        name = next(name for name in names if not os.path.lexists(self._folder / name))
        self._note_written(folders=[*self._written["folders"], name], run=run)
        self._add_log(name)
        return name

    def _add_log(self, name: str) -> None:
        """Store what scoring with the step `name` needs of the log."""
        if self._log is None:
            return
        self._histories.refuse_foreign()
        self._note_written(histories=True)
        self._histories.keep(self._log)
        folder = self._folder / name / LOG_FOLDER
        if not Prepared.has_names(folder):
            self._log.write_names(folder)

    def _make_latest(self, record: dict[str, Any]) -> None:
        write_record(self._folder / LATEST, FORMAT_VERSION, record)
        self._keep_only(record["folder"])

    def _keep_only(self, kept: str | None) -> None:
        names = self._written["folders"]
        if not names:
            return
        self._note_written()
        if kept is None:
            (self._folder / LATEST).unlink(missing_ok=True)
        for name in names:
            if name != kept:
                _remove_step(self._folder / name)
        if kept is None:
            self._histories.remove()
            self._written.pop("histories", None)
        self._note_written(folders=[name for name in names if name == kept])

    def _note_written(self, **changes: Any) -> None:
        self._folder.mkdir(exist_ok=True)
        write_record(self._folder / WRITTEN, FORMAT_VERSION, self._written | changes)
        self._written |= changes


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
        latest = read_latest(folder)
        if latest is not None:
            return folder / str(latest["folder"])
    if not path.is_dir():
        raise InputError(f"{path}: " + ("a checkpoint is a folder" if path.exists() else "no such folder"))
    raise InputError(
        f"{path} holds no complete checkpoint. Give the --output of a run that saved one, its checkpoints folder, "
        f"or a step folder with its hidden {INDEX_FILE} file"
    )
