"""Collections whose lookups use only PyTorch's own operators, so that their files run without this package.

This is no backend: a backend loops in Python over as many pieces as a batch needs, and no graph can hold that.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from flowtt_torchrec.modules.adapter import places_of, pooled_output
from flowtt_torchrec.modules.attachments import copy_with
from flowtt_torchrec.modules.collection import adapter_for, configs_of, tables_of
from flowtt_torchrec.modules.swap import Model, find_collections, refuse_meta, refuse_subclasses
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.ops.batch import hashed_ids

torch.fx.wrap("places_of")
torch.fx.wrap("pooled_output")


def portable(model: Model) -> Model:
    """Return a copy of an unsharded `model`, in evaluation mode, whose lookups use only PyTorch's own operators.

    TT tables stay compressed. A bad id contributes zeros, and is not reported. What `torch.export` or `torch.jit.trace`
    makes of the copy runs with libtorch alone.

    Raises:
        ValueError: if the model is sharded, is on the meta device, or holds no collection.

    Example::

        program = torch.export.export(portable(model), inputs)
    """
    advice = "load its checkpoint into an unsharded model, and make that portable"
    collections = find_collections(model, (EmbeddingBagCollection, EmbeddingCollection), advice)
    refuse_subclasses(collections)
    refuse_meta(model)
    twins: dict[Any, nn.Module] = {
        each: PortableSequences(each) if isinstance(each, EmbeddingCollection) else PortableBags(each)
        for each in collections
    }
    return copy_with(model, twins).eval().requires_grad_(False)


@torch.fx.wrap
def _bags(features: KeyedJaggedTensor) -> tuple[list[Tensor], Tensor]:
    """Each key's bag lengths, and the position of its first id. `offsets()` would call FBGEMM."""
    lengths = features.lengths().split(features.stride_per_key())
    counts = torch.stack([each.sum() for each in lengths])
    return list(lengths), counts.cumsum(0) - counts


@torch.fx.wrap
def _positions(bags: tuple[list[Tensor], Tensor], place: int) -> Tensor:
    """Those of one key's ids. Their number is a size and not a value, which a trace would take for a constant."""
    bag_of_id = torch.repeat_interleave(bags[0][place].long())
    return bags[1][place] + torch.arange(bag_of_id.size(0), device=bag_of_id.device)


def _sum_rows(rows: Tensor, places: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    """FX would write the default `norm_type` down as an integer, which TorchScript refuses."""
    return embedding_bag(places, rows, starts, norm_type=2.0, mode="sum", per_sample_weights=weights)


class _DenseRows(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.rows = nn.Parameter(weight.detach().clone()), len(weight)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Some rows, the place of each id among them, and whether each id is valid."""
        distinct, places = torch.unique(ids.clamp(0, self.rows - 1), return_inverse=True)
        return self.weight[distinct].float(), places, (ids >= 0) & (ids < self.rows)


class _Core(nn.Module):
    """Multiplies products of the earlier cores, `[rows, columns, rank]`, by each row's slice of this one."""

    def __init__(self, core: Tensor, stride: int) -> None:
        super().__init__()
        self.weight, self.stride = nn.Parameter(core.detach().clone()), stride
        self.slices, self.rank, self.factor, self.next_rank = core.shape

    def forward(self, products: Tensor, rows: Tensor) -> Tensor:
        digits = rows // self.stride % self.slices
        columns = products.size(1) * self.factor
        if self.rank == 1 or self.next_rank == 1:
            return (products @ self.weight[digits].flatten(2)).view(rows.size(0), columns, self.next_rank)
        # As a weighted sum of the slice's lines, which spares a copy of the slice for each row.
        lines = digits[:, None, None] * self.rank + torch.arange(self.rank, device=rows.device)
        lines = lines.expand_as(products).flatten()
        starts = torch.arange(rows.size(0) * products.size(1), device=rows.device) * self.rank
        matrix = self.weight.view(self.slices * self.rank, -1)
        sums = _sum_rows(matrix, lines, starts, products.flatten())
        return sums.view(rows.size(0), columns, self.next_rank)


class _TTRows(nn.Module):
    def __init__(self, table: TTTable) -> None:
        super().__init__()
        shape, device = table.shape, table.cores[0].device
        self.rows, self.dim, self.hashed = shape.rows, shape.dim, table.hashed
        strides = [int(torch.tensor(shape.p[k + 1 :]).prod()) for k in range(len(shape.p))]
        self.cores = nn.ModuleList(map(_Core, table.cores, strides))
        self.has_order, self.has_hot_rows = table.order is not None, bool(table.hot_rows)
        order = torch.zeros(1, dtype=torch.int32) if table.order is None else table.order
        self.order = nn.Buffer(order.to(device, copy=True))
        # Sorted by row, and ended by a row beyond the table.
        keys, addends = torch.tensor([shape.rows], device=device), torch.zeros(1, shape.dim, device=device)
        if table.hot_rows:
            rows, slots = table.hot.parts.held()
            keys, by_row = torch.cat([rows, keys]).sort()
            addends = torch.cat([table.hot.weight.detach()[slots], addends])[by_row]
        self.hot_keys, self.hot_weight = nn.Buffer(keys), nn.Parameter(addends)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As for dense rows."""
        if self.hashed:
            ids = hashed_ids(ids, self.rows)
        rows, places = torch.unique(ids.clamp(0, self.rows - 1), return_inverse=True)
        if self.has_order:
            rows = self.order[rows].long()
        products = torch.ones_like(rows, dtype=self.hot_weight.dtype)[:, None, None]
        for core in self.cores:
            products = core(products, rows)
        values = products[:, : self.dim, 0]
        if self.has_hot_rows:
            slots = torch.searchsorted(self.hot_keys, rows)
            values = values + torch.where((self.hot_keys[slots] == rows)[:, None], self.hot_weight[slots], 0.0)
        return values.float(), places, (ids >= 0) & (ids < self.rows)


class _Portable(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self._configs, tables = configs_of(source), tables_of(source).values()
        self.tables = nn.ModuleList(_TTRows(t) if isinstance(t, TTTable) else _DenseRows(t.weight) for t in tables)
        adapter = adapter_for(source, looks_up_dense=True)
        self.names, self.output_keys, self.widths = adapter.names, adapter.output_keys, adapter.widths
        self.feature_counts = [len(config.feature_names) for config in self._configs]


class PortableBags(_Portable):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.weighted = bool(source.is_weighted())
        self.means = [config.pooling == PoolingType.MEAN for config in self._configs]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        bags, keys = _bags(features), places_of(features, self.names)
        blocks: list[Tensor] = []
        for index, table in enumerate(self.tables):
            for _ in range(self.feature_counts[index]):
                positions, lengths = _positions(bags, keys[len(blocks)]), bags[0][keys[len(blocks)]].long()
                rows, places, valid = table(features.values()[positions].long())
                # A bad id reads a row of zeros: a factor of 0 would let an infinite row through.
                rows, places = torch.nn.functional.pad(rows, [0, 0, 1, 0]), (places + 1) * valid
                weights = features.weights().flatten()[positions].float() if self.weighted else None
                sums = _sum_rows(rows, places, lengths.cumsum(0) - lengths, weights)
                blocks.append(sums / lengths.clamp(min=1)[:, None] if self.means[index] else sums)
        served: list[int] = []
        return pooled_output(features, self.names, self.output_keys, self.widths, served, None, blocks)

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self.weighted


class PortableSequences(_Portable):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.gives_ids = bool(source.need_indices())

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        bags, keys = _bags(features), places_of(features, self.names)
        output: dict[str, JaggedTensor] = {}
        for index, table in enumerate(self.tables):
            for _ in range(self.feature_counts[index]):
                ids, lengths = features.values()[_positions(bags, keys[len(output)])], bags[0][keys[len(output)]]
                rows, places, valid = table(ids.long())
                values, key = torch.where(valid[:, None], rows[places], 0.0), self.output_keys[len(output)]
                output[key] = JaggedTensor(values, weights=ids if self.gives_ids else None, lengths=lengths)
        return output

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_dim(self) -> int:
        return self.widths[0]

    def need_indices(self) -> bool:
        return self.gives_ids
