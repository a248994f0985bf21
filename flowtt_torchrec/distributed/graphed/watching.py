"""Watches an ordinary forward call, to learn what a graph of it would have to do, and whether one could."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.graphed.batches import Staged, with_features
from flowtt_torchrec.distributed.graphed.job import Job
from flowtt_torchrec.distributed.graphed.lookups import Collection
from flowtt_torchrec.distributed.graphed.trees import put_together

_WAITING_TAGS = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


class Call(NamedTuple):
    """The model calls `collection` with the features at `input_index` among its batch's."""

    collection: Collection
    input_index: int


@contextlib.contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, earlier in own.items():
            vars(module)["forward"] = earlier
            if earlier is None:
                del vars(module)["forward"]


class Watcher(internals.DispatchMode):
    """Sees every operator of the model's forward call, apart from those of its collections and of DDP.

    Attributes:
        refusal: the first thing seen that a graph could not repeat, or None.
    """

    def __init__(self, job: Job, staged: Staged, device: torch.device) -> None:
        super().__init__()
        self._job = job
        self._staged = staged
        self._device = device
        self._features = list(map(internals.WatchedFeatures.of, staged.features))
        self._is_in_collection = False
        self.calls: list[Call] = []
        self.refusal: str | None = None

    def forward(self) -> Any:
        """The model's result for the batch."""
        module = self._job.model.module
        forwards = {
            each.module: functools.partial(self._call, each, each.module.forward) for each in self._job.collections
        }
        forwards[module] = functools.partial(self._watch, module.forward)
        batch = put_together(self._staged.structure, with_features(self._staged.leaves, self._features))
        with replaced_forwards(forwards):
            result = self._job.model(batch)
        if any(features.was_read for features in self._features):
            self._refuse("the model reads its sparse features outside a sharded collection")
        return result

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if not self._is_in_collection:
            self._inspect(operator, args, kwargs, result)
        return result

    def _watch(self, forward: Callable[..., Any], batch: Any) -> Any:
        with self:
            return forward(batch)

    def _call(self, collection: Collection, forward: Callable[..., Any], features: Any) -> Any:
        index = next((index for index, own in enumerate(self._features) if own is features), None)
        if index is None:
            self._refuse("a collection gets features that the model has made, not the batch's own")
        elif Call(collection, index) in self.calls:
            self._refuse("a collection is called twice with the same features")
        else:
            self.calls.append(Call(collection, index))
        self._is_in_collection = True
        try:
            return forward(getattr(features, "original", features))
        finally:
            self._is_in_collection = False

    def _inspect(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        inputs = internals.tensors_in((args, kwargs))
        outputs = internals.tensors_in(result)
        on_host = [tensor for tensor in inputs + outputs if tensor.device.type != self._device.type]
        if len(on_host) == len(inputs + outputs):
            changes = internals.writes_in_place(operator) or torch.Tag.nondeterministic_seeded in operator.tags
            if on_host and changes:
                self._refuse(f"the model runs {operator} on the host")
        elif _waits(operator, args, kwargs):
            self._refuse(f"the model waits for the device in {operator}")
        elif any(tensor.dim() for tensor in on_host) or (on_host and _moves(operator, inputs, on_host)):
            self._refuse(f"the model moves a tensor between the host and the device in {operator}")

    def _refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason


def _waits(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the host needs a value from the device, for the result or for its shape."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in internals.tensors_in(args[1]))
    if operator is torch.ops.aten.one_hot.default:
        # In inference mode it arrives here whole, not as its parts. It waits only to count the classes.
        return len(args) < 2 or args[1] < 0
    if kwargs.get("output_size") is not None:
        return False
    return any(tag in operator.tags for tag in _WAITING_TAGS)


def _moves(operator: Any, inputs: list[Tensor], on_host: list[Tensor]) -> bool:
    """Whether an operator copies the single numbers `on_host`. Any kernel but a copy takes such inputs by value."""
    if operator is torch.ops.aten.copy_.default:
        return True
    are_inputs = all(any(each is own for own in inputs) for each in on_host)
    has_input_on_device = len(inputs) > len(on_host)
    return not (are_inputs and has_input_on_device)
