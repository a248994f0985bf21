"""Hot rows in fp32: trainable dense addends for the rows of a TT table that were looked up most of late.

A row can sit only in the slots of the bucket that it hashes to. Each upkeep counts a sample of a batch, and may replace
the least used slot of each bucket by a row that missed. Everything is integer arithmetic on hashes, so every device
comes to the same index. csrc/common/hot.cuh and csrc/backward/upkeep.cu do the same on a GPU.

ops/packed.py has the 8-bit form. The functions that take a stored index serve both forms.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from flowtt_torchrec.ops import packed
from flowtt_torchrec.ops.batch import hashed_ids
from flowtt_torchrec.ops.member import Group

# Keeps a count, and the number of a slot, within 32 bits.
MAX_HOT_ROWS = 2**30
# The slots of a bucket, unless `fill` has moved its edges.
WAYS = 16
# An upkeep counts at most this many ids of each feature.
SAMPLE = 16_384
# Counts are halved whenever this many ids for each slot have been counted, or the second number in all.
HALF_LIFE, MAX_HALF_LIFE = 32, 2**29
# A nomination is a random priority from 1 to DRAWS - 1, above the bits of a row.
DRAWS, ROW_BITS = 2**15, 48
# Keeps the squares of counts, times DRAWS, within 64 bits.
MAX_COMPARED = 2**20
# The flags of a slot: its optimizer state is still that of an earlier row; the latest upkeep filled it.
STALE, NEW = 1, 2
# The kernels take the above from here, as macros.
CONSTANTS = {
    "SAMPLE": SAMPLE,
    "HALF_LIFE": HALF_LIFE,
    "MAX_HALF_LIFE": MAX_HALF_LIFE,
    "DRAWS": DRAWS,
    "ROW_BITS": ROW_BITS,
    "MAX_COMPARED": MAX_COMPARED,
}


def buckets_of(slots: int) -> int:
    return max(slots // WAYS, 1)


def index_words(slots: int) -> int:
    """The length of the int64 tensor that holds an `Index`."""
    return 1 + slots + -(-(4 * slots + 4 * (buckets_of(slots) + 1) + slots) // 8)


def hot_bytes(slots: int, dim: int, packed_width: int = 0) -> int:
    """Those of fp32 rows of `dim` columns, or with a `packed_width` those of 8-bit rows."""
    if packed_width:
        return packed.packed_bytes(slots, packed_width)
    return slots and 4 * slots * dim + 8 * index_words(slots)


class Index(NamedTuple):
    """The parts of an index, in the order in which they are stored. All zeros is an empty one.

    Attributes:
        clock: int64, the ids counted so far.
        keys: int64, for each slot one more than its row, or 0.
        counts: int32, for each slot its recent lookups.
        shifts: int32, for each bucket and for the end, how far it starts from where equal buckets would.
        flags: uint8, for each slot.
    """

    clock: Tensor
    keys: Tensor
    counts: Tensor
    shifts: Tensor
    flags: Tensor

    @classmethod
    def of(cls, index: Tensor, slots: int) -> "Index":
        """Views of `index`, through which it changes without autograd's notice."""
        index, edges = index.data, buckets_of(slots) + 1
        rest = index[1 + slots :].view(torch.int32)
        flags = rest[slots + edges :].view(torch.uint8)[:slots]
        return cls(index[0], index[1 : 1 + slots], rest[:slots], rest[slots : slots + edges], flags)

    def bucket_of(self, rows: Tensor) -> Tensor:
        return hashed_ids(rows, len(self.shifts) - 1)

    def start_of(self, buckets: Tensor) -> Tensor:
        return buckets * len(self.keys) // (len(self.shifts) - 1) + self.shifts[buckets]

    def ways_of(self, buckets: Tensor) -> tuple[Tensor, Tensor]:
        """A line of slots for each of `buckets`, in which a short one repeats its last, and whether it has any."""
        first, end = self.start_of(buckets), self.start_of(buckets + 1)
        ways = torch.arange(max(int((end - first).max()), 1) if len(buckets) else 1, device=buckets.device)
        return torch.minimum(first[:, None] + ways, end[:, None] - 1).clamp_(min=0), end > first

    def find(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The places among `rows` of the hot ones, and their slots."""
        ways, _ = self.ways_of(self.bucket_of(rows))
        found, way = (self.keys.take(ways) == rows[:, None] + 1).max(1)
        return found.nonzero()[:, 0], ways.gather(1, way[:, None])[found, 0]

    def held(self) -> tuple[Tensor, Tensor]:
        """The hot rows, and their slots."""
        slots = self.keys.nonzero()[:, 0]
        return self.keys[slots] - 1, slots

    def is_sound(self, rows: int) -> bool:
        """Whether its buckets tile its slots, and each row of a table of `rows` is at most once in its own."""
        starts = self.start_of(torch.arange(len(self.shifts), device=self.keys.device))
        if self.clock < 0 or self.counts.min() < 0 or self.shifts[0] or self.shifts[-1] or starts.diff().min() < 0:
            return False
        held, slots = self.held()
        inside = torch.searchsorted(starts, slots, right=True) - 1 == self.bucket_of(held)
        return bool((inside & (held >= 0) & (held < rows)).all()) and len(held.unique()) == len(held)


def sample(count: int, clock: int, device: torch.device) -> Tensor:
    """The places of the ids that an upkeep counts among a feature's `count`: one from each of equal runs."""
    size = min(count, SAMPLE)
    draws = torch.arange(size, device=device)
    return (draws * count + hashed_ids(draws + clock, count)) // size if count else draws


def upkeep(weight: Tensor, index: Index, rows: Tensor, draws: Tensor) -> None:
    """Count the sampled `rows`, and admit some that missed. `draws` has each one's place in its feature's sample."""
    slots, clock = len(weight), int(index.clock)
    hits, found = index.find(rows)
    index.counts.index_add_(0, found, torch.ones_like(found, dtype=torch.int32))
    missed = torch.ones_like(rows, dtype=torch.bool).index_fill_(0, hits, False)
    misses, draws = rows[missed], draws[missed]

    # Each bucket nominates one of its misses at random, so a frequent row is the likeliest.
    buckets, own = index.bucket_of(misses).unique(return_inverse=True)
    priorities = hashed_ids((draws + clock) * SAMPLE + misses, DRAWS - 1) + 1
    nominees = torch.zeros_like(buckets).scatter_reduce_(0, own, priorities << ROW_BITS | misses, "amax")
    nominees &= 2**ROW_BITS - 1
    votes = torch.zeros_like(buckets).index_add_(0, own, (nominees[own] == misses).long())

    # It replaces the least used slot with the probability (votes / (count + 1))^2. An empty slot comes first.
    ways, has_slots = index.ways_of(buckets)
    keys = index.keys.take(ways)
    least, way = torch.where(keys > 0, index.counts.take(ways) + 1, 0).min(1)
    # Another process that shares the index may have admitted the nominee meanwhile.
    has_slots &= (keys != nominees[:, None] + 1).all(1)
    ours, theirs = votes.clamp(max=MAX_COMPARED), least.long().clamp(max=MAX_COMPARED)
    admitted = has_slots & (hashed_ids(nominees + clock, DRAWS) * theirs**2 < DRAWS * ours**2)
    taken = ways.gather(1, way[:, None])[admitted, 0]
    index.keys[taken], index.counts[taken] = nominees[admitted] + 1, votes[admitted].int()
    index.flags.bitwise_and_(STALE)[taken] = STALE | NEW
    weight.data[taken] = 0

    half_life = min(HALF_LIFE * slots, MAX_HALF_LIFE)
    if (clock + len(rows)) // half_life > clock // half_life:
        index.counts.bitwise_right_shift_(1)
    index.clock.add_(len(rows))


@torch.no_grad()
def fill(weight: Tensor, index: Index, rows: Tensor, addends: Tensor) -> None:
    """Replace what the hot rows hold by the distinct `rows`. Each bucket gets as many slots as it needs."""
    slots, buckets = len(weight), len(index.shifts) - 1
    for part in weight, *index:
        part.zero_()
    own, by_bucket = index.bucket_of(rows).sort(stable=True)
    edges = torch.arange(buckets + 1, device=rows.device)
    spare = edges * (slots - len(rows)) // buckets
    index.shifts.copy_(torch.searchsorted(own, edges) + spare - edges * slots // buckets)
    taken = torch.arange(len(rows), device=rows.device) + spare[own]
    index.keys[taken], index.counts[taken], index.flags[taken] = rows[by_bucket] + 1, HALF_LIFE, STALE
    weight[taken] = addends[by_bucket].to(weight.dtype)


def drop(weight: Tensor, index: Index, rows: Tensor) -> None:
    """Empty the slots of those of `rows` that are hot. It neither waits for the device nor tells autograd."""
    if not len(rows):
        return
    ascending = rows.sort().values + 1
    nearest = ascending[torch.searchsorted(ascending, index.keys).clamp_(max=len(rows) - 1)]
    dropped = (nearest == index.keys) & (index.keys > 0)
    index.keys.masked_fill_(dropped, 0)
    index.counts.masked_fill_(dropped, 0)
    weight.data.masked_fill_(dropped[:, None], 0)


def is_packed(stored_index: Tensor, slots: int) -> bool:
    return slots % packed.WAYS == 0 and len(stored_index) == packed.index_words(slots)


def clock_of(stored_index: Tensor, slots: int) -> Tensor:
    if is_packed(stored_index, slots):
        return packed.Index.of(stored_index).clock
    return Index.of(stored_index, slots).clock


def keys_of(stored_index: Tensor, slots: int) -> Tensor:
    """For each slot one more than its row, or 0."""
    if is_packed(stored_index, slots):
        return packed.Index.of(stored_index).keys
    return Index.of(stored_index, slots).keys


def stale_slots(weight: Tensor, stored_index: Tensor) -> Tensor:
    """Whether each slot has been given to another row since `restart_state`."""
    if is_packed(stored_index, len(weight)):
        return packed.Index.of(stored_index).scales.flatten() == 0
    return (Index.of(stored_index, len(weight)).flags & STALE).bool()


def starting_state(name: str, options: dict[str, Any]) -> Any:
    """The value at which a `torch.optim` class with `options` starts each element of its state `name`."""
    return options.get({"sum": "initial_accumulator_value", "step_size": "lr"}.get(name, ""), 0)


def fill_rows(values: Tensor, chosen: Tensor, value: float) -> None:
    """Set the `chosen` rows of `values`, which FSDP may have sharded."""
    by_row = chosen.view(-1, *[1] * (values.dim() - 1)).to(values.device)
    values.masked_fill_(sharded_like(values, by_row), value)


def sharded_like(model: Tensor, whole: Tensor) -> Tensor:
    """`whole`, which every rank has, with the placement of `model` if that is a `DTensor`."""
    if not isinstance(model, DTensor):
        return whole
    return distribute_tensor(whole, model.device_mesh, model.placements, src_data_rank=None)


def restart_state(weight: Tensor, stored_index: Tensor, groups: Sequence[Group]) -> None:
    """See to it that the optimizers of `groups` step no row with the state of the row whose slot it took."""
    stale = stale_slots(weight, stored_index)
    for group in groups:
        for name, value in group.optimizer.state.get(weight, {}).items():
            if isinstance(value, Tensor) and value.shape[:1] == stale.shape:
                fill_rows(value, stale, starting_state(name, group.options))
    if not is_packed(stored_index, len(weight)):
        Index.of(stored_index, len(weight)).flags.zero_()
