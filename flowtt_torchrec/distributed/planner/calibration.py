"""Times random workloads on a device, fits the cost model to some of them and tests it on the others."""

import dataclasses
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.distributed.planner.cost_model import CostModel, all_terms, fit
from flowtt_torchrec.distributed.planner.work import Work, zipf_rank
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig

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


def measure(device: torch.device, seconds: float, max_lookups: int) -> Iterator[Sample]:
    """Samples for `seconds`, not counting the first call of each workload, which may compile."""
    rng = random.Random(0)
    generator = torch.Generator(device).manual_seed(0)
    count, deadline = 0, time.monotonic() + seconds
    while count < MIN_WORKLOADS or time.monotonic() < deadline:
        configs, features, counted, expected = _draw(rng, generator, max_lookups)
        collection = TTEmbeddingBagCollection(configs, device=device)
        apply_optimizer_in_backward(torch.optim.SGD, collection.parameters(), {"lr": 1e-9})
        forward_ms, train_ms, first_call_seconds = time_collection(collection, features)
        count, deadline = count + 1, deadline + first_call_seconds
        yield Sample(counted, expected, forward_ms, train_ms)


def summarize(samples: Sequence[Sample], device: str) -> dict[str, Any]:
    """The cost model's file: the coefficients, their median relative errors on held-out workloads, and the samples."""
    held_out = samples[::HELD_OUT_EVERY]
    fitted = [sample for place, sample in enumerate(samples) if place % HELD_OUT_EVERY]
    terms = [all_terms(sample.counted) for sample in fitted]
    model = CostModel(device, fit(terms, [s.forward_ms for s in fitted]), fit(terms, [s.train_ms for s in fitted]))
    return model.to_json() | {
        "fitted_workloads": len(fitted),
        "held_out_workloads": len(held_out),
        # The errors are those that a planner makes, which has to estimate the unique rows and prefixes.
        "held_out_median_error": {
            "forward": statistics.median(
                abs(model.forward_ms(all_terms(s.expected)) / s.forward_ms - 1) for s in held_out
            ),
            "train": statistics.median(abs(model.train_ms(all_terms(s.expected)) / s.train_ms - 1) for s in held_out),
        },
        "samples": [dataclasses.asdict(sample) for sample in samples],
    }


def time_collection(collection: TTEmbeddingBagCollection, features: KeyedJaggedTensor) -> tuple[float, float, float]:
    """The median milliseconds of a forward call and of a training step, and the seconds that the first step took."""
    device = collection.device

    def timed(step: Callable[[], Any]) -> float:
        _synchronize(device)
        start = time.perf_counter()
        step()
        _synchronize(device)
        return time.perf_counter() - start

    def train() -> None:
        collection(features).values().backward(gradient)

    width = sum(table.embedding_dim * table.num_features() for table in collection.embedding_bag_configs())
    gradient = torch.full((features.stride(), width), 1e-6, device=device)
    first = timed(train)
    with torch.no_grad():
        forward = statistics.median(timed(lambda: collection(features)) for _ in range(_REPEATS))
    return 1000 * forward, 1000 * statistics.median(timed(train) for _ in range(_REPEATS)), first


def count_work(config: TTEmbeddingBagConfig, ids: Tensor, bags: int) -> Work:
    shape, rows = config.tt_shape, ids.unique()
    return Work(
        shape, shape.rows, shape.dim, bags, len(ids), len(rows), len((rows // shape.p[-1]).unique_consecutive())
    )


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _draw(
    rng: random.Random, generator: torch.Generator, max_lookups: int
) -> tuple[list[TTEmbeddingBagConfig], KeyedJaggedTensor, list[Work], list[Work]]:
    device = generator.device
    classes, exponent = rng.sample(CLASSES, rng.choice((1, 1, 1, 2, 3))), rng.choice(EXPONENTS)
    # Pooling factors below one are what row-wise shards see.
    poolings = [_log_uniform(rng, 0.2, 60) for _ in range(round(_log_uniform(rng, 1, 40)))]
    total = _log_uniform(rng, max_lookups / 500, max_lookups)
    bags = max(1, round(total / sum(max(pooling, 1) for pooling in poolings)))
    bags = min(bags, _MAX_OUTPUT_ELEMENTS // (len(poolings) * max(dim for dim, _ in classes)))
    configs, ids, lengths, counted, expected = [], [], [], [], []
    for place, pooling in enumerate(poolings):
        rows, (dim, rank) = round(_log_uniform(rng, max_lookups / 200, max_lookups * 5)), classes[place % len(classes)]
        configs.append(TTEmbeddingBagConfig(rows, dim, f"table{place}", tt_ranks=rank))
        lengths.append(torch.poisson(torch.full((bags,), pooling, device=device), generator).long())
        quantiles: Any = torch.rand(int(lengths[-1].sum()), generator=generator, device=device, dtype=torch.float64)
        ids.append(_scatter(torch.as_tensor(zipf_rank(quantiles, rows, exponent)).long(), rows))
        counted.append(count_work(configs[-1], ids[-1], bags))
        expected.append(Work.expected(configs[-1].tt_shape, bags, bags * pooling, exponent))
    features = KeyedJaggedTensor([config.name for config in configs], torch.cat(ids), lengths=torch.cat(lengths))
    return configs, features, counted, expected


def _scatter(ranks: Tensor, rows: int) -> Tensor:
    """Spreads popularity ranks over the table, as hashing does, but one to one."""
    step = next(step for step in range(int(rows * 0.618), rows + 1) if math.gcd(step, rows) == 1)
    return ranks * step % rows
