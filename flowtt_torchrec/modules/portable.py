"""Copies of tables whose lookups use only PyTorch's own operators, so that their files run without this package.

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
from flowtt_torchrec.modules.bags import bag_input, counted_ids, flat_ids, shaped_like
from flowtt_torchrec.modules.collection import adapter_for, configs_of, tables_of
from flowtt_torchrec.modules.portable_packed import PackedAddends
from flowtt_torchrec.modules.swap import (
    TT_EMBEDDINGS,
    Model,
    find_tables,
    refuse_meta,
    refuse_obstacles,
    refuse_subclasses,
)
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.modules.weight import read_only
from flowtt_torchrec.modules.whole import check_whole, multiply_out
from flowtt_torchrec.ops.batch import hashed_ids
from flowtt_torchrec.tt.shape import TTShape
from flowtt_torchrec.tt.stored_order import is_short, join_bytes

torch.fx.wrap("bag_input")
torch.fx.wrap("counted_ids")
torch.fx.wrap("flat_ids")
torch.fx.wrap("places_of")
torch.fx.wrap("pooled_output")
torch.fx.wrap("shaped_like")


def portable(model: Model) -> Model:
    """Return a copy of an unsharded `model`, in evaluation mode, whose lookups use only PyTorch's own operators.

    TT tables stay compressed. A bad id contributes zeros, and is not reported. What `torch.export` or `torch.jit.trace`
    makes of the copy runs with libtorch alone.

    Raises:
        ValueError: if the model is sharded, is on the meta device, or holds neither a collection nor a TT table.

    Example::

        program = torch.export.export(portable(model), inputs)
    """
    advice = "load its checkpoint into an unsharded model, and make that portable"
    collections, bare = find_tables(model, (EmbeddingBagCollection, EmbeddingCollection), TT_EMBEDDINGS, advice)
    refuse_subclasses(collections)
    refuse_obstacles(model, bare)
    refuse_meta(model)
    twins: dict[Any, nn.Module] = {
        each: PortableSequences(each) if isinstance(each, EmbeddingCollection) else PortableBags(each)
        for each in collections
    }
    for each in bare:
        twins[each.module] = PortableEmbeddingBag(each.module) if each.is_pooled else PortableEmbedding(each.module)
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
            return (products @ self.weight[digits].flatten(2).float()).view(rows.size(0), columns, self.next_rank)
        # As a weighted sum of the slice's lines, which spares a copy of the slice for each row.
        lines = digits[:, None, None] * self.rank + torch.arange(self.rank, device=rows.device)
        lines = lines.expand_as(products).flatten()
        starts = torch.arange(rows.size(0) * products.size(1), device=rows.device) * self.rank
        matrix = self.weight.view(self.slices * self.rank, -1).float()
        sums = _sum_rows(matrix, lines, starts, products.flatten())
        return sums.view(rows.size(0), columns, self.next_rank)


class _TTRows(nn.Module):
    def __init__(self, table: TTTable) -> None:
        super().__init__()
        shape, device = table.shape, table.cores[0].device
        self.rows, self.dim, self.hashed = shape.rows, shape.dim, table.hashed
        strides = [int(torch.tensor(shape.p[k + 1 :]).prod()) for k in range(len(shape.p))]
        self.cores = nn.ModuleList(map(_Core, table.cores, strides))
        self.has_order, self.has_hot_rows = table.order is not None, bool(table.hot_rows and not table.hot_width)
        self.packed = PackedAddends(table.hot.rows, shape.dim) if table.hot_width else None
        order = torch.zeros(1, dtype=torch.int32) if table.order is None else table.order
        self.order = nn.Buffer(order.to(device, copy=True))
        self.has_short_order = is_short(order)
        # Sorted by row, and ended by a row beyond the table.
        keys, addends = torch.tensor([shape.rows], device=device), torch.zeros(1, shape.dim, device=device)
        if self.has_hot_rows:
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
            rows = self._rows_named_by(self.order[rows])
        products = torch.ones_like(rows, dtype=torch.float32)[:, None, None]
        for core in self.cores:
            products = core(products, rows)
        return self._with_hot_rows(products[:, : self.dim, 0], rows), places, (ids >= 0) & (ids < self.rows)

    def whole(self, shape: TTShape) -> Tensor:
        values = multiply_out([core.weight for core in self.cores], shape)  # type: ignore[misc]
        values = self._with_hot_rows(values, torch.arange(self.rows, device=values.device))
        return values[self._rows_named_by(self.order)] if self.has_order else values

    def _rows_named_by(self, entries: Tensor) -> Tensor:
        """`entries` are some of the stored order's."""
        if self.has_short_order:
            entries = join_bytes(entries)
        return entries.long()

    def _with_hot_rows(self, values: Tensor, rows: Tensor) -> Tensor:
        if self.has_hot_rows:
            slots = torch.searchsorted(self.hot_keys, rows)
            values = values + torch.where((self.hot_keys[slots] == rows)[:, None], self.hot_weight[slots], 0.0)
        if self.packed is not None:
            values = values + self.packed(rows)
        return values.float()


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


class _PortableTable(nn.Module):
    """The copy of a plain embedding. `padding_row` has the type of its output, and is not read without padding."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.table = _TTRows(source)
        self.name, self.shape, self.padding_idx = source.name, source.shape, source.padding_idx
        self.num_embeddings, self.embedding_dim = source.num_embeddings, source.embedding_dim
        zeros = source.cores[0].new_zeros(source.embedding_dim, dtype=source.output_dtype)
        self.padding_row = nn.Buffer(zeros if source.padding_idx is None else source.padding_row.clone())

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            return self._weight()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise ValueError(f"table {self.name!r} is a portable copy, so its weight is read-only")
        super().__setattr__(name, value)

    def _weight(self) -> Tensor:
        if self.table.hashed:
            raise ValueError(f"table {self.name!r} has tt_hash_ids, so its ids are not the numbers of rows in weight")
        core = self.table.cores[0].weight
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or isinstance(core, torch.fx.Proxy)
        if is_traced:
            return read_only(self._all_rows())
        check_whole(self.name, self.shape, self.padding_row.device)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.padding_row.device.type, enabled=False):
            return read_only(self._all_rows())

    def _all_rows(self) -> Tensor:
        rows = self.table.whole(self.shape)
        return self.finished(torch.arange(self.num_embeddings, device=rows.device), rows).contiguous()

    def finished(self, ids: Tensor, rows: Tensor) -> Tensor:
        """The rows of `ids` in the output's type, and with the padding row."""
        padding, rows = self.padding_idx, rows.to(self.padding_row.dtype)
        if padding is not None:
            return torch.where((ids == padding)[:, None], self.padding_row, rows)
        return rows


class PortableEmbedding(_PortableTable):
    def forward(self, input: Tensor) -> Tensor:
        ids = flat_ids(input)
        rows, places, valid = self.table(ids.long())
        return shaped_like(input, self.finished(ids, torch.where(valid[:, None], rows[places], 0.0)))


class PortableEmbeddingBag(_PortableTable):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.mode, self.include_last_offset = source.mode, source.include_last_offset

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        is_mean, padding = self.mode == "mean", self.padding_idx
        bags = bag_input(input, offsets, per_sample_weights, self.include_last_offset, is_mean, padding)
        rows, places, valid = self.table(bags[0].long())
        # A bad id reads a row of zeros.
        rows, places = torch.nn.functional.pad(rows, [0, 0, 1, 0]), (places + 1) * valid
        sums = _sum_rows(rows, places, bags[1][:-1].long(), bags[2])
        if is_mean:
            counts = bags[1].diff().clamp(min=1) if padding is None else counted_ids(bags[0], bags[1], padding)
            sums = sums / counts[:, None]
        return sums.to(self.padding_row.dtype)
