"""What a sharding plan means for a TT table.

Plans are made for a proxy of the cores' size. The sharded collection needs them for the table's real rows.
"""

import collections
import dataclasses
import warnings

import torch
from torch import nn
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.types import EnumerableShardingSpec, ParameterSharding, ShardingType, ShardMetadata

from flowtt_torchrec import internals
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.tt.shape import TTShape

DATA_PARALLEL, TABLE_WISE = ShardingType.DATA_PARALLEL.value, ShardingType.TABLE_WISE.value
ROW_SPLITTING = frozenset(
    kind.value for kind in (ShardingType.ROW_WISE, ShardingType.TABLE_ROW_WISE, ShardingType.GRID_SHARD)
)
COLUMN_SPLITTING = frozenset(
    kind.value for kind in (ShardingType.COLUMN_WISE, ShardingType.TABLE_COLUMN_WISE, ShardingType.GRID_SHARD)
)
# The kernels under which a planner counts the cores in device memory, which is where they always are.
DEVICE_KERNELS = frozenset(kernel.value for kernel in (EmbeddingComputeKernel.FUSED, EmbeddingComputeKernel.DENSE))


def proxy_parameter(table: TTTable) -> nn.Parameter:
    """A meta matrix as wide as the table and as large as all that it holds, with the cores' optimizer tags."""
    shape = table.shape
    floats = shape.numel + (table.order_bytes + table.hot_bytes) // torch.float32.itemsize
    proxy = nn.Parameter(torch.empty(-(-floats // shape.dim), shape.dim, dtype=torch.float32, device="meta"))
    internals.copy_tags(table.cores[0], proxy)
    return proxy


def is_replicated(sharding_type: str, ranks: list[int]) -> bool:
    """Whether every rank holds the cores. A table whose shards all lie on one rank has that rank as its owner."""
    return sharding_type == DATA_PARALLEL or len(set(ranks)) > 1


def logical_sharding(name: str, shape: TTShape, planned: ParameterSharding) -> ParameterSharding:
    """`planned` with the table's real row ranges, under the kernel name that stock state handling skips."""
    if planned.compute_kernel not in DEVICE_KERNELS:
        warnings.warn(
            f"table {name!r}: the plan gives it the compute kernel {planned.compute_kernel!r}, but TT cores stay in "
            "device memory, so the plan undercounts that memory. make_planner does not offer this kernel.",
            stacklevel=2,
        )
    spec = planned.sharding_spec
    if spec is not None:
        spec = EnumerableShardingSpec(_logical_shards(name, shape, spec.shards))
    kernel = EmbeddingComputeKernel.CUSTOMIZED_KERNEL.value
    return dataclasses.replace(planned, sharding_spec=spec, compute_kernel=kernel)


def _logical_shards(name: str, shape: TTShape, shards: list[ShardMetadata]) -> list[ShardMetadata]:
    """Shards of the same columns take equal blocks of rows in turn, as TorchRec's input distribution assumes."""
    width = sum({shard.shard_offsets[1]: shard.shard_sizes[1] for shard in shards}.values())
    if width != shape.dim:
        raise ValueError(f"table {name!r}: the plan's shards cover {width} of its {shape.dim} columns")
    blocks = collections.Counter(shard.shard_offsets[1] for shard in shards)
    next_row = dict.fromkeys(blocks, 0)
    logical = []
    for shard in shards:
        column = shard.shard_offsets[1]
        start = next_row[column]
        next_row[column] = stop = min(start + -(-shape.rows // blocks[column]), shape.rows)
        logical.append(ShardMetadata([start, column], [stop - start, shard.shard_sizes[1]], shard.placement))
    return logical
