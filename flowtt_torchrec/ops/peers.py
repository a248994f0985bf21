"""Ranks that hold replicas of the same tables, and the collectives by which they agree and see the global batch."""

import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_HOST_GROUPS: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]" = weakref.WeakKeyDictionary()


def padded(values: Tensor, size: int, padding: float = 0) -> Tensor:
    """`values`, filled up to `size` rows."""
    if len(values) == size:
        return values
    return torch.cat([values, values.new_full((size - len(values), *values.shape[1:]), padding)])


class Peers:
    """All ranks of `group` must make it together.

    The hosts agree on the size of each collective among themselves, from the sizes of their tensors. So no host waits
    for its device, and a CUDA graph that all ranks capture together holds collectives of fixed sizes.

    Args:
        divisor: what the sum of the ranks' gradients is divided by.
        split_columns: whether several ranks may look up one id of the batch, each for its own columns.
    """

    def __init__(self, group: dist.ProcessGroup, divisor: int = 1, split_columns: bool = False) -> None:
        self.group = group
        self.divisor = divisor
        self.split_columns = split_columns
        self._on_hosts = group
        if "gloo" not in dist.get_backend(group):
            if group not in _HOST_GROUPS:
                ranks = dist.get_process_group_ranks(group)
                _HOST_GROUPS[group] = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
            self._on_hosts = _HOST_GROUPS[group]

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """The largest of each of `numbers` on any rank. Only the hosts take part."""
        agreed = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(agreed, dist.ReduceOp.MAX, self._on_hosts)
        return agreed.tolist()

    def gather(self, values: Tensor, size: int, padding: float = 0) -> Tensor:
        """The `values` of all ranks, one after another, each padded to `size` rows."""
        joined = values.new_empty(self.group.size() * size, *values.shape[1:])
        if size:
            dist.all_gather_into_tensor(joined, padded(values, size, padding), self.group)
        return joined

    def gather_columns(self, *columns: Tensor) -> list[Tensor]:
        """As `gather` of each, in one collective. They are vectors of any types, and of one length on all ranks."""
        in_bytes = [column.unsqueeze(1).view(torch.uint8) for column in columns]
        joined = self.gather(torch.cat(in_bytes, dim=1), len(columns[0]))
        parts = joined.split([column.element_size() for column in columns], dim=1)
        # Only bytes that lie next to each other, at an aligned address, can be viewed as a wider type.
        copies = [part.clone(memory_format=torch.contiguous_format) for part in parts]
        return [copy.view(column.dtype).squeeze(1) for copy, column in zip(copies, columns, strict=True)]
