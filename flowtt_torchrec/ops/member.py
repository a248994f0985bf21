"""A parameter with the optimizers that step it in backward, and what the update needs to know about them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer


class DecoupledAdagrad(Adagrad):
    """Adagrad whose weight decay multiplies the weights, as AdamW's does."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        decays = [group["weight_decay"] for group in self.param_groups]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
            group["weight_decay"] = 0.0
        try:
            return super().step(closure)
        finally:
            for group, decay in zip(self.param_groups, decays, strict=True):
                group["weight_decay"] = decay


# A subclass may have another `step`, so only these very classes count.
KERNEL_OPTIMIZERS = SGD, Adagrad, DecoupledAdagrad, Adam, AdamW


def follows_gradient(kind: type | None, options: dict[str, Any]) -> bool:
    """Whether a step of the optimizer class `kind` leaves the elements without a gradient as they are."""
    return kind in (SGD, Adagrad, DecoupledAdagrad) and not (options.get("weight_decay") or options.get("momentum"))


class Group(NamedTuple):
    """A parameter group. It is named by its place, since loading an optimizer's state replaces the dict."""

    optimizer: Optimizer
    place: int

    @property
    def options(self) -> dict[str, Any]:
        return self.optimizer.param_groups[self.place]

    @property
    def has_kernel(self) -> bool:
        """Whether csrc/backward/optimizer.cu has its rule."""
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
        if issubclass(kind, Adagrad):
            return ["sum", "step"]
        return ["exp_avg", "exp_avg_sq", "step"]

    def create_state(self, parameter: Tensor) -> None:
        """Add what the first `step()` would, for a checkpoint to load into. Present state follows the parameter."""
        for name in self.state_names():
            state = self.optimizer.state[parameter]
            if name == "step":
                if state.get(name) is None:
                    state[name] = torch.zeros((), dtype=torch.float32, device="cpu")
            elif state.get(name) is None:
                state[name] = torch.full_like(parameter, self.options.get("initial_accumulator_value", 0))
            else:
                state[name] = state[name].to(parameter.device, parameter.dtype)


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
