"""Steps a store's parameters from a gradient. A table whose gradient is not finite skips the step."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from flowtt_torchrec import internals
from flowtt_torchrec.ops import decay, hot, packed_weight
from flowtt_torchrec.ops.cuda import runtime
from flowtt_torchrec.ops.cuda.optimizer import OptimizerKernels
from flowtt_torchrec.ops.layout import HOT, OUTER, Layout, kind_of
from flowtt_torchrec.ops.member import Group, Member
from flowtt_torchrec.ops.packed_update import PackedUpdate, has_row_rule
from flowtt_torchrec.ops.row_rules import RowRule
from flowtt_torchrec.ops.table import Tables
from flowtt_torchrec.ops.watch import OptimizerWatch


def members_of(
    layout: Layout, tables: Tables, parameters: Sequence[Tensor], optimizers: Sequence[Sequence[Optimizer]]
) -> dict[int, Member]:
    """Those of `parameters` that have optimizers, by their index. They are in the order of `Tables.parameters`."""
    places = {
        (optimizer, id(parameter)): place
        for optimizer in {optimizer for own in optimizers for optimizer in own}
        for place, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
    }
    members = {}
    for index, (parameter, own) in enumerate(zip(parameters, optimizers, strict=True)):
        if not own:
            continue
        groups = [Group(optimizer, places[optimizer, id(parameter)]) for optimizer in own]
        kind = kind_of(index, parameter.shape)
        table = layout.parameter_tables[index]
        hot_index = tables.each[table].hot_index if kind == HOT else None
        members[index] = Member(parameter, groups, kind, table, layout.gradient_offsets[index], hot_index)
    return members


class Counted(NamedTuple):
    """The tables that count a batch before their hot rows are stepped, and those that do after.

    A row that is admitted before gets the gradient of the batch that admitted it. That counts in a stream, where many
    ids come only a few times.
    """

    early: tuple[int, ...]
    late: tuple[int, ...]

    def delaying(self, tables: Collection[int]) -> "Counted":
        """With those `tables` late whose gradient has been formed for their present slots."""
        if not tables:
            return self
        delayed = set(self.early).intersection(tables)
        return Counted(tuple(sorted(set(self.early) - delayed)), tuple(sorted(delayed.union(self.late))))


class Update:
    """Steps `members`. It is made for their present addresses and optimizer state, and `refresh` says if it still fits.

    On a GPU, SGD, Adagrad, Adam and AdamW go through `kernels`. Any other optimizer, and every one on a CPU, takes its
    own `step()`. Packed hot rows with a row rule go through `packed`.

    Attributes:
        skipped: int32, with an entry for each table, which is nonzero if the table has skipped the latest step.
        needs_dense_gradient: the indexes of the packed weights that have no row rule.
        suits_backward_kernel: whether the backward kernel can step the middle cores and hot rows, by `kernels.rates`.
        uses_only_kernels: whether no optimizer takes its own `step()`, whose options a CUDA graph could not follow.
    """

    def __init__(self, layout: Layout, device: torch.device, members: Sequence[Member]) -> None:
        gpu = runtime.gpu_of(device)
        # For each group, the parameters whose state the kernels know by its address.
        parameters: dict[Group, list[Tensor]] = {group: [] for member in members for group in member.groups}
        hot_members = [member for member in members if member.kind == HOT]
        self._packed = {layout.hot_parameter(each.table): each for each in hot_members if layout.hot_widths[each.table]}
        self.needs_dense_gradient = frozenset(index for index, each in self._packed.items() if not has_row_rule(each))
        by_rows = list(filter(has_row_rule, self._packed.values()))
        self.packed = PackedUpdate(gpu, layout, by_rows) if by_rows else None
        for member in by_rows:
            parameters[member.groups[0]].append(member.parameter)
        members = [member for member in members if member.kind != HOT or not layout.hot_widths[member.table]]
        for member in members:
            if member.has_kernel:
                member.groups[0].create_state(member.parameter)
            if member.has_kernel and gpu:
                parameters[member.groups[0]].append(member.parameter)
        self._forms = {group: group.form for group in parameters}
        self.skipped = torch.zeros(len(layout.shapes), dtype=torch.int32, device=device)

        self.kernels = OptimizerKernels(gpu, layout, members, self.skipped) if gpu and members else None
        self._by_own_code = [member for member in members if not (self.kernels and member.has_kernel)]
        inner = [member for member in members if member.kind != OUTER]
        is_sparse = all(member.groups[0].follows_gradient for member in inner)
        self.uses_only_kernels = not self._by_own_code and not self.needs_dense_gradient
        self.suits_backward_kernel = bool(inner) and is_sparse and self.uses_only_kernels

        self._moving_hot_tables = {each.table for each in hot_members if not all(g.rests for g in each.groups)}
        self._with_row_rule = {member.table for member in by_rows}
        self._last_counted: tuple[Collection[int], Counted] = (), Counted((), ())
        self._watch = OptimizerWatch(parameters)

    def refresh(self) -> bool:
        """Follow the optimizers' options. Returns False if another `Update` is needed."""
        if self._watch.is_outdated:
            return False
        changed = self._watch.take_changed_groups()
        if any(group.form != self._forms[group] for group in changed):
            self._watch.is_outdated = True
            return False
        if changed and self.kernels:
            self.kernels.change_settings(changed)
        if self.packed:
            self.packed.follow(changed)
        return True

    def moving_hot_tables(self, among: Collection[int]) -> Counted:
        """The tables `among` whose hot rows it steps with a rate other than 0."""
        if among is not self._last_counted[0]:
            moving = self._moving_hot_tables.intersection(among)
            early = moving & self._with_row_rule
            self._last_counted = among, Counted(tuple(sorted(early)), tuple(sorted(moving - early)))
        return self._last_counted[1]

    def apply(self, flat_gradient: Tensor) -> None:
        if self.kernels:
            self.kernels.prepare()
            self.kernels.find_not_finite(flat_gradient)
            self.kernels.update_all(flat_gradient)
        if self._by_own_code:
            with internals.without_subclasses():
                self._step_by_own_code(flat_gradient)

    def apply_to_packed(self, gradients: Mapping[int, Tensor]) -> None:
        """After `apply`: step packed weights by their optimizers' own code, from these dense gradients by index."""
        with internals.without_subclasses():
            for index, gradient in gradients.items():
                if index in self._packed:
                    self._step_packed(self._packed[index], gradient)

    def _step_packed(self, member: Member, gradient: Tensor) -> None:
        assert member.hot_index is not None
        parameter = member.parameter
        skips = (self.skipped[member.table] != 0) | ~_is_finite(gradient)
        if not runtime.gpu_of(gradient.device) and skips:
            return
        hot.restart_state(parameter, member.hot_index, member.groups)
        optimizers = [group.optimizer for group in member.groups]
        parameter.grad = gradient.to(parameter.dtype)
        undo = _Undo(parameter, optimizers, skips)
        for optimizer in optimizers:
            with contextlib.nullcontext() if isinstance(optimizer, RowRule) else packed_weight.working_copy(parameter):
                optimizer.step()
        undo()
        parameter.grad = None

    def restart_state(self) -> None:
        """Give the hot rows that have taken another's slot the optimizer state of a new parameter."""
        if self.kernels:
            self.kernels.restart_state()
        for member in self._by_own_code:
            if member.hot_index is not None:
                hot.restart_state(member.parameter, member.hot_index, member.groups)

    def _step_by_own_code(self, flat_gradient: Tensor) -> None:
        members = self._by_own_code
        if self.kernels is None:
            # A CPU has no device to wait for, so it can leave the tables out.
            bad = {member.table for member in members if not _is_finite(member.part_of(flat_gradient))}
            self.skipped.zero_()
            self.skipped[list(bad)] = 1
            members = [member for member in members if member.table not in bad]
        undone = []
        for member in members:
            member.parameter.grad = member.part_of(flat_gradient).to(member.parameter.dtype)
            if self.kernels:
                optimizers = [group.optimizer for group in member.groups]
                undone.append(_Undo(member.parameter, optimizers, self.skipped[member.table] != 0))
        for optimizer in dict.fromkeys(group.optimizer for member in members for group in member.groups):
            decay.begin_own_step(optimizer)
            try:
                optimizer.step()
            finally:
                decay.end_own_step(optimizer)
        for undo in undone:
            undo()
        for member in members:
            member.parameter.grad = None


def _is_finite(values: Tensor) -> Tensor:
    """A NaN passes through both extremes, and finding those takes no memory."""
    return torch.stack(values.aminmax()).isfinite().all()


class _Undo:
    """Made before the `optimizers` step `parameter`, and called after. Where `skips` is true, nothing has then changed.

    `skips` stays on the device. So state that the optimizers keep on the host, such as a count of steps, moves on.
    """

    def __init__(self, parameter: Tensor, optimizers: Sequence[Optimizer], skips: Tensor) -> None:
        assert parameter.grad is not None
        parameter.grad = parameter.grad.masked_fill(skips, 0)
        state = [value for optimizer in optimizers for value in optimizer.state.get(parameter, {}).values()]
        tensors = [each for each in state if torch.is_tensor(each) and each.device == parameter.device]
        if isinstance(parameter, packed_weight.PackedWeight):
            tensors += [parameter.slots.index, packed_weight.rows_of(parameter).codes]
        else:
            tensors.append(parameter)
        self._before = [(tensor.data, tensor.data.clone()) for tensor in tensors]
        self._skips = skips

    def __call__(self) -> None:
        for tensor, before in self._before:
            torch.where(self._skips, before, tensor, out=tensor)


class FiniteGuard:
    """Makes an in-backward `optimizer` that PyTorch steps itself skip each parameter whose gradient is not finite.

    It also gives a core its share of the weight decay, as a store would.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._undone: list[_Undo] = []
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    @internals.never_compiled_alone
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._undone = []
        decay.begin_own_step(optimizer)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                skips = ~_is_finite(parameter.grad)
                if runtime.gpu_of(parameter.device):
                    self._undone.append(_Undo(parameter, [optimizer], skips))
                elif skips:
                    parameter.grad = None

    @internals.never_compiled_alone
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        decay.end_own_step(optimizer)
        while self._undone:
            self._undone.pop()()
