"""A run's checkpoints: `step-<n>` folders, and `latest.json`, which names the one that is complete.

`latest.json` is replaced atomically after a save, so a job killed at any moment leaves a whole checkpoint.
A step of a run on users and items also holds the prepared log, and with it the table row of each name.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from flowtt_torchrec.data.interactions.prepare import MANIFEST, Prepared
from flowtt_torchrec.distributed.checkpoint import load_checkpoint, save_checkpoint
from flowtt_torchrec.distributed.checkpoint.folder import INDEX_FILE
from flowtt_torchrec.dlrm.fingerprint import Fingerprint
from flowtt_torchrec.dlrm.options import Options, flag
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record, write_record

FORMAT_VERSION = 1
LATEST, LOG_FOLDER = "latest.json", "interactions"
# These change neither the model nor the rows of a step, so a resumed run may change them.
_FREE_OPTIONS = {
    "output", "resume", "overwrite", "checkpoint_every", "cache", "epochs", "batch_size", "test_batch_size",
    "limit_val_batches", "limit_test_batches", "validation_freq_within_epoch", "allow_tf32", "print_lr",
    "print_sharding_plan", "pin_memory", "mmap_mode", "shuffle_batches",
}  # fmt: skip


class Checkpoints:
    def __init__(
        self,
        options: Options,
        world: World,
        rows: np.ndarray,
        test_rows: int | None = None,
        log: Prepared | None = None,
    ) -> None:
        """Find the step to start from. This comes before the ranks join, so all see the folder as it was.

        `test_rows`, the number of rows behind the run's final figures, and `log` are saved for `flowtt predict`.
        """
        self._test_rows, self._log = test_rows, log
        self._folder, self._rank = options.output / "checkpoints", world.rank
        self._latest = self._folder / LATEST
        self._settings = _settings(options, world, rows)
        self._gpus = [world.device.index] if world.device.type == "cuda" else None
        self.step = 0
        if not self._latest.exists() or options.overwrite:
            return
        if not options.resume:
            raise InputError(
                f"{options.output} holds an earlier run's checkpoint: pass --resume, --overwrite or another --output"
            )
        saved = read_record(self._latest, FORMAT_VERSION)
        for name, value in self._settings.items():
            if (before := saved["settings"].get(name, value)) != value:
                raise InputError(f"cannot resume from {self._folder}: {flag(name)} was {before} and is now {value}")
        self.step = saved["step"]

    def restore(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Load the checkpoint of `step`; at step 0, clear away what an earlier run left."""
        if self.step:
            try:
                load_checkpoint(self._path(self.step), model, optimizer)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot resume from {self._path(self.step)}: {error}") from error
            self._add_log(self.step)
        elif self._rank == 0:
            self._latest.unlink(missing_ok=True)
        self._remove_others()
        dist.barrier(device_ids=self._gpus)

    def save(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        record = {"step": step, "settings": self._settings}
        self._add_log(step)
        save_checkpoint(self._path(step), model, optimizer, extra=record | {"test_rows": self._test_rows})
        self.step = step
        if self._rank == 0:
            write_record(self._latest, FORMAT_VERSION, record)
        self._remove_others()

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def _add_log(self, step: int) -> None:
        folder = self._path(step) / LOG_FOLDER
        if self._rank == 0 and self._log is not None and not (folder / MANIFEST).exists():
            self._log.write(folder)

    def _remove_others(self) -> None:
        if self._rank == 0:
            for path in self._folder.glob("step-*"):
                if path != self._path(self.step) and path.name.removeprefix("step-").isdecimal():
                    shutil.rmtree(path)


def find_step(path: Path) -> Path:
    """The complete step's folder, given itself, the `checkpoints` folder or the run's."""
    if (path / INDEX_FILE).is_file():
        return path
    for folder in (path, path / "checkpoints"):
        if (folder / LATEST).is_file():
            return folder / f"step-{read_record(folder / LATEST, FORMAT_VERSION).get('step')}"
    if not path.is_dir():
        raise InputError(f"{path}: " + ("a checkpoint is a folder" if path.exists() else "no such folder"))
    raise InputError(
        f"{path} holds no complete checkpoint. Give the --output of a run that saved one, its checkpoints folder, "
        f"or a step folder with its hidden {INDEX_FILE} file"
    )


def _settings(options: Options, world: World, rows: np.ndarray) -> dict[str, Any]:
    """All that a resumed run must have in common with the saved one, as JSON holds it."""
    settings = {name: value for name, value in vars(options).items() if name not in _FREE_OPTIONS} | {
        "data": Fingerprint.of(rows),
        "global_batch_size": options.rows_per_step(world.size),
        "validation_fraction": options.validation_share,
    }
    return json.loads(json.dumps(settings))
