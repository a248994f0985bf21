"""The format of 8-bit hot rows, which are called packed: their index, their values, and how those are rounded.

A row of the table is `quotient * buckets + remainder`. It can sit in the 16 slots of the bucket
`(remainder + hash(quotient)) % buckets`, so a slot need only hold its tag, which is one more than the quotient.

A slot's values are its int8 codes times a unit, which its one-byte scale names. Rounding is stochastic, with noise from
a hash of the slot, the column and the number of earlier roundings. So it is the same on every device and every rank,
and after a checkpoint. csrc/hot/packed.cuh does the same on a GPU.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import hashed_ids

WAYS = 16
# Tags and counts are int16 values that are not negative.
MAX_TAG = MAX_COUNT = 2**15 - 1
MAX_SLOTS = 2**30
# An index ends with the clock, the roundings, and two spare words.
COUNTER_WORDS = 4
# The tag, the count and the scale.
INDEX_BYTES = 5
# Codes come in fours, which share one hash for their noise.
VECTOR = 4
NOISE_BITS = 15
MAX_CODE = 127
# The unit of scale `s` is the float with the bits `UNIT_BITS + (s << SCALE_SHIFT)`: eight to an octave from 2^-30 on.
# So a row reaches 476, and steps of 1e-9 count. Scale 0 marks a row that is still 0, and has never been written.
UNIT_BITS, SCALE_SHIFT, MAX_SCALE = (127 - 30) << 23, 20, 255
# Work on all slots takes this many values at a time, which bounds its scratch memory.
PIECE_VALUES = 2**23
# The kernels take the above from here, as macros.
CONSTANTS = {"UNIT_BITS": UNIT_BITS, "SCALE_SHIFT": SCALE_SHIFT, "NOISE_BITS": NOISE_BITS}


def half_width(dim: int) -> int:
    """The default width: half of `dim` columns, rounded up to whole vectors."""
    return VECTOR * -(-dim // (2 * VECTOR))


def index_words(slots: int) -> int:
    """The length of the int64 tensor that holds an `Index`."""
    return COUNTER_WORDS + slots * INDEX_BYTES // 8


def packed_bytes(slots: int, width: int) -> int:
    return slots and slots * width + 8 * index_words(slots)


def slot_range(rows: int) -> range:
    """The numbers of slots that a table of `rows` can have. With fewer, a tag would not fit its bits."""
    return range(WAYS * -(-rows // MAX_TAG), min(rows + WAYS - 1, MAX_SLOTS) + 1, WAYS)


def slots_within(size: float, rows: int, width: int) -> int:
    """The most slots of a table of `rows` that take at most `size` bytes, or 0 if too few fit."""
    allowed = slot_range(rows)
    fitting = int(size - 8 * COUNTER_WORDS) // (width + INDEX_BYTES) // WAYS * WAYS
    if not allowed or fitting < allowed[0]:
        return 0
    return min(fitting, allowed[-1])


def bucket_offsets(tags: Tensor, buckets: int) -> Tensor:
    """A hash of each tag below `buckets`, in arithmetic of 32 bits, which costs a GPU little."""
    mixed = tags * 0x9E3779B1 & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6D & 0xFFFFFFFF
    return mixed * buckets >> 32


def at(slots: Tensor) -> tuple[Tensor, Tensor]:
    """What indexes `slots` in the parts of an `Index`."""
    return slots // WAYS, slots % WAYS


def _of_slots(part: Tensor, slots: Tensor | slice) -> Tensor:
    """A slice must have whole buckets."""
    if isinstance(slots, Tensor):
        return part[at(slots)]
    first, end, _ = slots.indices(part.numel())
    return part[first // WAYS : end // WAYS].flatten()


class Index(NamedTuple):
    """The parts of an index. All zeros is an empty one.

    It starts with 64 bytes for each bucket, which a GPU reads from its memory in one access: the tags, the scales and
    the low bytes of the counts. The high bytes of all counts follow, and then the two counters.

    Attributes:
        tags: int16 `[buckets, WAYS]`; 0 for an empty slot.
        scales: uint8, of the same shape.
        low_counts, high_counts: likewise, the two bytes of each slot's recent lookups.
        clock: int64, the ids counted so far.
        roundings: int64, how often the rows have been stepped or written.
    """

    tags: Tensor
    scales: Tensor
    low_counts: Tensor
    high_counts: Tensor
    clock: Tensor
    roundings: Tensor

    @classmethod
    def of(cls, index: Tensor) -> "Index":
        """Views of `index`, through which it changes without autograd's notice."""
        index = index.data
        buckets = (len(index) - COUNTER_WORDS) * 8 // (INDEX_BYTES * WAYS)
        records, high_counts, _ = index.view(torch.uint8).split([4 * WAYS * buckets, WAYS * buckets, 8 * COUNTER_WORDS])
        tags = records.view(torch.int16).view(buckets, 2 * WAYS)[:, :WAYS]
        _, _, scales, low_counts = records.view(buckets, 4, WAYS).unbind(1)
        counters = index[-COUNTER_WORDS:]
        return cls(tags, scales, low_counts, high_counts.view(buckets, WAYS), counters[0], counters[1])

    def counts_at(self, where: Any) -> Tensor:
        """`where` has buckets, or comes from `at`."""
        return self.high_counts[where].long() << 8 | self.low_counts[where]

    def set_counts(self, where: Any, counts: Tensor) -> None:
        self.low_counts[where] = (counts & 0xFF).byte()
        self.high_counts[where] = (counts >> 8).byte()

    def scales_of(self, slots: Tensor | slice) -> Tensor:
        return _of_slots(self.scales, slots)

    def is_held(self, slots: Tensor | slice) -> Tensor:
        return _of_slots(self.tags, slots) > 0

    def place_of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The bucket and the tag of each of `rows`."""
        tags = rows // len(self.tags) + 1
        return (rows + bucket_offsets(tags, len(self.tags))) % len(self.tags), tags

    def ways_with(self, buckets: Tensor, tags: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each of `buckets` has its one of `tags`, and the slot in which, or else the bucket's first."""
        found, ways = (self.tags.index_select(0, buckets) == tags.short()[:, None]).max(1)
        return found, buckets * WAYS + ways

    def find(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The places among `rows` of the hot ones, and their slots."""
        found, slots = self.ways_with(*self.place_of(rows))
        places = found.nonzero()[:, 0]
        return places, slots[places]

    @property
    def keys(self) -> Tensor:
        """For each slot one more than its row, or 0."""
        tags = self.tags.long()
        buckets = torch.arange(len(tags), device=tags.device)[:, None]
        rows = (tags - 1) * len(tags) + (buckets - bucket_offsets(tags, len(tags))) % max(len(tags), 1)
        return torch.where(tags > 0, rows + 1, 0).flatten()

    def held(self) -> tuple[Tensor, Tensor]:
        """The hot rows, and their slots."""
        keys = self.keys
        slots = keys.nonzero()[:, 0]
        return keys[slots] - 1, slots

    def is_sound(self, rows: int) -> bool:
        """Whether it names only rows of a table of `rows`, and each at most once."""
        if self.clock < 0 or self.high_counts.max() > MAX_COUNT >> 8 or self.tags.min() < 0:
            return False
        last_bucket, last_tag = self.place_of(self.clock.new_tensor([rows - 1]))
        if self.tags.max() > last_tag:
            return False
        # Only the first remainders exist under the last tag.
        buckets = (self.tags == last_tag).nonzero()[:, 0]
        if ((last_bucket - buckets) % len(self.tags) > (rows - 1) % len(self.tags)).any():
            return False
        for piece in self.tags.split(PIECE_VALUES // WAYS):
            ascending = piece.sort(1).values
            if ((ascending.diff() == 0) & (ascending[:, 1:] > 0)).any():
                return False
        return True


def units_of(scales: Tensor) -> Tensor:
    """A column with the value of code 1 under each of `scales`."""
    bits = (scales.int() << SCALE_SHIFT) + UNIT_BITS
    return bits.view(torch.float32).masked_fill(scales == 0, 0)[:, None]


class Rows(NamedTuple):
    """The packed rows of one table. `codes` is int8 `[slots, width]`."""

    codes: Tensor
    index: Index  # type: ignore[assignment]

    @classmethod
    def of(cls, codes: Tensor, index: Tensor) -> "Rows":
        return cls(codes.data, Index.of(index))

    def values(self, slots: Tensor | slice = slice(None)) -> Tensor:
        """The fp32 values of `slots`."""
        return self.codes[slots].float().mul_(units_of(self.index.scales_of(slots)))

    def pieces(self) -> Iterator[slice]:
        """All slots, a few buckets at a time."""
        size = self._piece_size
        for first in range(0, len(self.codes), size):
            yield slice(first, min(first + size, len(self.codes)))

    def round_into(self, slots: Tensor, values: Tensor, chosen: Tensor) -> None:
        """Store `values` in those of the distinct `slots` that are `chosen`. The caller then adds to `roundings`."""
        vectors = values.shape[1] // VECTOR
        places = slots[:, None] * vectors + torch.arange(vectors, device=slots.device)
        hashes = hashed_ids(places + hashed_ids(self.index.roundings, 2**62), 2**62)
        shifts = NOISE_BITS * torch.arange(VECTOR, device=slots.device)
        draws = (hashes[:, :, None] >> shifts).short().flatten(1) & 2**NOISE_BITS - 1
        self._store(slots, values, (draws + 0.5) / 2**NOISE_BITS, chosen)

    def write(self, values: Tensor) -> None:
        """Give all slots that are not empty these values. A row that is not finite stays as it is."""
        for piece in self.pieces():
            own = values[piece].to(self.codes.device, torch.float32)
            # Values that have the present unit need no rounding, so a copy of packed rows is exact.
            units = units_of(self.index.scales_of(piece))
            codes = (own / units).nan_to_num_(0).round_().clamp_(-MAX_CODE, MAX_CODE)
            is_held = self.index.is_held(piece)
            is_exact = (codes * units == own).all(1) & is_held
            self.codes[piece] = torch.where(is_exact[:, None], codes.char(), self.codes[piece])
            chosen = is_held & ~is_exact & own.isfinite().all(1)
            slots = torch.arange(piece.start, piece.stop, device=own.device)
            if own.is_cpu:
                slots, own, chosen = slots[chosen], own[chosen], chosen[chosen]
            self.round_into(slots, own, chosen)
        self.index.roundings.add_(1)

    def fill(self, rows: Tensor, addends: Tensor, count: int) -> Tensor:
        """Replace what it holds by the distinct `rows`, each with this `count`. Returns the addends that they get.

        A bucket takes the first WAYS of its rows.
        """
        for part in self.codes, *self.index:
            part.zero_()
        buckets, tags = self.index.place_of(rows)
        ascending, by_bucket = buckets.sort(stable=True)
        ways = torch.arange(len(rows), device=rows.device) - torch.searchsorted(ascending, ascending)
        fits = ways < WAYS
        kept = by_bucket[fits]
        slots = (ascending * WAYS + ways)[fits]
        self.index.tags[at(slots)] = tags[kept].short()
        self.index.set_counts(at(slots), torch.full_like(slots, count))
        padding = self.codes.shape[1] - addends.shape[1]
        stored = torch.zeros_like(addends)
        for own, places in zip(slots.split(self._piece_size), kept.split(self._piece_size), strict=True):
            values = torch.nn.functional.pad(addends[places].float(), (0, padding))
            self._store(own, values, 0.5, values.isfinite().all(1))
            stored[places] = torch.nn.functional.pad(self.values(own), (0, -padding)).to(addends.dtype)
        return stored

    def drop(self, rows: Tensor) -> None:
        """Empty the slots of those of `rows` that are hot. It does not wait for the device."""
        found, slots = self.index.ways_with(*self.index.place_of(rows))
        # A row that is not hot names its bucket's first slot, which may be one to drop.
        ascending, order = (2 * slots + ~found).sort()
        drops = found[order][torch.searchsorted(ascending, 2 * slots)]
        for part in self.index.tags, self.index.scales, self.index.low_counts, self.index.high_counts:
            part[at(slots)] = part[at(slots)].masked_fill_(drops, 0)

    @property
    def _piece_size(self) -> int:
        return max(PIECE_VALUES // (self.codes.shape[1] * WAYS), 1) * WAYS

    def _store(self, slots: Tensor, values: Tensor, noise: Tensor | float, chosen: Tensor) -> None:
        # The least scale under which the largest value has a code.
        bits = (values.abs().amax(1) * (1 / MAX_CODE)).view(torch.int32).long()
        scales = ((bits - UNIT_BITS + 2**SCALE_SHIFT - 1) >> SCALE_SHIFT).clamp_(1, MAX_SCALE).byte()
        codes = (values * units_of(scales).reciprocal_()).add_(noise).floor_().clamp_(-MAX_CODE, MAX_CODE)
        self.codes[slots] = torch.where(chosen[:, None], codes.char(), self.codes[slots])
        where = at(slots)
        self.index.scales[where] = torch.where(chosen, scales, self.index.scales[where])
