"""Training and evaluation steps as CUDA graphs where that is possible."""

import itertools
import math
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.keyed import CombinedOptimizer
from torchrec.streamable import Pipelineable

from flowtt_torchrec.data.feed import feed
from flowtt_torchrec.distributed.checkpoint.optimizer_state import find_slots
from flowtt_torchrec.distributed.checkpoint.save_load import local_parts, values_to_save
from flowtt_torchrec.distributed.graphed.pipeline import StockPipelineWarning, TrainPipelineGraphed
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.dlrm.schedule import rate_factor
from flowtt_torchrec.dlrm.scores import Scores
from flowtt_torchrec.dlrm.splits import AnyLoader
from flowtt_torchrec.dlrm.stopping import Stop
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.errors import InputError

_ADVICE = "Lower --learning-rate or --tt-learning-rate"


class Stepper:
    """Each call leaves the pipeline empty, so that a save or an evaluation can follow."""

    def __init__(
        self, model: DistributedModelParallel, optimizer: CombinedOptimizer, options: Options, world: World
    ) -> None:
        self.model, self.optimizer, self._options, self._world = model, optimizer, options, world
        with warnings.catch_warnings():
            if world.device.type == "cpu" or world.rank > 0:
                warnings.simplefilter("ignore", StockPipelineWarning)
            self._pipeline = TrainPipelineGraphed(model, optimizer, world.device)
        self._rates = [(group, group["lr"]) for group in optimizer.param_groups]
        self.stop, self.is_first = Stop(world), world.rank == 0
        self._timings: list[tuple[int, float]] = []

    @property
    def samples_per_second(self) -> float | None:
        """Over the calls to `train` but the first, which compiles kernels, unless that was the only one."""
        timings = self._timings[1:] or self._timings
        return sum(rows for rows, _ in timings) / sum(seconds for _, seconds in timings) if timings else None

    def train(self, loader: AnyLoader, steps: range) -> tuple[float, int]:
        """Take `steps`, or fewer if asked to stop. Returns their mean loss, and the step that comes next."""
        started = time.perf_counter()
        self.model.train()
        total, done = torch.zeros((), device=self._world.device), steps.start
        self._set_rates(done + 1)
        for loss, *_ in self._results(loader, steps):
            total += loss
            done += 1
            if self._options.print_lr and self.is_first:
                print(
                    f"step {done}: learning rate {self._options.learning_rate * rate_factor(self._options, done):.6g}"
                )
            self._set_rates(done + 1)
        dist.all_reduce(total)
        rows = sum(map(loader.rows_in, range(steps.start, done)))
        loss = _finite(total.item() / self._world.size * loader.global_batch_size / rows)
        self._timings.append((rows, time.perf_counter() - started))
        return loss, done

    @torch.no_grad()
    def evaluate(self, loader: AnyLoader) -> Scores | None:
        """None if asked to stop."""
        self.model.eval()
        own = torch.cat([torch.stack(result[1:]) for result in self._results(loader, range(len(loader)))], dim=1)
        if self.stop.agreed:
            return None
        parts = [torch.empty_like(own) for _ in range(self._world.size)]
        dist.all_gather(parts, own)
        logits, labels, weights = torch.cat([part.cpu() for part in parts], dim=1)
        scores = Scores.of(logits[weights > 0], labels[weights > 0])
        _finite(scores.logloss)
        return scores

    @torch.no_grad()
    def refuse_diverged(self, loader: AnyLoader, step: int) -> None:
        """Raise on every rank unless the model is fit to be saved after `step` steps.

        A step's loss is from before its update, and weights can be finite and still overflow. So this looks at all
        that a checkpoint holds, and takes the loss of the last batch again.
        """
        self.model.eval()
        loss, *_ = self._pipeline.progress(self._batches(loader, range(step - 1, step)))
        values = values_to_save(self.model, find_slots(self.model, [self.optimizer]))
        # Unlike `isfinite`, this takes no memory of a table's size.
        extremes = [loss]
        for value in values.values():
            for part in local_parts(value):
                if isinstance(part, torch.Tensor) and part.is_floating_point() and part.numel():
                    extremes += part.aminmax()
        flaws = (~torch.stack([each.float().to(self._world.device) for each in extremes]).isfinite()).sum()
        dist.all_reduce(flaws)
        if flaws.item():
            raise InputError(f"training diverged in step {step:,}, which is not saved. {_ADVICE}")

    def finish(self) -> None:
        """Take the model out of the pipeline, in evaluation mode, so that its parts can be called directly."""
        self.model.eval()
        self._pipeline.detach()

    def _set_rates(self, step: int) -> None:
        factor = rate_factor(self._options, step)
        for group, rate in self._rates:
            group["lr"] = rate * factor

    def _results(self, loader: AnyLoader, steps: range) -> Iterator[Any]:
        """The model's output for each batch. After a signal, only the batches already in the pipeline follow."""
        batches = itertools.takewhile(lambda _: not self.stop.agreed, self._batches(loader, steps))
        for _ in steps:
            try:
                yield self._pipeline.progress(batches)
            except StopIteration:
                return
            self.stop.poll()

    def _batches(self, loader: AnyLoader, steps: range) -> Iterator[Pipelineable]:
        return feed(loader, steps, self._world.device)


def _finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise InputError(f"training diverged: the loss is {loss}. {_ADVICE}")
    return loss
