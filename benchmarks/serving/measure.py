"""Requests, latencies and peaks for the serving benchmarks."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from torch import nn
from torchrec import KeyedJaggedTensor

from flowtt_torchrec import prepare_for_inference
from flowtt_torchrec.bench import reference
from flowtt_torchrec.bench.subjects import Inputs
from flowtt_torchrec.bench.workloads import Workload
from flowtt_torchrec.timing import call_ms, release_memory

DEVICE = torch.device("cuda", 0)


def draw(workload: Workload, seeds: range, shift: int = 0) -> list[Inputs]:
    """A `shift` moves every id, so that other rows are hot and the pattern of reuse stays."""
    return [
        Inputs.join(
            [
                ((ids + shift) % table.rows, lengths)
                for (ids, lengths), table in zip(workload.batch(seed, str(DEVICE)), workload.tables, strict=True)
            ],
            weighted=False,
        )
        for seed in seeds
    ]


@dataclasses.dataclass
class Caller:
    """Calls a collection on a new `KeyedJaggedTensor`, as a server would."""

    module: nn.Module
    keys: list[str]

    @classmethod
    def of(cls, collection: nn.Module) -> "Caller":
        return cls(collection, list(collection.embedding_bags))

    def features(self, inputs: Inputs) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(self.keys, inputs.ids, None, inputs.lengths, inputs.offsets)

    def __call__(self, inputs: Inputs) -> torch.Tensor:
        return self.module(self.features(inputs)).values()

    def prepared(self, samples: Sequence[Inputs], gpu_bytes: float, **options: object) -> "Caller":
        frozen = prepare_for_inference(self.module, map(self.features, samples), gpu_bytes=gpu_bytes, **options)
        return Caller(frozen, self.keys)

    def error(self, other: Callable[[Inputs], torch.Tensor], inputs: Inputs) -> float:
        return reference.check("the served output", self(inputs), other(inputs).double())

    def forms(self) -> str:
        forms = [table.form for table in self.module.placement.tables.values()]
        return ", ".join(f"{forms.count(form)} {form}" for form in ("tt", "cached", "dense", "host") if form in forms)


class Int8:
    """FBGEMM's quantized inference operator on the whole tables, with the 32-bit ids that suit it best."""

    def __init__(self, workload: Workload, batches: Sequence[Inputs]) -> None:
        specs = [("", table.rows, table.dim, SparseType.INT8, EmbeddingLocation.DEVICE) for table in workload.tables]
        self.module = IntNBitTableBatchedEmbeddingBagsCodegen(specs, device=DEVICE, output_dtype=SparseType.FP32)
        self.module.fill_random_weights()
        self._narrow = {id(inputs): (inputs.ids.int(), inputs.offsets.int()) for inputs in batches}

    def __call__(self, inputs: Inputs) -> torch.Tensor:
        return self.module(*self._narrow[id(inputs)])


def latency_ms(call: Callable[[Inputs], object], inputs: Inputs) -> float:
    """The GPU is idle before, and the output is ready after."""
    return call_ms(lambda: call(inputs), DEVICE)


def percentiles(calls: Sequence[Callable[[Inputs], object]], batches: Sequence[Inputs], repeats: int) -> np.ndarray:
    """The median and P99 of each of `calls`. They take turns, in ten stretches, so that they meet the same noise."""
    times: list[list[float]] = [[] for _ in calls]
    for stretch in np.array_split(np.arange(repeats), 10):
        for call, own in zip(calls, times, strict=True):
            latency_ms(call, batches[-1])
            own += [latency_ms(call, batches[index % len(batches)]) for index in stretch]
    return np.percentile(times, [50, 99], axis=1).T


@contextlib.contextmanager
def peak_mb() -> Iterator[Callable[[], float]]:
    """The most that has been allocated inside the block, since its start or the last `reset_peak_memory_stats`."""
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield lambda: (torch.cuda.max_memory_allocated() - before) / 1e6
