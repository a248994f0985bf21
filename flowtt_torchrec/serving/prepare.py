"""The one step from a trained model to a frozen one."""

import copy
import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.modules.swap import find_collections, refuse_subclasses
from flowtt_torchrec.ops.cuda.frozen import CORE_FORMATS
from flowtt_torchrec.serving.collection import FrozenCollection
from flowtt_torchrec.serving.model import FrozenModel

# All samples are kept in host memory, so an endless loader is refused.
MAX_SAMPLES = 10_000
MAX_GRAPH_BATCH_SIZE = 65_536


def prepare_for_inference(
    model: nn.Module,
    sample_batches: Iterable[Any],
    *,
    gpu_bytes: float,
    p99_ms: float | None = None,
    device: torch.device | str | None = None,
    core_dtype: torch.dtype = torch.float32,
    graph_batch_size: int | None = None,
    count_every: int = 200,
) -> FrozenModel:
    """A frozen copy of an unsharded `model`, with each table in the form that gives the lowest latency.

    A budget or an objective that cannot be met raises `ValueError`, with the best that can.

    Args:
        sample_batches: typical inputs, the largest among them. Each is the model's argument, or a tuple of them.
        gpu_bytes: the most that the copy may allocate: tables, other parameters, scratch memory and its output.
        p99_ms: the most that the 99th percentile of a call's latency may be.
        device: where it runs. By default that is the model's GPU, else the current one, else the CPU.
        core_dtype: `torch.float16` or `torch.bfloat16` halves the cores; `placement` gives each table's error.
        graph_batch_size: batches up to this size are replayed as a CUDA graph, where that saves launches.
            By default it is the largest sample of up to 1,024 rows; 0 turns graphs off.
        count_every: one request in about this many is counted for `rebalance`; 0 counts none.
    """
    if not 0 <= gpu_bytes < math.inf:
        raise ValueError(f"gpu_bytes must be a finite number that is not negative, got {gpu_bytes}")
    if p99_ms is not None and not p99_ms > 0:
        raise ValueError(f"p99_ms must be above 0, got {p99_ms}")
    if core_dtype not in CORE_FORMATS:
        raise ValueError(f"core_dtype must be one of {list(CORE_FORMATS)}, got {core_dtype!r}")
    if not 0 <= (graph_batch_size or 0) <= MAX_GRAPH_BATCH_SIZE:
        raise ValueError(f"graph_batch_size must be from 0 to {MAX_GRAPH_BATCH_SIZE}, got {graph_batch_size}")
    if count_every < 0:
        raise ValueError(f"count_every must not be negative, got {count_every}")
    collections, samples, chosen = _collections(model), _samples(sample_batches), _device(model, device)
    frozen = {id(collection): FrozenCollection(collection, chosen, core_dtype) for collection in collections}
    served = FrozenModel(copy.deepcopy(model, frozen), chosen)
    served._place(samples, int(gpu_bytes), p99_ms, graph_batch_size, count_every)
    return served


def _collections(model: nn.Module) -> list[EmbeddingBagCollection]:
    advice = "load its checkpoint into an unsharded model, and prepare that"
    collections = find_collections(model, EmbeddingBagCollection, advice)
    refuse_subclasses(collections)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device; load the trained weights first")
    return collections


def _samples(batches: Iterable[Any]) -> list[tuple[Any, ...]]:
    if isinstance(batches, KeyedJaggedTensor):
        raise TypeError("sample_batches is one batch; give a list of them")
    samples = [each if type(each) is tuple else (each,) for each in itertools.islice(batches, MAX_SAMPLES + 1)]
    if not 0 < len(samples) <= MAX_SAMPLES:
        raise ValueError(f"sample_batches must have 1 to {MAX_SAMPLES:,} batches, got {'more' if samples else 'none'}")
    return samples


def _device(model: nn.Module, given: torch.device | str | None) -> torch.device:
    if given is None:
        default = "cuda" if torch.cuda.is_available() else "cpu"
        given = next((parameter.device for parameter in model.parameters() if parameter.is_cuda), default)
    device = torch.device(given)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"frozen models run on CPU and CUDA devices, not on {device}")
    if device.type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
