"""What a lookup computes: its tables, and the part of the output that each feature fills."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from flowtt_torchrec.tt.shape import NUM_CORES, TTShape

# Each core's gradient and each row of a sequence starts on a multiple of this many floats, which kernels move at once.
ALIGNMENT = 4
# The kernels hold a feature's padding id in 32 bits.
MAX_PADDING = 2**31 - 1


@dataclass(frozen=True)
class DenseShape:
    """The shape of a table that has no cores."""

    rows: int
    dim: int


@dataclass(frozen=True)
class Feature:
    """The bags of one key of a batch, pooled over one table.

    Id `i` names row `rows[i]`, and the output holds `columns`; both default to the whole table.
    With `hashed`, any id is first hashed into `rows`. The id `padding`, up to `MAX_PADDING`, contributes zeros.
    """

    table: int
    key: int
    mean: bool = False
    rows: range | None = None
    columns: range | None = None
    hashed: bool = False
    padding: int | None = None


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
    padding: int | None

    @property
    def maps_ids(self) -> bool:
        """Whether an id may stand for anything but the row of its own number."""
        return self.hashed or self.padding is not None


class Layout:
    """The tables' names and shapes, their features in output order, and each parameter's place in the flat gradient.

    A pooled output has a row for each sample, with the features side by side. That of `sequences` has a row for each
    id, at the id's position, so each key must have exactly one feature. Its rows are whole, with the padding of `q`,
    and the caller cuts out each feature's columns.

    `hot_widths` has the width of each table's packed hot rows, or 0. Those have no part in the flat gradient.
    """

    def __init__(
        self,
        names: Sequence[str],
        shapes: Sequence[TTShape | DenseShape],
        features: Sequence[Feature],
        sequences: bool = False,
        hot_rows: Sequence[int] = (),
        hot_widths: Sequence[int] = (),
    ) -> None:
        self.hot_rows = tuple(hot_rows) or (0,) * len(shapes)
        # The place of each table that has hot rows among those that do.
        self.hot_place = dict(zip(itertools.compress(itertools.count(), self.hot_rows), itertools.count()))
        self.hot_widths = tuple(hot_widths) or (0,) * len(shapes)
        self.packed_place = {table: place for table, place in self.hot_place.items() if self.hot_widths[table]}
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
                PlacedFeature(
                    feature.table, feature.key, feature.mean, rows, columns, output, feature.hashed, feature.padding
                )
            )
            self.width += 0 if sequences else len(columns)
        if sequences:
            widest = max((math.prod(each.q) if isinstance(each, TTShape) else each.dim for each in shapes), default=0)
            self.width = widest + -widest % ALIGNMENT
        self.core_shapes = [core for shape in self.tt_shapes.values() for core in shape.core_shapes]
        hot_shapes = [(0, 0) if self.hot_widths[table] else self.hot_shape(table) for table in self.hot_place]
        self._gradient_shapes = [*self.core_shapes, *hot_shapes]
        *self.gradient_offsets, self.gradient_size = gradient_offsets(self._gradient_shapes)
        # The table of each core, and then that of each hot weight.
        self.parameter_tables = [table for table, shape in self.tt_shapes.items() for _ in shape.p]
        self.parameter_tables += self.hot_place
        self.outer_gradient_size = self.gradient_offsets[1] if self.core_shapes else 0
        self.packed_parameters = frozenset(map(self.hot_parameter, self.packed_place))

    def hot_shape(self, table: int) -> tuple[int, int]:
        return self.hot_rows[table], self.hot_widths[table] or self.shapes[table].dim

    def hot_parameter(self, table: int) -> int:
        """The index of its hot weight in `Tables.parameters`."""
        return len(self.core_shapes) + self.hot_place[table]

    def split_gradient(self, flat: Tensor) -> list[Tensor]:
        """Views of a flat gradient, one for each parameter. That of a packed weight is empty."""
        each = zip(self.gradient_offsets, self._gradient_shapes, strict=True)
        return [flat[at : at + math.prod(shape)].view(shape) for at, shape in each]

    def features_in(self, tables: Iterable[int]) -> list[PlacedFeature]:
        """The features that read `tables`, table by table."""
        return [self.features[index] for table in tables for index in self.features_of[table]]

    def output_shape(self, lookups: int, batch_size: int) -> tuple[int, int]:
        return lookups if self.sequences else batch_size, self.width

    def reduced(self) -> "Layout":
        """The same lookup from three cores for each table."""
        shapes = [shape.reduced if isinstance(shape, TTShape) else shape for shape in self.shapes]
        return Layout(self.names, shapes, self._given, self.sequences, self.hot_rows, self.hot_widths)

    def without_cores(self, pooled: Sequence[Feature] | None = None) -> "Layout":
        """For work on the hot rows alone: the same features, or else the `pooled` ones."""
        shapes = [DenseShape(shape.rows, shape.dim) for shape in self.shapes]
        if pooled is None:
            return Layout(self.names, shapes, self._given, self.sequences, self.hot_rows, self.hot_widths)
        return Layout(self.names, shapes, pooled, False, self.hot_rows, self.hot_widths)


def _part(table: str, part: range | None, size: int) -> range:
    if part is None:
        return range(size)
    if part.step != 1 or not 0 <= part.start <= part.stop <= size:
        raise ValueError(f"table {table!r}: {part} is not a contiguous part of range({size})")
    return part


# The kinds of parameter, in the order that they have in the flat gradient.
OUTER, MIDDLE, HOT = range(3)


def kind_of(index: int, shape: Sequence[int]) -> int:
    """Of the parameter at `index` in `Tables.parameters`."""
    return HOT if len(shape) == 2 else MIDDLE if index % NUM_CORES == 1 else OUTER


def gradient_offsets(shapes: Sequence[Sequence[int]]) -> list[int]:
    """Where each parameter starts in the flat gradient, followed by that gradient's size."""
    offsets, end = [0] * len(shapes), 0
    for _, index in sorted((kind_of(index, shape), index) for index, shape in enumerate(shapes)):
        size = math.prod(shapes[index])
        offsets[index], end = end, end + size + -size % ALIGNMENT
    return [*offsets, end]
