"""What a lookup computes: its tables, and the block of output columns that each feature fills."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from flowtt_torchrec.tt.shape import NUM_CORES, TTShape

# Each core's gradient starts on a multiple of this many floats, so that kernels can add four at a time.
GRADIENT_ALIGNMENT = 4


@dataclass(frozen=True)
class DenseShape:
    """The shape of a table that has no cores."""

    rows: int
    dim: int


@dataclass(frozen=True)
class Feature:
    """The bags of one key of a batch, pooled over one table.

    Id `i` names row `rows[i]`, and the output holds `columns`; both default to the whole table.
    """

    table: int
    key: int
    mean: bool = False
    rows: range | None = None
    columns: range | None = None


@dataclass(frozen=True)
class PlacedFeature:
    """A feature with its defaults filled in and its first column in the output."""

    table: int
    key: int
    mean: bool
    rows: range
    columns: range
    output: int


class Layout:
    """The tables' names and shapes, their features in output order, and each core's place in the flat gradient."""

    def __init__(
        self, names: Sequence[str], shapes: Sequence[TTShape | DenseShape], features: Sequence[Feature]
    ) -> None:
        self.names = tuple(names)
        self.shapes = tuple(shapes)
        self.tt_shapes = {table: shape for table, shape in enumerate(shapes) if isinstance(shape, TTShape)}
        self.first_core = {table: NUM_CORES * place for place, table in enumerate(self.tt_shapes)}
        self.features: list[PlacedFeature] = []
        self.features_of: list[list[int]] = [[] for _ in shapes]
        self.width = 0
        for feature in features:
            name, shape = names[feature.table], shapes[feature.table]
            rows, columns = _part(name, feature.rows, shape.rows), _part(name, feature.columns, shape.dim)
            self.features_of[feature.table].append(len(self.features))
            self.features.append(PlacedFeature(feature.table, feature.key, feature.mean, rows, columns, self.width))
            self.width += len(columns)
        self.core_shapes = [core for shape in self.tt_shapes.values() for core in shape.core_shapes]
        *self.gradient_offsets, self.gradient_size = gradient_offsets(map(math.prod, self.core_shapes))
        self.outer_gradient_size = self.gradient_offsets[1] if self.core_shapes else 0


def _part(table: str, part: range | None, size: int) -> range:
    if part is None:
        return range(size)
    if part.step != 1 or not 0 <= part.start <= part.stop <= size:
        raise ValueError(f"table {table!r}: {part} is not a contiguous part of range({size})")
    return part


def gradient_offsets(sizes: Iterable[int]) -> list[int]:
    """Where each core starts in the flat gradient, followed by that gradient's size. The middle cores come last."""
    padded = [size + -size % GRADIENT_ALIGNMENT for size in sizes]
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
