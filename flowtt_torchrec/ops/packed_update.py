"""Steps the packed hot rows of a store, from the entries of a backward pass."""

from collections.abc import Collection, Iterable, Sequence

from torch import Tensor

from flowtt_torchrec.ops import packed
from flowtt_torchrec.ops.cuda.hot_kernels import CudaHotRows, RowRuleRecords
from flowtt_torchrec.ops.cuda.runtime import Gpu
from flowtt_torchrec.ops.entries import Entries
from flowtt_torchrec.ops.hot_backend import HotBackend
from flowtt_torchrec.ops.hot_torch import TorchHotRows
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.member import Group, Member
from flowtt_torchrec.ops.row_rules import RowRule
from flowtt_torchrec.ops.table import Tables


def has_row_rule(member: Member) -> bool:
    return len(member.groups) == 1 and isinstance(member.groups[0].optimizer, RowRule)


class PackedUpdate:
    """For `members` that each have a row rule. Making it creates their optimizer state.

    Attributes:
        records: the rules on the GPU, or None on a CPU.
    """

    def __init__(self, gpu: Gpu | None, layout: Layout, members: Sequence[Member]) -> None:
        self._members = {member.table: member for member in members}
        for member in members:
            rule, group = _rule_of(member)
            rule.create_state(member.parameter, group.options)
        self.records = RowRuleRecords(gpu, layout, members) if gpu else None

    def follow(self, changed: Iterable[Group]) -> None:
        """Before a step: take over the present options. `changed` has the groups that have reported new ones."""
        if self.records:
            self.records.follow(changed)

    def apply(
        self, backend: HotBackend, tables: Tables, entries: Entries, skipped: Tensor, left_out: Collection[int]
    ) -> None:
        """Step from the sorted `entries` all tables that are neither `skipped` nor `left_out`."""
        if left_out:
            skipped = skipped.index_fill(0, skipped.new_tensor(list(left_out)).long(), 1)
        if self.records:
            assert isinstance(backend.joined, CudaHotRows)
            backend.joined.step_rows(tables, entries, self.records, skipped)
            self.records.count_step(skipped)
            return
        assert isinstance(backend.joined, TorchHotRows)
        skips = skipped.tolist()
        chosen = [place for place in self._members if not skips[place]]
        for place, slots, gradient in backend.joined.row_gradients(tables, entries, chosen):
            member = self._members[place]
            table = tables.each[place]
            assert table.hot_codes is not None and table.hot_index is not None
            rows = packed.Rows.of(table.hot_codes, table.hot_index)
            rule, group = _rule_of(member)
            rule.step_rows(member.parameter, group.options, rows, slots, gradient)
            rule.count_step(member.parameter, rows)


def _rule_of(member: Member) -> tuple[RowRule, Group]:
    (group,) = member.groups
    assert isinstance(group.optimizer, RowRule)
    return group.optimizer, group
