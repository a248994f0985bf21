"""Changes the kernels behind one collection, for the stage timings and the ablations. None of this is public API."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import torch

from flowtt_torchrec import TTEmbeddingBagCollection
from flowtt_torchrec.ops.cuda.family import SORT, Family, Kernels
from flowtt_torchrec.ops.lookup import create_backend

Variant = Callable[[Family], None]


def apply(variant: Variant, collection: TTEmbeddingBagCollection, device: torch.device) -> None:
    """Give `collection` a fresh backend, changed by `variant`."""
    lookup = collection.lookup
    lookup.backends[device] = create_backend(lookup.layout, collection.tt_tables(), *lookup.options)
    for family in lookup.backends[device].families:
        variant(family)


def default(family: Family) -> None:
    pass


def constants(family: Family) -> dict[str, int]:
    return family.kernels.constants | family.tiling.schedule_constants


def replacing(source: str, **kernels: str) -> Variant:
    """Launches the named kernels of a source in this folder in place of the product's."""

    def variant(family: Family) -> None:
        shared_bytes = dict(zip(("forward", "backward"), family.tiling.shared_bytes, strict=True))
        for name, other in kernels.items():
            path = Path(__file__).with_name(source)
            family.kernels[name] = family.gpu.kernel(path, other, constants(family), shared_bytes.get(name, 0))

    return variant


def sorting(flag_heads: str | None = None) -> Variant:
    """Groups by sorting, optionally with another rule for which lookups share a row or a prefix."""

    def variant(family: Family) -> None:
        family.method = lambda _: SORT
        if flag_heads:
            family.whole.rows = family.whole.prefixes = 2**31
            replacing("ablations.cu", flag_heads=flag_heads)(family)

    return variant


def ping_pong(family: Family) -> None:
    """A second buffer for the backward kernel's slices, in chunks low enough that two blocks still fit."""
    groups = min(family.tiling.chunk_groups, 64 // family.tiling.q1)
    family.tiling = dataclasses.replace(family.tiling, chunk_groups=groups)
    family.kernels = Kernels(family.gpu, family.tiling)
    shared_bytes = family.tiling.shared_bytes[1] + family.tiling.slices_bytes
    source = Path(__file__).with_name("ablations.cu")
    family.kernels["backward"] = family.gpu.kernel(source, "backward_ping_pong", constants(family), shared_bytes)


def without_homes(family: Family) -> None:
    """The gradient of every unique row goes through the row buffer."""
    family.tiling, family.home_bytes_per_row = dataclasses.replace(family.tiling, homes=0), 0
    family.kernels = Kernels(family.gpu, family.tiling)


ABLATIONS: dict[str, Variant] = {
    "default": default,
    "sort, prefix reuse": sorting(),
    "sort, unique only": sorting("flag_rows"),
    "sort, no deduplication": sorting("flag_lookups"),
    "static schedule": replacing("ablations.cu", forward="forward_static"),
    "stealing with checkpoints": replacing("ablations.cu", forward="forward_checkpoints"),
    "ping-pong prefetch": ping_pong,
    "no homes for bags": without_homes,
}
