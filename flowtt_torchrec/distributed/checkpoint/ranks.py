"""Keeps the ranks of a save or a load in step, even when one of them fails."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from flowtt_torchrec.errors import InputError


def rank_and_size(group: dist.ProcessGroup | None) -> tuple[int, int]:
    return (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)


def gather(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Every rank's `value`."""
    values = [value] * rank_and_size(group)[1]
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def on_every_rank(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Turns one rank's error into an error on all, which would otherwise wait for that rank for ever."""
    cause: Exception | None = None
    try:
        yield
    except Exception as error:
        cause = error
    kind = InputError if isinstance(cause, ValueError) else OSError if isinstance(cause, OSError) else RuntimeError
    failures = list(filter(None, gather(cause and (kind, str(cause) or repr(cause)), group)))
    if cause and kind is RuntimeError:
        raise cause
    if failures:
        kind, message = failures[0]
        raise kind(message) from cause
