"""The device memory that a frozen model needs whatever forms its tables take."""

import gc
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from flowtt_torchrec.ops.cuda.graph import Capacity
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.serving.collection import FrozenCollection
from flowtt_torchrec.serving.plain_tables import stored_state
from flowtt_torchrec.serving.tables import PIECE_BYTES, Engine, allocation_bytes
from flowtt_torchrec.serving.traffic import Request

# Unless a size is stated, a graph is built for the largest sample up to this size.
MAX_DEFAULT_GRAPH_SIZE = 1024
# A graph has room for this many times the samples' ids per row.
GRAPH_HEADROOM = 1.5
# What the allocator may add to the few large tensors that a request holds at once.
SCRATCH_ROUNDING_BYTES = 8 * 2**20
# What describes a table to the kernels, for one lane of all engines that can exist at once.
DESCRIPTOR_BYTES_PER_TABLE = 16 * 1024
# How often the workspaces may be halved to meet a budget.
MAX_WORKSPACE_HALVINGS = 2


class Needs(NamedTuple):
    """In bytes, with every table in its least form.

    Attributes:
        scratch: what one request allocates while it runs.
        lane: all that each concurrent request takes.
        reserved: the whole.
        capacities: of each collection's graph, or None.
    """

    scratch: int
    lane: int
    reserved: int
    capacities: Sequence[Capacity | None]


def needs_of(
    module: nn.Module, collections: Sequence[FrozenCollection], scratch: int, graph_size: int | None, lanes: int
) -> Needs:
    capacities, graph_bytes = zip(*(plan_graph(each, graph_size) for each in collections), strict=True)
    lane = scratch + sum(graph_bytes) + descriptor_bytes(collections)
    return Needs(scratch, lane, lanes * lane + reserved_bytes(module, collections), capacities)


def scratch_bytes(
    calls: Sequence[Callable[[], object]], collections: Sequence[FrozenCollection], device: torch.device
) -> int:
    """Make each call once, and return the most that any allocates on a GPU."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        # Garbage that was freed during the calls would hide as much of their memory.
        gc.collect()
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats(device)
    for call in calls:
        call()
        for collection in collections:
            collection.log.wait()
    peak = torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before if on_gpu else 0
    return peak + min(peak, SCRATCH_ROUNDING_BYTES)


def plan_graph(collection: FrozenCollection, size: int | None) -> tuple[Capacity | None, int]:
    """What a graph should hold, if one pays, and the bytes of two: a rebalance builds one beside the live one.

    No placement has a larger graph than the least, in which every TT table is grouped.
    """
    batches = [request.batch for request in collection.log.requests()]
    if size is None:
        size = max((batch.size for batch in batches if batch.size <= MAX_DEFAULT_GRAPH_SIZE), default=0)
    if not size or not batches or collection.tables.layout.sequences:
        return None, 0
    keys, per_row = batches[0].keys, max(batch.ids.numel() / batch.size for batch in batches)
    # One-hot features leave no doubt about the number of ids.
    per_row = max(keys) + 1 if per_row <= max(keys) + 1 else GRAPH_HEADROOM * per_row
    capacity = Capacity(size, math.ceil(size * per_row), keys, collection.is_weighted())
    tables = collection.tables
    taken = Engine(tables, tables.least_forms, tables.least, capacity).graph_bytes
    return capacity if taken else None, 2 * taken


def descriptor_bytes(collections: Sequence[FrozenCollection]) -> int:
    return DESCRIPTOR_BYTES_PER_TABLE * sum(len(collection.tables.least) for collection in collections)


def reserved_bytes(module: nn.Module, collections: Sequence[FrozenCollection]) -> int:
    """The parameters, the cores, and one more request: the copy that is counted, or the one that a rebalance times."""
    total = sum(allocation_bytes(each.nbytes) for each in itertools.chain(module.parameters(), module.buffers()))
    # An order and a hot index are neither parameters nor buffers.
    total += sum(
        allocation_bytes(each.nbytes) for each in stored_state(module).values() if not each.is_floating_point()
    )
    for collection in collections:
        tables = collection.tables
        total += tables.least_bytes
        total += max((_request_bytes(each, tables.layout) for each in collection.log.requests()), default=0)
    return total + PIECE_BYTES


def _request_bytes(request: Request, layout: Layout) -> int:
    ids, offsets, weights, size, *_ = request.batch
    sizes = [tensor.nbytes for tensor in (ids, offsets, weights) if tensor is not None]
    return sum(map(allocation_bytes, [*sizes, 4 * math.prod(layout.output_shape(len(ids), size))]))
