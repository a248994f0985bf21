"""The two things that are timed: the TT collection, and FBGEMM's table-batched embedding bags."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor
from torchrec import KeyedJaggedTensor

from flowtt_torchrec.bench import reference
from flowtt_torchrec.bench.workloads import TableLoad
from flowtt_torchrec.distributed.planner.memory import host_memory
from flowtt_torchrec.internals import apply_optimizer_in_backward
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection, TTEmbeddingCollection, tables_of
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig, TTEmbeddingConfig

# Small enough that hundreds of steps on random gradients leave the weights finite.
LEARNING_RATE = 1e-7
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, EmbOptimType.EXACT_SGD),
    "adagrad": (torch.optim.Adagrad, EmbOptimType.EXACT_ROWWISE_ADAGRAD),
}
# The part of the device's memory that dense tables may take.
DENSE_SHARE = 0.7
# Dense tables in host memory may take this part of it, and this many bytes at most, since pinning them is slow.
HOST_SHARE, MOST_HOST_BYTES = 0.25, 14e9
# The part of those tables that the GPU caches. It is TorchRec's default.
CACHE_SHARE = 0.2


@dataclass
class Inputs:
    """One batch on the device, as a data loader would hand it over."""

    ids: Tensor
    lengths: Tensor
    offsets: Tensor
    weights: Tensor | None

    @classmethod
    def join(cls, per_table: Sequence[tuple[Tensor, Tensor]], weighted: bool) -> "Inputs":
        ids, lengths = (torch.cat(parts) for parts in zip(*per_table, strict=True))
        weights = torch.rand(len(ids), device=ids.device) if weighted else None
        return cls(ids, lengths, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), weights)

    def one_id_a_bag(self) -> "Inputs":
        return Inputs.join([(self.ids, torch.ones_like(self.ids))], weighted=False)

    def of_table(self, index: int, batch_size: int) -> tuple[Tensor, Tensor, Tensor | None]:
        first, end = index * batch_size, (index + 1) * batch_size
        span = slice(int(self.offsets[first]), int(self.offsets[end]))
        return self.ids[span], self.lengths[first:end], None if self.weights is None else self.weights[span]


class Subject(Protocol):
    row_divisor: int

    def adapt(self, per_table: Sequence[tuple[Tensor, Tensor]]) -> Inputs: ...

    def __call__(self, inputs: Inputs) -> Tensor: ...

    def check(self, inputs: Inputs, grad: Tensor) -> float:
        """The largest relative error against the reference. From then on, backward updates the weights."""


def row_divisor(size: int, device: torch.device) -> int:
    """What the rows of dense tables of `size` bytes must be divided by to fit `device`."""
    if device.type != "cuda":
        return 1
    return math.ceil(size / (DENSE_SHARE * torch.cuda.get_device_properties(device).total_memory))


def _checked_tables(tables: Sequence[TableLoad]) -> dict[int, slice]:
    """The first, the last and the busiest table, with their output columns."""
    busiest = max(range(len(tables)), key=lambda index: (tables[index].pooling, index))
    starts = {index: sum(table.dim for table in tables[:index]) for index in (0, busiest, len(tables) - 1)}
    return {index: slice(start, start + tables[index].dim) for index, start in starts.items()}


class TTSubject:
    """After `check`, the 8-bit hot rows hold the most frequent ids of the adapted batches, as after long training."""

    row_divisor = 1

    def __init__(
        self,
        tables: Sequence[TableLoad],
        device: torch.device,
        optimizer: str,
        weighted: bool,
        allow_tf32: bool = False,
        sequences: bool = False,
    ) -> None:
        self._tables, self._optimizer, self._weighted, self._sequences = (
            tables,
            optimizer,
            weighted and not sequences,
            sequences,
        )
        self._keys = [f"t{index}" for index in range(len(tables))]
        configs = [
            (TTEmbeddingConfig if sequences else TTEmbeddingBagConfig)(
                table.rows,
                table.dim,
                key,
                tt_ranks=table.ranks,
                tt_p_shapes=table.p,
                tt_q_shapes=table.q,
                hot_rows=table.hot_rows,
                hot_bits=8 if table.hot_rows else 32,
                hot_width=table.hot_width,
            )
            for key, table in zip(self._keys, tables, strict=True)
        ]
        kind: Any = (
            TTEmbeddingCollection if sequences else functools.partial(TTEmbeddingBagCollection, is_weighted=weighted)
        )
        self.module = kind(configs, device=device, allow_tf32=allow_tf32)
        # For each table that has hot rows to fill, its ids so far.
        self._seen: dict[int, list[Tensor]] = {index: [] for index, table in enumerate(tables) if table.hot_rows}

    def adapt(self, per_table: Sequence[tuple[Tensor, Tensor]]) -> Inputs:
        for index, seen in self._seen.items():
            seen.append(per_table[index][0])
        return Inputs.join(per_table, self._weighted)

    def __call__(self, inputs: Inputs) -> Tensor:
        features = KeyedJaggedTensor(self._keys, inputs.ids, inputs.weights, inputs.lengths, inputs.offsets)
        out = self.module(features)
        return (out[self._keys[0]] if self._sequences else out).values()  # type: ignore[no-any-return]

    def check(self, inputs: Inputs, grad: Tensor, tolerance: float = reference.TOLERANCE) -> float:
        # Until the update is fused, hot rows that train would get a gradient of fp32.
        for index in self._seen:
            tables_of(self.module)[self._keys[index]].hot.requires_grad_(False)
        out = self(inputs)
        out.backward(grad)
        errors, inputs = [], inputs.one_id_a_bag() if self._sequences else inputs
        for index, columns in _checked_tables(self._tables).items():
            cores = list(tables_of(self.module)[self._keys[index]].cores)
            expected, gradients = reference.tt_lookup(cores, *inputs.of_table(index, len(grad)), grad[:, columns])
            errors.append(reference.check(f"the output of TT table {index}", out[:, columns], expected))
            for core, gradient in zip(cores, gradients, strict=True):
                errors.append(reference.check(f"a gradient of TT table {index}", core.grad, gradient, tolerance))
        self.module.zero_grad()
        self.module.requires_grad_()
        self._fill_hot_rows()
        self.update_in_backward()
        return max(errors)

    @torch.no_grad()
    def _fill_hot_rows(self) -> None:
        for index, seen in self._seen.items():
            table = tables_of(self.module)[self._keys[index]]
            ids, counts = torch.cat(seen).unique(return_counts=True)
            ids = ids[counts.argsort(descending=True)[: table.hot_rows]]
            table.hot.keep(ids, 0.01 * torch.randn(len(ids), table.shape.dim, device=ids.device))
        self._seen = {}

    def update_in_backward(self) -> None:
        apply_optimizer_in_backward(OPTIMIZERS[self._optimizer][0], self.module.parameters(), {"lr": LEARNING_RATE})


class DenseSubject:
    """Where the tables do not fit the GPU, all are divided by `row_divisor` and ids wrap around.

    Sequences come as bags of one id, since the unpooled operator is many times slower on a few long ones.
    With `on_host`, the rows are in pinned host memory, and the GPU caches some.
    """

    def __init__(
        self,
        tables: Sequence[TableLoad],
        device: torch.device,
        optimizer: str,
        weighted: bool,
        sequences: bool = False,
        on_host: bool = False,
    ) -> None:
        self._tables, self._weighted, self._sequences = tables, weighted, sequences
        size = sum(4 * table.rows * table.dim for table in tables)
        self.row_divisor = row_divisor(size, device)
        if device.type != "cuda":
            place = EmbeddingLocation.HOST, ComputeDevice.CPU
        elif on_host:
            place = EmbeddingLocation.MANAGED_CACHING, ComputeDevice.CUDA
            self.row_divisor = math.ceil(size / min(HOST_SHARE * host_memory(), MOST_HOST_BYTES))
        else:
            place = EmbeddingLocation.DEVICE, ComputeDevice.CUDA
        self._rows = [-(-table.rows // self.row_divisor) for table in tables]
        self.module: Any = SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, table.dim, *place) for rows, table in zip(self._rows, tables, strict=True)],
            optimizer=OPTIMIZERS[optimizer][1],
            learning_rate=LEARNING_RATE,
            device=device,
            pooling_mode=PoolingMode.NONE if sequences else PoolingMode.SUM,
            cache_load_factor=CACHE_SHARE,
            # Pinned memory in place of CUDA's managed memory, which can hang a GPU when it is oversubscribed.
            uvm_host_mapped=on_host,
        )

    def adapt(self, per_table: Sequence[tuple[Tensor, Tensor]]) -> Inputs:
        wrapped = [(ids % rows, lengths) for (ids, lengths), rows in zip(per_table, self._rows, strict=True)]
        inputs = Inputs.join(wrapped, self._weighted)
        return inputs.one_id_a_bag() if self._sequences else inputs

    def __call__(self, inputs: Inputs) -> Tensor:
        return self.module(inputs.ids, inputs.offsets, inputs.weights)  # type: ignore[no-any-return]

    @torch.no_grad()
    def check(self, inputs: Inputs, grad: Tensor) -> float:
        out, weights = self(inputs), self.module.split_embedding_weights()
        errors = []
        for index, columns in _checked_tables(self._tables).items():
            expected = reference.pool(weights[index].to(out.device), *inputs.of_table(index, len(grad)))
            errors.append(reference.check(f"the output of dense table {index}", out[:, columns], expected))
        return max(errors)
