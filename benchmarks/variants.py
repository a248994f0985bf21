"""Changes the kernels behind one collection, for the ablations. None of this is public API."""

from collections.abc import Callable
from pathlib import Path

import torch

from flowtt_torchrec import TTEmbeddingBagCollection
from flowtt_torchrec.ops.cuda.family import SORT, Family
from flowtt_torchrec.ops.lookup import create_backend

Variant = Callable[[Family], None]

SOURCE = str(Path(__file__).with_name("ablations.cu").resolve())


def apply(variant: Variant, collection: TTEmbeddingBagCollection, device: torch.device) -> None:
    """Give `collection` a fresh backend, changed by `variant`."""
    lookup = collection.lookup
    lookup.backends[device] = create_backend(lookup.layout, collection.tt_tables(), *lookup.options)
    for family in lookup.backends[device].families:
        variant(family)


def default(family: Family) -> None:
    pass


def replacing(**kernels: str) -> Variant:
    """Launches the named kernels of ablations.cu in place of the product's."""

    def variant(family: Family) -> None:
        sources = family.plain_kernels.sources
        constants = sources["rebuild_rows"].constants | sources["flag_heads"].constants
        for name, other in kernels.items():
            sources[name] = sources[name]._replace(path=SOURCE, name=other, constants=constants)

    return variant


def defining(macro: str) -> Variant:
    """Compiles the two kernels that work on tiles with `macro`."""

    def variant(family: Family) -> None:
        sources = family.plain_kernels.sources
        for name in "rebuild_rows", "core_gradients":
            sources[name] = sources[name]._replace(constants=sources[name].constants | {macro: 1})

    return variant


def sorting(flag_heads: str | None = None) -> Variant:
    """Groups by sorting, optionally with another rule for which lookups share a row or a prefix."""

    def variant(family: Family) -> None:
        family.method = lambda _: SORT
        if flag_heads:
            family.whole.extent = family.whole.extent._replace(rows=2**31, prefixes=2**31)
            replacing(flag_heads=flag_heads)(family)

    return variant


ABLATIONS: dict[str, Variant] = {
    "The default": default,
    "Sort, prefix reuse": sorting(),
    "Sort, unique rows only": sorting("flag_rows"),
    "Sort, no deduplication": sorting("flag_lookups"),
    "Static schedule in forward": replacing(rebuild_rows="rebuild_statically"),
    "Stealing with checkpoints": replacing(
        pack_for_forward="pack_and_free_checkpoints", rebuild_rows="rebuild_with_checkpoints"
    ),
    "No prefetch of the next `B`": defining("WITHOUT_PREFETCH"),
    "No `wgmma`": defining("WITHOUT_WGMMA"),
}
