"""`TrainPipelineGraphed`."""

import inspect
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torchrec.distributed import TrainPipelineSparseDist

from flowtt_torchrec.distributed.graphed.batches import Queue
from flowtt_torchrec.distributed.graphed.device import NotCapturable
from flowtt_torchrec.distributed.graphed.steps import Steps


class StockPipelineWarning(RuntimeWarning):
    """`TrainPipelineGraphed` cannot capture the step."""


class TrainPipelineGraphed(TrainPipelineSparseDist):
    """Takes the place of `TrainPipelineSparseDist`, and replays each step as a CUDA graph.

    A replay does not run the model's Python again. The graph holds the forward pass, the backward pass, the updates of
    the tables and the all-reduces. `optimizer` is called as usual, so any scheduler works. Where a step cannot be
    captured, this is the stock pipeline, and warns once with the reason.

    Args:
        model: a `DistributedModelParallel`, whose forward takes a batch and returns the loss and an output.
        args, kwargs: the stock pipeline's further options. Any but their defaults make this the stock pipeline.

    Attributes:
        reason: why it runs the stock pipeline, or None.
        replays: the steps so far that were replays.
        captures: the graphs that it has made so far.

    Example::

        pipeline = TrainPipelineGraphed(model, optimizer, device)
        for _ in range(steps):
            output = pipeline.progress(batches)
    """

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, device: torch.device, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(model, optimizer, device, *args, **kwargs)
        self.reason: str | None = None
        self.replays = 0
        self.captures = 0
        self._trained = model
        self._stepped_by = optimizer
        self._on = device
        # The batches that had been read when graphs were given up, and the iterators of the job and the stock pipeline.
        self._left_over: Iterator[Any] = iter(())
        self._sources: tuple[Any, Any] = None, None
        self._steps: Steps | None = None
        try:
            _refuse_options(args, kwargs)
            self._steps = Steps(model, device)
        except NotCapturable as error:
            self._give_up(str(error))
        else:
            self._queue = Queue(device)

    def progress(self, dataloader_iter: Iterator[Any]) -> Any:
        """Take one step, or in evaluation mode one forward pass, and return the model's output, which stays valid.

        Raises:
            StopIteration: once all batches have had their step.
        """
        steps = self._steps
        if steps is None:
            return super().progress(self._after_left_over(dataloader_iter))
        staged = self._queue.present(dataloader_iter)
        trains = self._trained.training
        if trains:
            self._stepped_by.zero_grad()
        try:
            steps.choose(staged)
        except NotCapturable as error:
            self._left_over = iter(self._queue.hand_over())
            self._give_up(str(error))
            return self.progress(dataloader_iter)
        output = steps.take(staged)
        if trains:
            self._stepped_by.step()
        self.replays = steps.replays
        self.captures = steps.captures
        self._queue.end_step()
        self._queue.read(dataloader_iter)
        return output

    def reset(self) -> None:
        """Drop the batches that have been read ahead."""
        super().reset()
        self._left_over = iter(())
        self._sources = None, None
        if self._steps is not None:
            self._queue.hand_over()

    def attach(self, model: nn.Module | None = None, *args: Any, **kwargs: Any) -> None:
        if self._steps is not None and model is not None and model is not self._trained:
            self._left_over = iter(self._queue.hand_over())
            self._give_up("another model was attached")
        super().attach(model, *args, **kwargs)

    def _give_up(self, reason: str) -> None:
        self._steps = None
        self.reason = reason
        message = f"TrainPipelineGraphed runs TorchRec's stock pipeline, without CUDA graphs, because {reason}"
        warnings.warn(message, StockPipelineWarning, stacklevel=3)

    def _after_left_over(self, source: Iterator[Any]) -> Iterator[Any]:
        """The stock pipeline tells iterators apart by their identity, so each of the job's gets one of its own."""
        if source is not self._sources[0]:
            self._sources = source, itertools.chain(self._left_over, iter(lambda: next(source, None), None))
        return self._sources[1]  # type: ignore[no-any-return]


def _refuse_options(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    signature = inspect.signature(TrainPipelineSparseDist)
    given = signature.bind(None, None, None, *args, **kwargs).arguments
    for name, value in list(given.items())[3:]:
        if value != signature.parameters[name].default:
            raise NotCapturable(f"it was given the option {name}")
