"""Launches the kernels of csrc/backward/optimizer.cu, which step many parameters as `torch.optim` would."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import c_double, c_float, c_int, c_int64, c_uint64

import numpy as np
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW

from flowtt_torchrec.ops import hot
from flowtt_torchrec.ops.cuda.runtime import Gpu, check_operand
from flowtt_torchrec.ops.decay import decay_in_backward
from flowtt_torchrec.ops.layout import HOT, MIDDLE, OUTER, Layout
from flowtt_torchrec.ops.member import DecoupledAdagrad, Group, Member

THREADS = 256
# Four vectors per thread: enough to hide the loads of a block's descriptors.
BLOCK_FLOATS = 4096
# The blocks that look for the stale slots of one table's hot rows.
RESTART_BLOCKS = 64
CONSTANTS = {"THREADS": THREADS, "BLOCK_FLOATS": BLOCK_FLOATS, "STALE": hot.STALE}
KERNELS = "prepare_step", "find_not_finite", "update_weights", "restart_state"
# The sizes of the records that only kernels read and write.
SCHEDULE_BYTES = 8
RATE_BYTES = 16
# The values of the kernels' `Rule`.
RULES: dict[type, int] = {SGD: 0, Adagrad: 1, DecoupledAdagrad: 1, Adam: 2, AdamW: 2}
FOREIGN = 3


class Setting(ctypes.Structure):
    _fields_ = (
        *((name, c_double) for name in ("lr", "weight_decay", "eps", "beta1", "beta2")),
        *((name, c_int) for name in ("rule", "maximize", "nesterov", "decoupled")),
        ("first_start", c_float),
        ("unused", c_int),
    )


class Segment(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("weights", "first", "second", "steps", "flags")),
        *((name, c_int64) for name in ("gradient", "size")),
        *((name, c_int) for name in ("first_block", "setting", "table", "rate", "width", "unused")),
    )


class Step(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("segments", "settings", "segment_of_block", "schedules", "rates")),
        *((name, c_uint64) for name in ("skipped", "gradient")),
        *((name, c_int) for name in ("num_segments", "first_hot_segment", "gradient_blocks", "unused")),
    )


class OptimizerKernels:
    """The descriptors of `members` on the device, and the launches that use them.

    A step is `prepare`, then `find_not_finite` and `update_all`. Where the backward kernel steps the middle cores and
    the hot rows by `rates`, `update_outer_cores` takes the place of the last two. No descriptor ever moves, so a
    captured step follows `change_settings`.

    Args:
        skipped: int32, with an entry for each table. A table whose entry is nonzero is left as it is.
    """

    def __init__(self, gpu: Gpu, layout: Layout, members: Sequence[Member], skipped: Tensor) -> None:
        self._gpu = gpu
        self._layout = layout
        self._skipped = skipped
        self._kernels = {name: gpu.kernel("backward/optimizer.cu", name, CONSTANTS, THREADS) for name in KERNELS}
        members = sorted(members, key=lambda member: member.kind)

        groups = list(dict.fromkeys(member.groups[0] for member in members if member.has_kernel))
        self._setting_of = {group: place for place, group in enumerate(groups)}
        self._settings = (Setting * (len(groups) + 1))(*map(_setting, groups), Setting(rule=FOREIGN))
        self._depends_on_steps = any(_depends_on_steps(group) for group in groups)
        self._counts_steps = any("step" in group.state_names() for group in groups)
        self._is_prepared = False

        # The kernels have only the addresses of these, so they are kept alive here.
        self._operands: list[Tensor] = []
        blocks = np.array([-(-member.parameter.numel() // BLOCK_FLOATS) for member in members])
        first_blocks = (blocks.cumsum() - blocks).tolist()
        segments = (Segment * len(members))(*map(self._segment, members, first_blocks))
        kinds = np.array([member.kind for member in members])
        self._all_blocks = int(blocks.sum())
        self._outer_blocks = int(blocks[kinds == OUTER].sum())
        self._hot_segments = int((kinds == HOT).sum())
        self._segment_blocks = -(-len(members) // THREADS)

        # A rate of zero leaves a parameter that is no member as it is.
        tables = len(layout.shapes)
        self._buffers = {
            "segments": gpu.upload(segments),
            "settings": gpu.upload(self._settings),
            "segment_of_block": gpu.upload(np.arange(len(members), dtype=np.int32).repeat(blocks)),
            "schedules": gpu.upload(bytes(len(members) * SCHEDULE_BYTES)),
            "rates": gpu.upload(bytes((tables + len(layout.hot_place)) * RATE_BYTES)),
            "skipped": skipped,
        }
        self._step = Step(**{name: buffer.data_ptr() for name, buffer in self._buffers.items()})
        self._step.num_segments = len(members)
        self._step.first_hot_segment = len(members) - self._hot_segments
        hot_rates = self._step.rates + tables * RATE_BYTES if self._hot_segments else 0
        self.rates = self._step.rates, hot_rates

    def change_settings(self, groups: Iterable[Group]) -> None:
        """Take over the present options of `groups`, whose `form` must be what it was."""
        for group in groups:
            if group in self._setting_of:
                self._settings[self._setting_of[group]] = _setting(group)
        self._gpu.upload(self._settings, self._buffers["settings"])
        self._is_prepared = False

    def prepare(self) -> None:
        """Work out the learning rates of the coming step."""
        if self._depends_on_steps or not self._is_prepared:
            self._launch("prepare_step", self._segment_blocks)
            self._is_prepared = True

    def find_not_finite(self, flat_gradient: Tensor) -> None:
        """Say in `skipped` which tables have a gradient that is not finite."""
        self._skipped.zero_()
        self._step.gradient = flat_gradient.data_ptr()
        self._launch("find_not_finite", self._all_blocks)

    def update_all(self, flat_gradient: Tensor) -> None:
        self._update_weights(flat_gradient, self._all_blocks)

    def update_outer_cores(self, outer_gradient: Tensor) -> None:
        self._update_weights(outer_gradient, self._outer_blocks)

    def restart_state(self) -> None:
        """Give the hot rows that have taken another's slot the optimizer state of a new parameter."""
        if self._hot_segments:
            self._launch("restart_state", self._hot_segments * RESTART_BLOCKS)

    def _update_weights(self, gradient: Tensor, blocks: int) -> None:
        self._step.gradient = gradient.data_ptr()
        self._step.gradient_blocks = blocks
        if self._counts_steps:
            blocks += self._segment_blocks
        if blocks:
            self._launch("update_weights", blocks)

    def _launch(self, kernel: str, blocks: int) -> None:
        with self._gpu.current_stream() as stream:
            self._gpu.launch(self._kernels[kernel], blocks, stream, self._step)

    def _segment(self, member: Member, first_block: int) -> Segment:
        parameter = member.parameter
        segment = Segment(gradient=member.offset, size=parameter.numel(), first_block=first_block, table=member.table)
        segment.rate = -1
        segment.setting = len(self._setting_of)
        if not member.has_kernel:
            return segment
        (group,) = member.groups
        segment.setting = self._setting_of[group]
        segment.weights = self._address(parameter.data)

        names = group.state_names()
        state = group.optimizer.state.get(parameter, {})
        for name in names:
            # The step count lives on the device too, so that a CUDA graph can advance it.
            state[name] = state[name].to(parameter.device, non_blocking=True)
        if "step" in names:
            names.remove("step")
            segment.steps = self._address(state["step"])
        for field, name in zip(("first", "second"), names, strict=False):
            if state[name].shape != parameter.shape:
                raise RuntimeError(f"the optimizer state does not have its core's shape, {tuple(parameter.shape)}")
            setattr(segment, field, self._address(state[name].data))

        if member.kind == MIDDLE:
            segment.rate = member.table
        if member.hot_index is not None:
            segment.rate = len(self._layout.shapes) + self._layout.hot_place[member.table]
            segment.width = parameter.shape[1]
            flags = hot.Index.of(member.hot_index, len(parameter)).flags
            self._operands.append(flags)
            segment.flags = flags.data_ptr()
        return segment

    def _address(self, tensor: Tensor) -> int:
        check_operand(tensor, self._gpu, "a core and its optimizer state")
        self._operands.append(tensor)
        return tensor.data_ptr()


def _depends_on_steps(group: Group) -> bool:
    """Whether its learning rate changes with the number of steps."""
    return "betas" in group.options or bool(group.options.get("lr_decay"))


def _setting(group: Group) -> Setting:
    options = group.options
    kind = type(group.optimizer)
    setting = Setting(rule=RULES[kind], lr=options["lr"], weight_decay=decay_in_backward(group.optimizer, options))
    setting.maximize = options["maximize"]
    if kind is SGD:
        setting.beta1 = options["momentum"]
        setting.nesterov = options["nesterov"]
    elif issubclass(kind, Adagrad):
        setting.decoupled = kind is DecoupledAdagrad
        setting.eps = options["eps"]
        setting.beta1 = options["lr_decay"]
        setting.first_start = options["initial_accumulator_value"]
    else:
        setting.eps = options["eps"]
        setting.beta1, setting.beta2 = options["betas"]
        setting.decoupled = options["decoupled_weight_decay"]
    return setting
