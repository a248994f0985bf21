"""Times random workloads on a device, fits the cost model to some of them and tests it on the others."""

import dataclasses
import math
import random
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.bench.workloads import Workload
from flowtt_torchrec.distributed.planner.cost_model import CostModel, all_terms, fit
from flowtt_torchrec.distributed.planner.work import DEFAULT_ZIPF_EXPONENT, Work, zipf_rank
from flowtt_torchrec.internals import apply_optimizer_in_backward
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig
from flowtt_torchrec.timing import call_ms, median_ms

# The ids and the bag lengths of each table.
TableInputs = Sequence[tuple[Tensor, Tensor]]

# (dimension, rank). A GPU compiles kernels for each, so there are few.
CLASSES = ((16, 32), (32, 32), (128, 32), (64, 16), (32, 64))
EXPONENTS = (0.0, 0.8, 1.05, 1.2)
HELD_OUT_EVERY = 3
MIN_WORKLOADS = 36
_REPEATS = 5
# One GiB, so that the output and its gradient fit on any GPU.
_MAX_OUTPUT_ELEMENTS = 2**28


@dataclass(frozen=True)
class Sample:
    """One timed workload: its tables' work as counted in the batch and as a planner would expect it."""

    counted: list[Work]
    expected: list[Work]
    forward_ms: float
    train_ms: float

    def errors(self, model: CostModel, counted: bool = False) -> dict[str, float]:
        terms = all_terms(self.counted if counted else self.expected)
        return {
            "forward": model.forward_ms(terms) / self.forward_ms - 1,
            "train": model.train_ms(terms) / self.train_ms - 1,
        }


def measure(device: torch.device, seconds: float, max_lookups: int) -> Iterator[Sample]:
    """Samples for `seconds`, not counting the first call of each workload, which may compile."""
    rng = random.Random(0)
    generator = torch.Generator(device).manual_seed(0)
    count, deadline = 0, time.monotonic() + seconds
    while count < MIN_WORKLOADS or time.monotonic() < deadline:
        sample, first_step_seconds = _time(*_draw(rng, generator, max_lookups))
        count, deadline = count + 1, deadline + first_step_seconds
        yield sample


def measure_benchmark(workload: Workload, device: torch.device) -> Sample:
    """One of `flowtt bench`'s workloads, whose ids are drawn otherwise. A planner would assume the default skew."""
    configs = [
        TTEmbeddingBagConfig(t.rows, t.dim, f"table{place}", tt_ranks=t.ranks, tt_p_shapes=t.p, tt_q_shapes=t.q)
        for place, t in enumerate(workload.tables)
    ]
    return _time(configs, workload.batch(0, str(device)), DEFAULT_ZIPF_EXPONENT)[0]


def summarize(samples: Sequence[Sample], benchmarks: Mapping[str, Sample], device: str) -> dict[str, Any]:
    """The cost model's file: the coefficients, their relative errors on what they were not fitted to, and the samples.

    The errors are those of a planner, which has to estimate the unique rows and prefixes, unless they are `counted`.
    """
    held_out = samples[::HELD_OUT_EVERY]
    fitted = [sample for place, sample in enumerate(samples) if place % HELD_OUT_EVERY]
    terms = [all_terms(sample.counted) for sample in fitted]
    model = CostModel(device, fit(terms, [s.forward_ms for s in fitted]), fit(terms, [s.train_ms for s in fitted]))
    errors = [sample.errors(model) for sample in held_out]
    return model.to_json() | {
        "fitted_workloads": len(fitted),
        "held_out_workloads": len(held_out),
        "held_out_median_error": {mode: statistics.median(abs(each[mode]) for each in errors) for mode in errors[0]},
        "benchmark_errors": {name: sample.errors(model) for name, sample in benchmarks.items()},
        "counted_benchmark_errors": {name: sample.errors(model, counted=True) for name, sample in benchmarks.items()},
        "samples": [dataclasses.asdict(sample) for sample in samples],
        "benchmark_samples": {name: dataclasses.asdict(sample) for name, sample in benchmarks.items()},
    }


def count_work(config: TTEmbeddingBagConfig, ids: Tensor, bags: int) -> Work:
    shape, rows = config.tt_shape, ids.unique()
    return Work(shape, shape.dim, bags, len(ids), len(rows), len((rows // shape.p[-1]).unique_consecutive()))


def _time(configs: list[TTEmbeddingBagConfig], batch: TableInputs, exponent: float) -> tuple[Sample, float]:
    """Also returns the seconds that the first step took."""
    ids, lengths = (torch.cat(parts) for parts in zip(*batch, strict=True))
    device, bags = ids.device, len(batch[0][1])
    features = KeyedJaggedTensor([config.name for config in configs], ids, lengths=lengths)
    collection = TTEmbeddingBagCollection(configs, device=device)
    apply_optimizer_in_backward(torch.optim.SGD, collection.parameters(), {"lr": 1e-9})
    gradient = torch.full((bags, sum(config.embedding_dim for config in configs)), 1e-6, device=device)

    def step() -> None:
        collection(features).values().backward(gradient)

    first_step_ms, train_ms = call_ms(step, device), median_ms([step], device, _REPEATS)
    with torch.no_grad():
        forward_ms = median_ms([lambda: collection(features)], device, _REPEATS)
    counted = [count_work(config, table_ids, bags) for config, (table_ids, _) in zip(configs, batch, strict=True)]
    expected = [Work.expected(work.shape, bags, work.lookups, exponent) for work in counted]
    return Sample(counted, expected, forward_ms, train_ms), first_step_ms / 1000


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _draw(
    rng: random.Random, generator: torch.Generator, max_lookups: int
) -> tuple[list[TTEmbeddingBagConfig], TableInputs, float]:
    device = generator.device
    classes, exponent = rng.sample(CLASSES, rng.choice((1, 1, 1, 2, 3))), rng.choice(EXPONENTS)
    # Pooling factors below one are what row-wise shards see.
    poolings = [_log_uniform(rng, 0.2, 60) for _ in range(round(_log_uniform(rng, 1, 40)))]
    total = _log_uniform(rng, max_lookups / 500, max_lookups)
    bags = max(1, round(total / sum(max(pooling, 1) for pooling in poolings)))
    bags = min(bags, _MAX_OUTPUT_ELEMENTS // (len(poolings) * max(dim for dim, _ in classes)))
    configs, batch = [], []
    for place, pooling in enumerate(poolings):
        rows, (dim, rank) = round(_log_uniform(rng, max_lookups / 200, max_lookups * 3)), classes[place % len(classes)]
        configs.append(TTEmbeddingBagConfig(rows, dim, f"table{place}", tt_ranks=rank))
        lengths = torch.poisson(torch.full((bags,), pooling, device=device), generator).long()
        quantiles: Any = torch.rand(int(lengths.sum()), generator=generator, device=device, dtype=torch.float64)
        popularity = torch.as_tensor(zipf_rank(quantiles, rows, exponent)).long().clamp(max=rows - 1)
        shuffled = torch.randperm(rows, generator=generator, device=device, dtype=torch.int32)
        batch.append((shuffled[popularity].long(), lengths))
    return configs, batch, exponent
