"""Keeps the ranks of a save or a load in step, even when one of them fails."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from flowtt_torchrec.errors import InputError


def rank_and_size(group: dist.ProcessGroup | None) -> tuple[int, int]:
    if not dist.is_initialized():
        return 0, 1
    return dist.get_rank(group), dist.get_world_size(group)


def gather(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Every rank's `value`."""
    values = [value] * rank_and_size(group)[1]
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def on_every_rank(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Turns one rank's error into an error on all, which would otherwise wait for that rank for ever."""
    cause = None
    failure = None
    try:
        yield
    except Exception as error:
        cause = error
        failure = (_kind_of(error), str(error) or repr(error))
    failures = [each for each in gather(failure, group) if each is not None]
    if cause is not None and _kind_of(cause) is RuntimeError:
        raise cause
    if failures:
        kind, message = failures[0]
        raise kind(message) from cause


def _kind_of(error: Exception) -> type[Exception]:
    """What the other ranks raise for it."""
    if isinstance(error, ValueError):
        return InputError
    if isinstance(error, OSError):
        return OSError
    return RuntimeError
