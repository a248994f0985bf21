"""Launches the kernels of csrc/hot/, and the upkeep of fp32 hot rows. ops/hot_torch.py does the same in PyTorch."""

import ctypes
import functools
import weakref
from collections.abc import Iterable, Sequence
from ctypes import c_float, c_int, c_int64, c_uint64
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtt_torchrec.ops import packed, packed_upkeep
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.addresses import Addresses, Locator
from flowtt_torchrec.ops.cuda.runtime import Gpu, Kernel, check_operand
from flowtt_torchrec.ops.cuda.tiling import ceil_div
from flowtt_torchrec.ops.cuda.upkeep import Upkeep
from flowtt_torchrec.ops.cuda.wave import Wave
from flowtt_torchrec.ops.entries import ID_BITS, PADDING, Entries
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.member import Group, Member
from flowtt_torchrec.ops.row_rules import RowRule, Setting
from flowtt_torchrec.ops.table import Table, Tables

THREADS = 256
# A kernel that goes over a batch's ids has enough blocks to fill a GPU a few times, and more for many ids.
MIN_ID_BLOCKS, MAX_ID_BLOCKS, IDS_PER_BLOCK = 2048, 8192, 2048
# As in csrc/hot/entries.cu: the entries of one row are summed in runs of FAN, those sums in runs of FAN, and so on.
FAN, LEVELS = 32, 3
# The bytes of a cell of csrc/hot/upkeep.cu.
CELL_BYTES = 16


def upkeep_constants(hashed: bool) -> dict[str, int]:
    return packed.CONSTANTS | packed_upkeep.CONSTANTS | {"THREADS": THREADS, "ID_BITS": ID_BITS, "HASHED": int(hashed)}


def entry_constants(width: int, hashed: bool, sequences: bool) -> dict[str, int]:
    own = {"THREADS": THREADS, "ID_BITS": ID_BITS, "PACKED_WIDTH": width, "FAN": FAN, "LEVELS": LEVELS}
    return packed.CONSTANTS | own | {"HASHED": int(hashed), "SEQUENCES": int(sequences)}


class RowRuleRecord(ctypes.Structure):
    """hot/step.cuh"""

    _fields_ = (
        *((name, c_uint64) for name in ("state", "steps", "device_lr", "roundings")),
        *((name, c_float) for name in ("lr", *Setting._fields)),
        *((name, c_int) for name in ("rule", "table")),
        ("unused", c_int * 2),
    )


class EntriesRecord(ctypes.Structure):
    """hot/entries.cu"""

    _fields_ = (*((name, c_uint64) for name in Entries._fields), ("sums", c_uint64 * LEVELS), ("count", c_int64))


class Cells(ctypes.Structure):
    """hot/upkeep.cu"""

    _fields_ = (("cells", c_uint64), ("count", c_int64))


class RowRuleRecords:
    """The rules of `members` on the device, by place among the tables with hot rows.

    They never move, so a captured step follows the optimizers' options.
    """

    def __init__(self, gpu: Gpu, layout: Layout, members: Sequence[Member]) -> None:
        self._gpu = gpu
        constants = entry_constants(max(layout.hot_widths), False, False)
        self._count_steps = gpu.kernel("hot/entries.cu", "count_steps", constants, THREADS)
        self._records = (RowRuleRecord * len(layout.hot_place))()
        self._of_group: dict[Group, list[RowRuleRecord]] = {}
        # The kernels have only the addresses of these, so they are kept alive here.
        self._operands: dict[int, Tensor] = {}
        for member in members:
            (group,) = member.groups
            rule = group.optimizer
            assert isinstance(rule, RowRule) and member.hot_index is not None
            record = self._records[layout.hot_place[member.table]]
            record.rule = rule.rule
            record.table = member.table
            roundings = packed.Index.of(member.hot_index).roundings
            self._operands[roundings.data_ptr()] = roundings
            record.roundings = roundings.data_ptr()
            if rule.state_name is not None:
                state = rule.state[member.parameter]
                record.state = self._address(state[rule.state_name])
                record.steps = self._address(state["step"])
            self._of_group.setdefault(group, []).append(record)
        # The groups whose rate is a tensor that the kernels cannot read. Nothing reports a change to it.
        self._polled: set[Group] = set()
        self._buffer = gpu.allocate(ctypes.sizeof(self._records))
        self.address = self._buffer.data_ptr()
        self.follow(self._of_group)

    def follow(self, changed: Iterable[Group]) -> None:
        """Take over the present options of the `changed` groups."""
        groups = [group for group in {*changed, *self._polled} if group in self._of_group]
        for group in groups:
            lr = group.options["lr"]
            is_on_device = isinstance(lr, Tensor) and lr.is_cuda
            self._polled.discard(group)
            if isinstance(lr, Tensor) and not is_on_device:
                self._polled.add(group)
            for record in self._of_group[group]:
                record.device_lr = self._address(lr) if is_on_device else 0
                record.lr = 0 if is_on_device else float(lr)
                for name, value in Setting.of(group.options)._asdict().items():
                    setattr(record, name, value)
        if groups:
            self._gpu.upload(self._records, self._buffer)

    def count_step(self, skipped: Tensor) -> None:
        """After the rows have been stepped."""
        count = len(self._records)
        arguments = c_uint64(self.address), c_int(count), c_uint64(skipped.data_ptr())
        with self._gpu.current_stream() as stream:
            self._gpu.launch(self._count_steps, ceil_div(count, THREADS), stream, *arguments)

    def _address(self, tensor: Tensor) -> int:
        check_operand(tensor, self._gpu, "the optimizer state and the learning rate of hot rows")
        self._operands[tensor.data_ptr()] = tensor
        return tensor.data_ptr()


class _PackedUpkeep:
    """For `tables`, which all have packed rows and features."""

    def __init__(self, gpu: Gpu, layout: Layout, tables: Sequence[int]) -> None:
        self._gpu = gpu
        self._wave = Wave(gpu, layout, tables)
        constants = upkeep_constants(any(feature.maps_ids for feature in layout.features))
        self._tally, self._nominate, self._admit = (
            gpu.kernel("hot/upkeep.cu", name, constants, THREADS)
            for name in ("tally_rows", "nominate", "admit_winners")
        )
        # A window has about SAMPLE distinct rows at most, unless it is one bucket, or by chance two.
        bucket_rows = [ceil_div(layout.shapes[table].rows * packed.WAYS, layout.hot_rows[table]) for table in tables]
        self._most_rows = sum(max(packed_upkeep.SAMPLE, 2 * rows) for rows in bucket_rows)

    def __call__(self, batch: Batch, addresses: Addresses, skipped: Tensor | None) -> None:
        gpu = self._gpu
        lookups = len(batch.ids)
        if not lookups:
            return
        count = 2 * min(lookups * self._wave.layers(batch), self._most_rows)
        memory = gpu.allocate(2 * count * CELL_BYTES)
        tallies = Cells(memory.data_ptr(), count)
        ballots = Cells(memory.data_ptr() + count * CELL_BYTES, count)
        wave = self._wave.describe(batch, addresses)
        record = structs.describe_batch(batch)
        skips = c_uint64(0 if skipped is None else skipped.data_ptr())
        cell_blocks = ceil_div(max(count, len(self._wave.tables)), THREADS)
        with gpu.current_stream() as stream:
            gpu.clear(memory.data_ptr(), len(memory), stream)
            gpu.launch(self._tally, _id_blocks(self._wave, lookups), stream, wave.record, record, skips, tallies)
            gpu.launch(self._nominate, cell_blocks, stream, wave.record, tallies, ballots)
            gpu.launch(self._admit, cell_blocks, stream, wave.record, record, skips, ballots)


def _id_blocks(wave: Wave, lookups: int) -> int:
    """The same number for each feature, since the host does not know how the ids are shared among them."""
    wanted = ceil_div(lookups, THREADS)
    grid = min(max(lookups // IDS_PER_BLOCK, MIN_ID_BLOCKS), MAX_ID_BLOCKS)
    return wave.num_features * max(min(wanted, grid // wave.num_features), 1)


def _without_parameters(table: Table) -> Table:
    """Only fp32 hot rows are read through their parameter."""
    return table._replace(cores=(), hot_weight=table.hot_weight if table.hot_codes is None else None)


class CudaHotRows:
    """`layout` has no cores. Entries must go to the one whose features are the tables with hot rows, in order."""

    def __init__(self, gpu: Gpu, layout: Layout) -> None:
        self._gpu = gpu
        self._layout = layout
        self._locator = Locator(gpu, layout)
        self._without_cores: weakref.WeakKeyDictionary[Tables, Tables] = weakref.WeakKeyDictionary()
        self._upkeeps: dict[tuple[int, ...], list[Upkeep | _PackedUpkeep]] = {}
        self._wave = Wave(gpu, layout, [table for table in layout.hot_place if layout.features_of[table]])
        self._width = max(max(layout.hot_widths), packed.VECTOR)
        self._keys = tuple(range(len(layout.hot_place)))

    def upkeep(self, tables: Tables, batch: Batch, chosen: tuple[int, ...], skipped: Tensor | None) -> None:
        if chosen not in self._upkeeps:
            layout = self._layout
            used = [table for table in chosen if layout.features_of[table]]
            kinds: Any = (
                (_PackedUpkeep, [table for table in used if table in layout.packed_place]),
                (Upkeep, [table for table in used if table not in layout.packed_place]),
            )
            self._upkeeps[chosen] = [kind(self._gpu, layout, own) for kind, own in kinds if own]
        addresses = self._locate(tables)
        for upkeep in self._upkeeps[chosen]:
            upkeep(batch, addresses, skipped)

    def list_keys(self, tables: Tables, batch: Batch) -> Tensor:
        keys = self._padding(batch)
        if len(keys):
            self._list(tables, batch, EntriesRecord(keys.data_ptr()), structs.Output())
        return keys

    def list_entries(self, tables: Tables, batch: Batch, grad: Tensor) -> Entries:
        keys = self._padding(batch)
        rows = len(batch.ids) if self._layout.sequences else self._wave.num_features * batch.size
        sources = keys.new_empty(len(keys), dtype=torch.int32)
        entries = Entries(keys, sources, grad.new_empty(len(keys)), grad.new_empty(rows, self._width))
        if len(keys):
            grad = grad if grad.stride(1) == 1 else grad.contiguous()
            self._list(tables, batch, EntriesRecord(*map(Tensor.data_ptr, entries)), structs.describe_output(grad))
        return entries

    def write_gradients(self, tables: Tables, entries: Entries, gradients: dict[int, Tensor]) -> None:
        addresses = np.zeros(len(self._keys), np.uint64)
        for place, gradient in gradients.items():
            addresses[self._layout.hot_place[place]] = gradient.data_ptr()
        targets = self._gpu.to_device(self._gpu.pinned(torch.from_numpy(addresses).view(torch.uint8)))
        self._sum(tables, entries, "write_gradients", c_uint64(targets.data_ptr()))

    def step_rows(self, tables: Tables, entries: Entries, rules: RowRuleRecords, skipped: Tensor) -> None:
        if len(entries.keys):
            self._sum(tables, entries, "step_entries", c_uint64(rules.address), c_uint64(skipped.data_ptr()))

    def _padding(self, batch: Batch) -> Tensor:
        """A key for each id of the batch and each feature that may read it."""
        layers = self._wave.layers(batch) if self._wave.num_features and batch.size else 0
        return torch.full((layers * len(batch.ids),), PADDING, dtype=torch.int64, device=batch.ids.device)

    def _list(self, tables: Tables, batch: Batch, entries: EntriesRecord, grad: structs.Output) -> None:
        wave = self._wave.describe(batch, self._locate(tables))
        blocks = _id_blocks(self._wave, max(len(batch.ids), batch.size * self._width // packed.VECTOR))
        with self._gpu.current_stream() as stream:
            arguments = wave.record, structs.describe_batch(batch), grad, entries
            self._gpu.launch(self._kernels["list_entries"], blocks, stream, *arguments)

    def _sum(self, tables: Tables, entries: Entries, kernel: str, *arguments: Any) -> None:
        """Sum the gradient of each row of the sorted `entries`, for `kernel` to use."""
        count = len(entries.keys)
        runs = [count // FAN ** (level + 1) for level in range(LEVELS)]
        sums = entries.gradient.new_empty(sum(runs), self._width).split(runs)
        record = EntriesRecord(*map(Tensor.data_ptr, entries), tuple(map(Tensor.data_ptr, sums)), count)
        keys_only = Batch(entries.keys, entries.keys, None, 1, self._keys)
        wave = self._wave.describe(keys_only, self._locate(tables))
        with self._gpu.current_stream() as stream:
            for level, own in enumerate(runs):
                if own:
                    blocks = ceil_div(own * self._width // packed.VECTOR, THREADS)
                    self._gpu.launch(self._kernels["sum_runs"], blocks, stream, record, c_int(level))
            self._gpu.launch(self._kernels[kernel], ceil_div(count, THREADS), stream, wave.record, record, *arguments)

    @functools.cached_property
    def _kernels(self) -> dict[str, Kernel]:
        hashed = any(feature.maps_ids for feature in self._layout.features)
        constants = entry_constants(self._width, hashed, self._layout.sequences)
        names = "list_entries", "sum_runs", "step_entries", "write_gradients"
        return {name: self._gpu.kernel("hot/entries.cu", name, constants, THREADS) for name in names}

    def _locate(self, tables: Tables) -> Addresses:
        own = self._without_cores.get(tables) if tables.stays else None
        if own is None:
            each = list(map(_without_parameters, tables.each))
            own = tables.with_each(each, stays=tables.stays)
            if tables.stays:
                self._without_cores[tables] = own
        return self._locator(own)
