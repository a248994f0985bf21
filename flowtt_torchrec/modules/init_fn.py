"""What a config's `init_fn` means for a TT table, which has no dense weight for it to fill.

Cores can start with the mean and deviation of random rows. They cannot start as given rows without being fitted to all
of them, so an `init_fn` that writes such rows is refused.
"""

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from flowtt_torchrec import internals

# Enough rows to measure the mean and deviation to about one percent.
_SAMPLE_ROWS = 4096
# The mean or the correlation of independent values exceeds this many standard errors only by a rare chance.
_MEAN_ERRORS = 4
_CORRELATION_ERRORS = 7
# Two random rows do not agree in this many different values.
_DISTINCT_VALUES = 4


def starting_moments(config: BaseEmbeddingConfig, device: torch.device) -> tuple[float, float]:
    """The standard deviation and the mean that a dense table of `config` starts with.

    Raises:
        ValueError: if its `init_fn` writes given rows, such as pretrained ones.
    """
    init_fn = config.init_fn
    if isinstance(init_fn, functools.partial) and init_fn.func is torch.nn.init.uniform_ and not init_fn.args:
        low = init_fn.keywords.get("a", 0.0)
        high = init_fn.keywords.get("b", 1.0)
        return (high - low) / math.sqrt(12), (high + low) / 2
    if any(_is_table(value, config) for value in _held_by(init_fn)):
        raise _refusal(config, "holds a table of its own")
    sample = _sample(config, device)
    # The second draw only checks the first, so it leaves the random state as it was.
    with torch.random.fork_rng([device] if device.type == "cuda" else []), internals.DrawTwice():
        second = _sample(config, device)
    if _are_alike(sample, second):
        raise _refusal(config, "writes the same rows each time")
    std = sample.std().item()
    mean = sample.mean().item()
    if abs(mean) < _MEAN_ERRORS * std / math.sqrt(sample.numel()):
        mean = 0.0
    return std, mean


def refuse_given_rows(config: BaseEmbeddingConfig) -> None:
    """Raise now what drawing the cores of `config` would raise later. The random state stays as it is."""
    with torch.random.fork_rng([]):
        starting_moments(config, torch.device("cpu"))


def _sample(config: BaseEmbeddingConfig, device: torch.device) -> Tensor:
    size = (_SAMPLE_ROWS, config.embedding_dim)
    sample = torch.full(size, torch.nan, dtype=torch.float32, device=device)
    try:
        config.init_fn(sample)
    except (RuntimeError, IndexError, AssertionError, ValueError) as error:
        raise _refusal(config, f"fails on a sample of {_SAMPLE_ROWS} rows ({error})") from error
    if sample.shape != size or not sample.isfinite().all():
        raise _refusal(config, f"does not fill a sample of {_SAMPLE_ROWS} rows with finite values")
    return sample


def _are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether two draws share a row, or are correlated. Constant rows, as for padding, do not count."""
    is_shared = (first == second).all(dim=1)
    shared = first[is_shared]
    if shared.unique().numel() == 1:
        first = first[~is_shared]
        second = second[~is_shared]
    distinct_values = shared.sort(dim=1).values.diff(dim=1).count_nonzero(dim=1) + 1
    if (distinct_values >= _DISTINCT_VALUES).any():
        return True
    products = (first - first.mean()) * (second - second.mean())
    return bool(products.sum() > _CORRELATION_ERRORS * products.norm())


def _held_by(function: Any) -> Iterator[Any]:
    """The values that `function` can name. It may use them only for a weight of the table's full size."""
    if isinstance(function, functools.partial):
        yield from function.args
        yield from function.keywords.values()
        yield from _held_by(function.func)
    elif inspect.isfunction(function):
        named = inspect.getclosurevars(function)
        yield from named.nonlocals.values()
        yield from named.globals.values()
        yield from function.__defaults__ or ()
    elif not inspect.ismethod(function):
        yield from getattr(function, "__dict__", {}).values()


def _is_table(value: Any, config: BaseEmbeddingConfig) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.shape == (config.num_embeddings, config.embedding_dim)


def _refusal(config: BaseEmbeddingConfig, reason: str) -> ValueError:
    return ValueError(
        f"table {config.name!r}: its init_fn {reason}, and TT cores would start as noise in place of those rows. "
        "To fit the cores to them, build the stock collection on a real device and compress that, or remove the "
        "init_fn and call flowtt_torchrec.load_dense. If they are only seeded noise, draw it with PyTorch."
    )
