"""What a model consists of at one time, and how to notice quickly that it has changed."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from operator import is_
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardedModule

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.collection import ShardedTTEmbeddingBagCollection
from flowtt_torchrec.distributed.graphed.device import NotCapturable
from flowtt_torchrec.distributed.graphed.lookups import Collection
from flowtt_torchrec.distributed.graphed.trees import CONSTANTS
from flowtt_torchrec.modules.table import TTTable

_POOLED = ShardedEmbeddingBagCollection, ShardedTTEmbeddingBagCollection
_DDP = nn.parallel.DistributedDataParallel


class Job:
    """A model as it is now. Two are equal if all attributes of its modules, the tables' aside, are the same.

    Attributes:
        parameters: those that autograd gives a `.grad`, apart from TT cores.
        averaged: those among them whose gradient the ranks of `group` average.
        group: the ranks that train the model together, or None for one.

    Raises:
        NotCapturable: if the model itself rules out a graph.
    """

    def __init__(self, model: Any) -> None:
        if type(model) is not DistributedModelParallel and not vars(type(model)).get("steps_as_stock"):
            raise NotCapturable(f"the model is a {type(model).__name__}, not a DistributedModelParallel")
        self.model = model
        self.trains: bool = model.training
        self.collections: list[Collection] = []
        self._named_modules: dict[nn.Module, str] = {model: ""}
        self._add(model.module, "")
        self.parts = [part for collection in self.collections for part in collection.parts]
        operators = [part.module.emb_module for part in self.parts if not part.is_tt]
        self._owners = [internals.parameter_dict(module) for module in (*self._named_modules, *operators)]
        every = chain.from_iterable(owner.values() for owner in self._owners)
        self.parameters = list(dict.fromkeys(parameter for parameter in every if parameter is not None))

        self.averaged = [parameter for collection in self.collections for parameter in collection.averaged]
        groups = [collection.group for collection in self.collections]
        self._wrapper = internals.data_parallel_wrapper(model)
        if isinstance(self._wrapper, _DDP):
            self.averaged += internals.ddp_parameters(self._wrapper)
            groups.append(self._wrapper.process_group)
        self.group: dist.ProcessGroup | None = next((group for group in groups if group.size() > 1), None)
        self._check(groups)

        self._dicts = [each for module in self._named_modules for each in internals.attribute_dicts(module)]
        self._values = self._present_values()
        self._tensors = [*self.parameters, *(value for value in self._values if type(value) is Tensor)]
        self._marks = list(map(_mark, self._tensors))
        self._key = (*map(_comparable, self._values), *self._marks)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Job) and self._key == other._key)

    def is_current(self) -> bool:
        values = self._present_values()
        if len(values) != len(self._values) or not all(map(is_, values, self._values)):
            return False
        return self._marks == list(map(_mark, self._tensors)) and self._averages_every_step()

    def first_change(self) -> str:
        """The name of an attribute that is no longer what it was."""
        earlier = iter(self._values)
        for module, path in self._named_modules.items():
            for name, value in chain.from_iterable(each.items() for each in internals.attribute_dicts(module)):
                if _comparable(value) != _comparable(next(earlier, None)):
                    return f"the attribute {path}{name}"
        return "a tensor of the model"

    @contextlib.contextmanager
    def on_fresh_leaves(self) -> Iterator[list[Tensor]]:
        """Give the model another leaf on the memory of each of `parameters`, and take DDP out of the way.

        DDP keeps autograd's nodes for the real ones on the default stream, which no capture may touch.
        """
        leaves = {each: nn.Parameter(each.detach(), each.requires_grad) for each in self.parameters}
        originals = [dict(owner) for owner in self._owners]
        for owner in self._owners:
            owner.update({name: leaves[parameter] for name, parameter in owner.items() if parameter is not None})
        try:
            with internals.without_data_parallel_wrapper(self.model):
                yield list(leaves.values())
        finally:
            for owner, original in zip(self._owners, originals, strict=True):
                owner.update(original)

    def _add(self, module: nn.Module, path: str) -> None:
        name = path.rstrip(".")
        if type(module) in _POOLED:
            if all(collection.module is not module for collection in self.collections):
                self.collections.append(Collection(module))
        elif isinstance(module, ShardedModule):
            raise NotCapturable(f"{name} is a {type(module).__name__}, and only plain pooled collections are captured")
        elif isinstance(module, TTTable):
            raise NotCapturable(f"the TT table {name} is not sharded")
        else:
            self._named_modules.setdefault(module, path)
            for child_name, child in module.named_children():
                self._add(child, f"{path}{child_name}.")

    def _check(self, groups: Iterable[dist.ProcessGroup]) -> None:
        wrapper = self._wrapper
        if wrapper is not self.model.module and not isinstance(wrapper, _DDP):
            raise NotCapturable(f"the model is wrapped in {type(wrapper).__name__}")
        if getattr(self.model, "model_trackers", None):
            raise NotCapturable("the model has a tracker")
        for parameter in self.parameters:
            if type(parameter) is not nn.Parameter and not nn.parameter.is_lazy(parameter):
                raise NotCapturable(f"a parameter is a {type(parameter).__name__}")
            if internals.hook_count(parameter) or internals.tagged_arguments(parameter):
                raise NotCapturable("a parameter outside the tables has a hook or an in-backward optimizer")
        if isinstance(wrapper, _DDP) and internals.has_communication_hook(wrapper):
            raise NotCapturable("DDP has a communication hook")
        if not self._averages_every_step():
            raise NotCapturable("a step runs under no_sync()")
        if self.group is None:
            return
        if any(group is not self.group for group in groups):
            raise NotCapturable("the model's parts have different process groups")
        if isinstance(wrapper, _DDP) and wrapper.will_sync_module_buffers():
            raise NotCapturable("DDP broadcasts the model's buffers")

    def _averages_every_step(self) -> bool:
        return not isinstance(self._wrapper, _DDP) or self._wrapper.require_backward_grad_sync

    def _present_values(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._dicts)))


class _Same:
    """Equals only another of the very same object."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _comparable(value: object) -> object:
    return (type(value), value) if isinstance(value, CONSTANTS) else _Same(value)


def _mark(tensor: Tensor) -> Hashable:
    """What can change about a tensor that stays the same object. A kernel takes a number on the host by value."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return None
    is_taken_by_value = tensor.is_cpu and not tensor.dim() and not tensor.requires_grad
    number = tensor.item() if is_taken_by_value else None
    return tensor.data_ptr(), tensor.shape, tensor.requires_grad, internals.hook_count(tensor), number


def global_modes(device: torch.device) -> Hashable:
    """PyTorch's settings that decide which kernels a step launches."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    precision = torch.backends.cuda.matmul.fp32_precision
    deterministic = torch.are_deterministic_algorithms_enabled()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, precision, deterministic
