"""Updates many cores in one launch, from the hyperparameters and the state of their `torch.optim` optimizers."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from flowtt_torchrec.ops import hot
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.runtime import Gpu, check_operand
from flowtt_torchrec.ops.cuda.tiling import THREADS

# Four vectors per thread: enough to hide the loads of a block's descriptor.
BLOCK_FLOATS = 4096
# The blocks that look for the stale slots of one table's hot rows.
RESTART_BLOCKS = 64
CONSTANTS = {"BLOCK_FLOATS": BLOCK_FLOATS}
# The kernel's `Rule` for each class. A subclass may have another `step`, so it does not count.
_RULES: dict[type, int] = {SGD: 0, Adagrad: 1, Adam: 2, AdamW: 2}


def follows_gradient(kind: type | None, options: dict[str, Any]) -> bool:
    """Whether a step of the optimizer class `kind` leaves the elements without a gradient as they are."""
    return kind in (SGD, Adagrad) and not (options.get("weight_decay") or options.get("momentum"))


class Member(NamedTuple):
    core: Tensor  # or a hot weight
    optimizer: Optimizer
    group: int  # the index of the core's entry in `optimizer.param_groups`
    table: int  # its entry among the rates, for a middle core or a hot weight; else -1
    gradient: int  # where the core starts in the flat gradient

    @property
    def options(self) -> dict[str, Any]:
        return self.optimizer.param_groups[self.group]

    @property
    def has_kernel(self) -> bool:
        options = self.options
        numbers = [options["lr"], *options.get("betas", ())]
        unusual = options.get("dampening") or options.get("amsgrad") or any(map(torch.is_tensor, numbers))
        return type(self.optimizer) in _RULES and not unusual

    def state(self) -> list[Tensor]:
        """The optimizer's tensors for this core as the kernel orders them; made as `step` would, where absent."""
        options, kind = self.options, type(self.optimizer)
        if kind is SGD and not options["momentum"]:
            return []
        names = {SGD: ["momentum_buffer"], Adagrad: ["sum", "step"]}.get(kind, ["exp_avg", "exp_avg_sq", "step"])
        state = self.optimizer.state[self.core]
        for name in names:
            if state.get(name) is None:
                start = options["initial_accumulator_value"] if name == "sum" else 0.0
                state[name] = torch.zeros((), device="cpu") if name == "step" else torch.full_like(self.core, start)
        return [state[name] for name in names]


class FusedOptimizerStep:
    """Does what `step()` of the members' optimizers would: `begin`, and then `apply` with their flat gradient.

    If `follows_gradient` after `begin`, the backward kernel may step the members by `rates` in place of `apply`.
    """

    def __init__(self, gpu: Gpu, members: Sequence[Member], tables: int) -> None:
        self._gpu, self._members = gpu, members
        blocks = np.array([-(-member.core.numel() // BLOCK_FLOATS) for member in self._members])
        self._first_blocks = (blocks.cumsum() - blocks).tolist()
        self._segment_of_block = gpu.upload(np.arange(len(members), dtype=np.int32).repeat(blocks))
        self._blocks = int(blocks.sum())
        names = "count_steps", "update_cores", "restart_state"
        self._kernels = [gpu.kernel("optimizer.cu", name, CONSTANTS) for name in names]
        self._cores = [member.core for member in members]
        self._optimizers = list(dict.fromkeys(member.optimizer for member in members))
        self.rates, self.follows_gradient = gpu.upload(bytes(tables * structs.RATE)), False
        self._update = structs.Update(0, self._segment_of_block.data_ptr(), 0, self.rates.data_ptr(), len(members))
        self._segments: Tensor | None = None
        self._described: Any = None
        self._has_state = self._counts_steps = self._restarts = False

    def begin(self, addresses: object) -> None:
        """Count the step, with the optimizers' present settings. `addresses` is a new object once a core has moved."""
        changed = (
            self._described is None or addresses is not self._described[0] or self._sources() != self._described[1]
        )
        if changed:
            self._segments = self._gpu.upload(self._describe(), self._segments)
            self._update.segments = self._segments.data_ptr()
            groups, state = self._sources()
            self._described = addresses, ([[dict(group) for group in own] for own in groups], state)
        if changed or self._counts_steps:
            self._launch(0, -(-len(self._members) // THREADS))
        if self._restarts:
            self._launch(2, len(self._members) * RESTART_BLOCKS)

    def apply(self, flat_gradient: Tensor) -> None:
        self._update.gradient = flat_gradient.data_ptr()
        self._launch(1, self._blocks)
        self.mark_changed()

    def mark_changed(self) -> None:
        """Tell autograd that the cores have been stepped."""
        torch.autograd.graph.increment_version(self._cores)

    def _launch(self, kernel: int, blocks: int) -> None:
        with self._gpu.current_stream() as stream:
            self._gpu.launch(self._kernels[kernel], blocks, THREADS, self._update, stream)

    def _sources(self) -> tuple[list[list[dict[str, Any]]], list[int]]:
        """The settings and the state that the descriptors are made from, listed without a loop in Python."""
        states = chain.from_iterable(map(dict.values, map(attrgetter("state"), self._optimizers)))
        tensors = chain.from_iterable(map(dict.values, states)) if self._has_state else ()
        return list(map(attrgetter("param_groups"), self._optimizers)), list(map(Tensor.data_ptr, tensors))

    def _describe(self) -> Any:
        records = (structs.Segment * len(self._members))()
        self.follows_gradient = all(follows_gradient(type(each.optimizer), each.options) for each in self._members)
        for record, member, first_block in zip(records, self._members, self._first_blocks, strict=True):
            core, options = member.core, member.options
            if not member.has_kernel:
                raise RuntimeError("dampening, amsgrad and tensor learning rates must be set before the first step")
            member.state()
            state = member.optimizer.state.get(core, {})
            # The step count lives on the device too, so that a CUDA graph can advance it.
            state.update({name: value.to(core.device, non_blocking=True) for name, value in state.items()})
            tensors = member.state()
            self._has_state |= bool(tensors)
            for tensor in core, *tensors:
                check_operand(tensor, self._gpu, "a core and its optimizer state")
            if "step" in state:
                record.step, self._counts_steps = tensors.pop().data_ptr(), True
            if any(tensor.shape != core.shape for tensor in tensors):
                raise RuntimeError(f"the optimizer state does not have its core's shape, {tuple(core.shape)}")
            record.core, record.first, record.second = [*map(Tensor.data_ptr, (core, *tensors)), 0, 0][:3]
            record.gradient, record.size, record.first_block = member.gradient, core.numel(), first_block
            record.rule, record.lr = _RULES[type(member.optimizer)], options["lr"]
            record.weight_decay, record.eps = options["weight_decay"], options.get("eps", 0.0)
            record.beta1, record.beta2 = options.get("betas") or (options.get("momentum", options.get("lr_decay")), 0)
            record.maximize, record.nesterov = options["maximize"], options.get("nesterov", False)
            record.decoupled, record.table = options.get("decoupled_weight_decay", False), member.table
            if (flags := hot.flags_of(core)) is not None:
                record.flags, record.width, self._restarts = flags.data_ptr(), core.shape[1], True
                record.first_start = options.get("initial_accumulator_value", 0)
        return records
