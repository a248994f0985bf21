"""The kernels of one family, each compiled with only the macros that it uses, so that families share what they can."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowtt_torchrec.ops import packed
from flowtt_torchrec.ops.cuda import tiling
from flowtt_torchrec.ops.cuda.runtime import Gpu, Kernel
from flowtt_torchrec.ops.cuda.tiling import THREADS, Gathering, Tiling
from flowtt_torchrec.ops.layout import Layout, PlacedFeature


def vector_of(layout: Layout, features: Sequence[PlacedFeature]) -> int:
    """The most floats at a time in which the features' rows can be read and their outputs written."""
    edges = [edge for feature in features for edge in (feature.output, feature.columns.start, feature.columns.stop)]
    return math.gcd(4, layout.width, *edges)


@dataclass(frozen=True)
class Variant:
    """What the kernels of a family depend on, besides its shape.

    Attributes:
        vector: from `vector_of`.
        partial: whether some feature has only some of the floats of its rows.
        hot_vector: the most floats at a time in which all fp32 hot rows can be read; 0 without any.
        packed_width: that of the widest 8-bit hot rows; 0 without any.
        core_format: as CORE_FORMAT in csrc/common/cores.cuh.
    """

    vector: int = 4
    sequences: bool = False
    hashed: bool = False
    cached: bool = False
    partial: bool = False
    hot_vector: int = 0
    packed_width: int = 0
    core_format: int = 0


class Source(NamedTuple):
    """How to compile and launch one kernel."""

    path: str
    name: str
    constants: dict[str, int]
    threads: int = THREADS
    shared_bytes: int = 0


def sources_of(
    sizes: Tiling, variant: Variant, pooling: Gathering, summing: Gathering, scaled: bool
) -> dict[str, Source]:
    """The kernels by the names that `Kernels` takes. `scaled` says whether the batch has weights or means."""
    row = tiling.row_stride(sizes.q)
    of_ids = _if_set(SEQUENCES=variant.sequences, HASHED=variant.hashed, CACHED=variant.cached)
    of_cores = _if_set(CORE_FORMAT=variant.core_format)
    of_output = _if_set(SEQUENCES=variant.sequences)
    of_packed_rows = packed.CONSTANTS | {"PACKED_WIDTH": variant.packed_width} if variant.packed_width else {}
    sources: dict[str, Source] = {}

    def add(path: str, constants: dict[str, int], shared_bytes: int = 0, **threads: int) -> None:
        for name, count in threads.items():
            sources[name] = Source(path, name, constants, count, shared_bytes)

    grouping = sizes.grouping_constants | of_ids
    add("group/bitmap.cu", grouping, mark_rows=256, count_slices=128, rank_slices=128)
    add("group/sparse.cu", grouping, mark_cells=256, number_cells=256, mark_digits=256, number_digits=256)
    add("group/sparse.cu", grouping, finish_slots=256)
    add("group/sort.cu", grouping, write_keys=256, flag_heads=256, number_rows=256)
    for method in "bitmap", "sparse", "sort":
        sources[f"schedule_{method}"] = Source(f"group/{method}.cu", "schedule", grouping, 1024)
        sources[f"cut_work_{method}"] = Source(f"group/{method}.cu", "cut_work", grouping, 256)
    add("group/describe.cu", sizes.record_constants, describe_tiles=128)

    rebuild = sizes.tile_constants | of_cores | of_output | _if_set(PACKED_WIDTH=variant.packed_width)
    add("forward/rebuild.cu", rebuild, pack_for_forward=256)
    add("forward/rebuild.cu", rebuild, tiling.REBUILD_SHARED_BYTES, rebuild_rows=tiling.TILE_THREADS)
    pool = pooling.constants | of_ids
    name = "pool_scaled" if scaled else "pool"
    sources["pool"] = Source("forward/pool.cu", name, pool, pooling.threads, pooling.pool_shared_bytes(scaled))
    add("forward/pool.cu", pool, pooling.pool_shared_bytes(False), weight_gradient=pooling.threads)
    add("forward/repeats.cu", {"ROW_VECTORS": row // 4} | of_ids, copy_repeats=256)
    direct = sizes.shape_constants | of_cores | of_ids | {"THREADS": THREADS, "HOT": int(variant.hot_vector > 0)}
    if variant.packed_width:
        direct |= packed.CONSTANTS | {"PACKED": 1}
        add("hot/gather.cu", of_packed_rows | sizes.record_constants, gather_packed_rows=128)
    add("forward/one_hot.cu", direct, one_hot=THREADS, few_bags=THREADS)
    if variant.hot_vector:
        hot = {"VECTOR": variant.hot_vector, "ROW_VECTORS": row // variant.hot_vector}
        add("tiles/hot_rows.cu", hot | sizes.record_constants | of_output, add_hot_rows=128, update_hot_rows=128)

    check = {"VECTOR": variant.vector, "TEAM_LANES": tiling.team_lanes(row, variant.vector, 256)}
    add("backward/check.cu", check | of_output, check_gradient=256)
    kinds = {"SCALED": int(scaled), "PARTIAL": int(variant.partial), "SUM_SHARED_BYTES": tiling.SUM_SHARED_BYTES}
    summed = summing.constants | kinds | of_ids
    add("backward/row_gradients.cu", summed, tiling.SUM_SHARED_BYTES, sum_row_gradients=summing.threads)
    gradients = "backward/core_gradients.cu", sizes.tile_constants | of_packed_rows
    add(*gradients, pack_for_backward=256, finish_cores=256)
    add(*gradients, tiling.GRADIENT_SHARED_BYTES, core_gradients=tiling.TILE_THREADS)
    return sources


def _if_set(**macros: int) -> dict[str, int]:
    """Those of `macros` that differ from their default of 0."""
    return {name: int(value) for name, value in macros.items() if value}


class Kernels(dict[str, Kernel]):
    """A family's kernels by name, for batches that are `scaled` or not. Each is compiled when it is first asked for."""

    def __init__(self, gpu: Gpu, sizes: Tiling, variant: Variant, scaled: bool) -> None:
        self._gpu = gpu
        self.scaled = scaled
        row = tiling.row_stride(sizes.q)
        self.pooling = Gathering.for_pooling(row, variant.vector)
        # The gradient of a sequence has whole rows, padding included.
        vector = 4 if variant.sequences else variant.vector
        self.summing = Gathering.for_row_gradients(row, vector, is_plain=not (scaled or variant.partial))
        self.sources = sources_of(sizes, variant, self.pooling, self.summing, scaled)

    def __missing__(self, name: str) -> Kernel:
        self[name] = self._gpu.kernel(*self.sources[name])
        return self[name]
