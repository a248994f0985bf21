"""A run's checkpoints: `step-<n>` folders, and `latest.json`, which names the one that is complete.

`latest.json` is replaced atomically after a save, so a job killed at any moment leaves a whole checkpoint.
"""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from flowtt_torchrec.distributed.checkpoint import load_checkpoint, save_checkpoint
from flowtt_torchrec.dlrm.options import Options, flag
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record, write_record

FORMAT_VERSION = 1
# These change neither the model nor the rows of a step, so a resumed run may change them.
_FREE_OPTIONS = {
    "output", "resume", "overwrite", "checkpoint_every", "cache", "epochs", "batch_size", "test_batch_size",
    "limit_val_batches", "limit_test_batches", "validation_freq_within_epoch", "allow_tf32", "print_lr",
    "print_sharding_plan", "pin_memory", "mmap_mode", "shuffle_batches",
}  # fmt: skip
# The data is recognized by its length and this many evenly spaced rows, wherever it has moved.
_FINGERPRINT_ROWS = 1000


class Checkpoints:
    def __init__(self, options: Options, world: World, rows: np.ndarray) -> None:
        """Find the step to start from. This comes before the ranks join, so all see the folder as it was."""
        self._folder, self._rank = options.output / "checkpoints", world.rank
        self._latest = self._folder / "latest.json"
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
        elif self._rank == 0:
            self._latest.unlink(missing_ok=True)
        self._remove_others()
        dist.barrier(device_ids=self._gpus)

    def save(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        record = {"step": step, "settings": self._settings}
        save_checkpoint(self._path(step), model, optimizer, extra=record)
        self.step = step
        if self._rank == 0:
            write_record(self._latest, FORMAT_VERSION, record)
        self._remove_others()

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def _remove_others(self) -> None:
        if self._rank == 0:
            for path in self._folder.glob("step-*"):
                if path != self._path(self.step) and path.name.removeprefix("step-").isdecimal():
                    shutil.rmtree(path)


def _settings(options: Options, world: World, rows: np.ndarray) -> dict[str, Any]:
    """All that a resumed run must have in common with the saved one, as JSON holds it."""
    sample = rows[:: -(-len(rows) // _FINGERPRINT_ROWS)]
    settings = {name: value for name, value in vars(options).items() if name not in _FREE_OPTIONS} | {
        "data": f"{len(rows)} rows with fingerprint {hashlib.sha256(sample.tobytes()).hexdigest()[:16]}",
        "global_batch_size": options.rows_per_step(world.size),
        "validation_fraction": options.validation_share,
    }
    return json.loads(json.dumps(settings))
