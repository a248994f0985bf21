"""Builds a lookup with a batch, and compares its output and gradients with the reference."""

from dataclasses import dataclass

import torch

from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.layout import Feature
from flowtt_torchrec.ops.lookup import Lookup
from flowtt_torchrec.ops.table import Tables, tt_tables
from tests.reference import addends_of, assert_close, doubles, hashed, pool, rows_of


def draw_ids(kind, rows, count):
    if kind == "uniform":
        return torch.randint(rows, (count,))
    if kind == "equal":
        return torch.full((count,), rows - 1)
    popularity = (torch.rand(count, dtype=torch.float64) ** 6 * rows).long()
    return (popularity * 7919 + 13) % rows


@dataclass
class Case:
    lookup: Lookup
    cores: list
    ids: torch.Tensor
    lengths: torch.Tensor  # [keys, batch]
    weights: torch.Tensor | None
    orders: tuple = ()
    hots: tuple = ()  # the place, weight and index of each table with hot rows

    @classmethod
    def draw(cls, device, shapes, features=None, size=24, longest=5, ids="skewed", weighted=False, **options):
        features = features or [
            Feature(table, table, table % 2 == 1 and not options.get("sequences")) for table in range(len(shapes))
        ]
        lookup = Lookup([f"t{table}" for table in range(len(shapes))], shapes, features, **options)
        lengths = torch.randint(longest + 1, (1 + max(feature.key for feature in features), size))
        limits = [
            min((len(feature.rows) for feature in lookup.layout.features if feature.key == key), default=1)
            for key in range(len(lengths))
        ]
        values = torch.cat([draw_ids(ids, *pair) for pair in zip(limits, lengths.sum(1).tolist(), strict=True)])
        cores = [torch.randn(shape).to(device).requires_grad_() for shape in lookup.layout.core_shapes]
        weights = torch.randn(len(values)).to(device).requires_grad_() if weighted else None
        return cls(lookup, cores, values.to(device), lengths.to(device), weights)

    @property
    def parameters(self):
        return [*self.cores, *(weight for _, weight, _ in self.hots)]

    @property
    def offsets(self):
        return torch.nn.functional.pad(self.lengths.flatten().cumsum(0), (1, 0)).to(self.lengths.dtype)

    def batch(self):
        keys = tuple(range(1 + max(feature.key for feature in self.lookup.layout.features)))
        return Batch(self.ids, self.offsets, self.weights, self.lengths.shape[1], keys)

    def run(self):
        out = self.lookup(
            Tables(tt_tables(self.cores, self.orders, self.lookup.layout.depths, self.hots), self.cores[0].device),
            self.batch(),
        )
        return out[:, : self.lookup.layout.shapes[0].dim] if self.lookup.layout.sequences else out

    def expected(self, cores, weights):
        counts = self.lengths.sum(1).tolist()
        blocks, layout = [], self.lookup.layout
        for feature in layout.features:
            ids = self.ids.split(counts)[feature.key].long()
            ids = hashed(ids, len(feature.rows)) if feature.hashed else ids
            valid = (ids >= 0) & (ids < len(feature.rows))
            ids = ids * valid + feature.rows.start
            if self.orders and self.orders[feature.table] is not None:
                ids = self.orders[feature.table][ids]
            rows = rows_of(cores[layout.first_core[feature.table] :][: layout.depths[feature.table]], ids)
            if feature.table in layout.hot_place:
                place = layout.hot_place[feature.table]
                rows = rows[:, : layout.shapes[feature.table].dim]
                rows = rows + addends_of(cores[len(self.cores) + place], self.hots[place][2], ids)
            rows = rows[:, feature.columns.start : feature.columns.stop] * valid[:, None]
            own = None if weights is None else weights.split(counts)[feature.key]
            blocks.append(rows if layout.sequences else pool(rows, self.lengths[feature.key], own, feature.mean))
        return torch.cat(blocks, dim=0 if layout.sequences else 1)

    def check(self, magnitude=1.0):
        inputs = self.parameters if self.weights is None else [*self.parameters, self.weights]
        exact = doubles(inputs)
        actual, expected = self.run(), self.expected(exact, None if self.weights is None else exact[-1])
        assert_close(actual, expected)
        grad = magnitude * torch.randn_like(actual)
        gradients = torch.autograd.grad(actual, inputs, grad)
        wanted = torch.autograd.grad(expected, exact, grad.double(), allow_unused=True, materialize_grads=True)
        for pair in zip(gradients, wanted, strict=True):
            assert_close(*pair)
