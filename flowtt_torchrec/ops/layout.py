"""What a lookup computes: its tables, and the part of the output that each feature fills."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from flowtt_torchrec.tt.shape import NUM_CORES, TTShape

# Each core's gradient and each row of a sequence starts on a multiple of this many floats, which kernels move at once.
ALIGNMENT = 4


@dataclass(frozen=True)
class DenseShape:
    """The shape of a table that has no cores."""

    rows: int
    dim: int


@dataclass(frozen=True)
class Feature:
    """The bags of one key of a batch, pooled over one table.

    Id `i` names row `rows[i]`, and the output holds `columns`; both default to the whole table.
    With `hashed`, any id is first hashed into `rows`.
    """

    table: int
    key: int
    mean: bool = False
    rows: range | None = None
    columns: range | None = None
    hashed: bool = False


@dataclass(frozen=True)
class PlacedFeature:
    """A feature with its defaults filled in and its first column in the output."""

    table: int
    key: int
    mean: bool
    rows: range
    columns: range
    output: int
    hashed: bool


class Layout:
    """The tables' names and shapes, their features in output order, and each core's place in the flat gradient.

    A pooled output has a row for each sample, with the features side by side. That of `sequences` has a row for each
    id, at the id's position, so each key must have exactly one feature. Its rows are whole, with the padding of `q`,
    and the caller cuts out each feature's columns.
    """

    def __init__(
        self,
        names: Sequence[str],
        shapes: Sequence[TTShape | DenseShape],
        features: Sequence[Feature],
        sequences: bool = False,
    ) -> None:
        self.sequences, self._given = sequences, features
        self.names = tuple(names)
        self.shapes = tuple(shapes)
        self.tt_shapes = {table: shape for table, shape in enumerate(shapes) if isinstance(shape, TTShape)}
        self.depths = [len(shape.p) for shape in self.tt_shapes.values()]
        self.first_core = dict(zip(self.tt_shapes, itertools.accumulate(self.depths, initial=0), strict=False))
        self.features: list[PlacedFeature] = []
        self.features_of: list[list[int]] = [[] for _ in shapes]
        self.width = 0
        for feature in features:
            name, shape = names[feature.table], shapes[feature.table]
            rows, columns = _part(name, feature.rows, shape.rows), _part(name, feature.columns, shape.dim)
            output = columns.start if sequences else self.width
            self.features_of[feature.table].append(len(self.features))
            self.features.append(
                PlacedFeature(feature.table, feature.key, feature.mean, rows, columns, output, feature.hashed)
            )
            self.width += 0 if sequences else len(columns)
        if sequences:
            widest = max((math.prod(each.q) if isinstance(each, TTShape) else each.dim for each in shapes), default=0)
            self.width = widest + -widest % ALIGNMENT
        self.core_shapes = [core for shape in self.tt_shapes.values() for core in shape.core_shapes]
        *self.gradient_offsets, self.gradient_size = gradient_offsets(map(math.prod, self.core_shapes))
        self.outer_gradient_size = self.gradient_offsets[1] if self.core_shapes else 0

    def output_shape(self, lookups: int, batch_size: int) -> tuple[int, int]:
        return lookups if self.sequences else batch_size, self.width

    def reduced(self) -> "Layout":
        """The same lookup from three cores for each table."""
        shapes = [shape.reduced if isinstance(shape, TTShape) else shape for shape in self.shapes]
        return Layout(self.names, shapes, self._given, self.sequences)


def _part(table: str, part: range | None, size: int) -> range:
    if part is None:
        return range(size)
    if part.step != 1 or not 0 <= part.start <= part.stop <= size:
        raise ValueError(f"table {table!r}: {part} is not a contiguous part of range({size})")
    return part


def gradient_offsets(sizes: Iterable[int]) -> list[int]:
    """Where each core starts in the flat gradient, followed by that gradient's size. The middle cores come last."""
    padded = [size + -size % ALIGNMENT for size in sizes]
    offsets, end = [0] * len(padded), 0
    for index in sorted(range(len(padded)), key=is_middle_core):
        offsets[index], end = end, end + padded[index]
    return [*offsets, end]


def is_middle_core(index: int) -> bool:
    return index % NUM_CORES == 1


def split_gradient(flat: Tensor, cores: Sequence[Tensor]) -> list[Tensor]:
    """Views of a flat gradient, one per core."""
    offsets = gradient_offsets(core.numel() for core in cores)
    return [flat[at : at + core.numel()].view(core.shape) for at, core in zip(offsets, cores, strict=False)]
