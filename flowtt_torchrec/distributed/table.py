"""One TT table of a sharded collection, as this rank's parameters and state dict show it."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed.types import Shard, ShardedTensor, ShardedTensorMetadata, ShardMetadata, TensorProperties

from flowtt_torchrec.distributed.internals import sharded_tensor
from flowtt_torchrec.modules.table import TTTable


class ShardedTTTable(TTTable):
    """Holds the cores, or empty placeholders on a rank that does not own the table.

    Args:
        source: the unsharded table.
        is_local: whether this rank holds the cores.
        owner: the placement of the one rank that holds them, or None if all ranks do.
        group: the process group that `owner` belongs to.
    """

    def __init__(
        self, source: TTTable, device: torch.device, is_local: bool, owner: Any, group: dist.ProcessGroup | None
    ) -> None:
        super().__init__(source.shape, torch.device("meta"), source.order)
        self.is_local, self._owner, self._group = is_local, owner, group
        for k, core in enumerate(source.cores):
            values = torch.empty(core.shape if is_local else 0, dtype=torch.float32, device=device)
            self.cores[k] = nn.Parameter(values, core.requires_grad)
        self.register_state_dict_post_hook(_wrap_owned_cores)

    def agree_on_order(self, device: torch.device, group: dist.ProcessGroup | None) -> None:
        """Take the first rank's order, as each may have learned its own. It stays on `device` only beside the cores."""
        if self.order is not None:
            order = self.order.to(device)
            if group is not None and group.size() > 1:
                dist.broadcast(order, group=group, group_src=0)
            self.order = order if self.is_local else order.cpu()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        _unwrap_cores(self, state_dict, prefix)


def _wrap_owned_cores(table: ShardedTTTable, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    if table._owner is None:
        return
    for k, (core, size) in enumerate(zip(table.cores, table.shape.core_shapes, strict=True)):
        whole = ShardMetadata([0] * len(size), list(size), table._owner)
        metadata = ShardedTensorMetadata([whole], torch.Size(size), TensorProperties(dtype=core.dtype))
        shards = [Shard(core.detach(), whole)] if table.is_local else []
        state[f"{prefix}cores.{k}"] = sharded_tensor(shards, metadata, table._group)


def _unwrap_cores(table: ShardedTTTable, state: dict[str, Any], prefix: str) -> None:
    for k, (core, size) in enumerate(zip(table.cores, table.shape.core_shapes, strict=True)):
        if (value := state.get(key := f"{prefix}cores.{k}")) is None:
            continue
        if tuple(value.size()) != size:
            raise ValueError(f"{key} has shape {tuple(value.size())} in the state dict, but {size} in the model")
        if not table.is_local:
            state[key] = core.detach()
        elif isinstance(value, ShardedTensor):
            state[key] = _whole(key, value)


def _whole(key: str, value: ShardedTensor) -> Tensor:
    shards = value.local_shards()
    if len(shards) != 1 or shards[0].tensor.numel() != math.prod(value.size()):
        raise ValueError(f"{key} lies on another rank in the state dict. To change the plan, go through a checkpoint.")
    return shards[0].tensor
