"""A parameter with the optimizers that step it in backward, and what the update needs to know about them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

# A subclass may have another `step`, so only these very classes count.
KERNEL_OPTIMIZERS = SGD, Adagrad, Adam, AdamW


def follows_gradient(kind: type | None, options: dict[str, Any]) -> bool:
    """Whether a step of the optimizer class `kind` leaves the elements without a gradient as they are."""
    return kind in (SGD, Adagrad) and not (options.get("weight_decay") or options.get("momentum"))


class Group(NamedTuple):
    """A parameter group. It is named by its place, since loading an optimizer's state replaces the dict."""

    optimizer: Optimizer
    place: int

    @property
    def options(self) -> dict[str, Any]:
        return self.optimizer.param_groups[self.place]

    @property
    def has_kernel(self) -> bool:
        """Whether csrc/optimizer.cu has its rule."""
        if type(self.optimizer) not in KERNEL_OPTIMIZERS:
            return False
        options = self.options
        numbers = [options["lr"], *options.get("betas", ())]
        return not (options.get("dampening") or options.get("amsgrad") or any(map(torch.is_tensor, numbers)))

    @property
    def follows_gradient(self) -> bool:
        return follows_gradient(type(self.optimizer), self.options)

    @property
    def rests(self) -> bool:
        """Whether its learning rate is 0. A rate on a GPU is not read, as the host would have to wait for it."""
        rate = self.options.get("lr")
        if isinstance(rate, Tensor) and not rate.is_cpu:
            return False
        return bool(rate == 0)

    @property
    def form(self) -> tuple[bool, ...]:
        """Those consequences of its options that decide which kernels run, and on which state."""
        options = self.options
        uses = bool(options.get("momentum")), bool(options.get("lr_decay"))
        return self.has_kernel, self.follows_gradient, self.rests, *uses

    def state_names(self) -> list[str]:
        """The entries of a parameter's state under a rule that has a kernel, in the kernel's order."""
        kind = type(self.optimizer)
        if kind is SGD:
            return ["momentum_buffer"] if self.options["momentum"] else []
        if kind is Adagrad:
            return ["sum", "step"]
        return ["exp_avg", "exp_avg_sq", "step"]

    def create_state(self, parameter: Tensor) -> None:
        """Add what the first `step()` would, so that a checkpoint can be loaded into it before."""
        for name in self.state_names():
            state = self.optimizer.state[parameter]
            if state.get(name) is not None:
                continue
            if name == "step":
                state[name] = torch.zeros((), dtype=torch.float32, device="cpu")
            elif name == "sum":
                state[name] = torch.full_like(parameter, self.options["initial_accumulator_value"])
            else:
                state[name] = torch.zeros_like(parameter)


class Member(NamedTuple):
    """A core or a hot weight that is stepped in backward.

    Attributes:
        groups: its group in each optimizer that steps it.
        kind: OUTER, MIDDLE or HOT.
        table: its table's place in the layout.
        offset: where it starts in the flat gradient.
        hot_index: the index of its hot rows, or None for a core.
    """

    parameter: Tensor
    groups: Sequence[Group]
    kind: int
    table: int
    offset: int
    hot_index: Tensor | None

    @property
    def has_kernel(self) -> bool:
        return len(self.groups) == 1 and self.groups[0].has_kernel

    def part_of(self, flat_gradient: Tensor) -> Tensor:
        return flat_gradient[self.offset : self.offset + self.parameter.numel()].view(self.parameter.shape)
