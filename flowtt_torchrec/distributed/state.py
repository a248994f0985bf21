"""What every rank holds of a TT table, as the `ShardedTensor`s that jobs expect in a state dict.

Jobs tell tables from dense layers by that class, and many save nothing else of them. The shards of such a tensor may
not overlap, so each rank names a block of its copy as its shard:

    rank 0 holds  | shard |       |       |
    rank 1 holds  |       | shard |       |
    rank 2 holds  |       |       | shard |

`torch.distributed.checkpoint` writes the shards, and reads into the whole copy. A job that fills the shards itself
leaves each rank with one fresh block, and the ranks exchange those before the tensor is next used.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torchrec.distributed.types import Shard, ShardedTensor, ShardedTensorMetadata, ShardMetadata, TensorProperties

from flowtt_torchrec import internals
from flowtt_torchrec.modules.mismatch import is_optimizer_entry

# As on any `ShardedTensor`, these give another.
_CONVERSIONS = {"clone", "contiguous", "detach"}
# These read no value, so that one rank may ask for them alone at any time.
_PROPERTIES = {
    *("device", "dim", "dtype", "element_size", "is_cpu", "is_cuda", "is_floating_point", "is_meta", "layout"),
    *("nbytes", "ndim", "numel", "requires_grad", "shape", "size"),
}


class Copies:
    """Keeps some tensors equal on the ranks of `group`, though the job writes only into each rank's block of them.

    Args:
        device: where the collectives of `group` take their tensors.
        list_tensors: gives the tensors, in the same order on every rank.
    """

    def __init__(self, group: Any, device: torch.device, list_tensors: Callable[[], list[Tensor]]) -> None:
        self.group = group
        self._device = device
        self._list_tensors = list_tensors
        self._start_clock()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_clock()

    def _start_clock(self) -> None:
        """The clock's version grows with each write into a block."""
        with torch.inference_mode(False):
            self._clock = torch.empty(0, device="cpu")
        self._joined_version = internals.version_of(self._clock)

    def wrap(self, whole: Tensor) -> "Replicated":
        """The entry for one of the tensors. It takes no communication."""
        ranks = dist.get_process_group_ranks(self.group)
        parts = []
        for rank, rows in zip(ranks, _blocks(len(whole), len(ranks)), strict=True):
            offsets = [rows.start] + [0] * (whole.dim() - 1)
            parts.append(ShardMetadata(offsets, [len(rows), *whole.shape[1:]], f"rank:{rank}/{whole.device}"))
        metadata = ShardedTensorMetadata(parts, whole.size(), TensorProperties(dtype=whole.dtype))
        block = internals.with_version_of(self._clock, self._own_block(internals.plain(whole)))
        block.__class__ = _Block
        entry: Any = internals.sharded_tensor([Shard(block, parts[self.group.rank()])], metadata, self.group)
        entry.__class__ = Replicated
        entry.copies = self
        entry.held = whole
        entry.block = block
        return entry  # type: ignore[no-any-return]

    def wrap_copy(self, whole: Tensor) -> "Replicated":
        """The entry for a tensor that is not among them."""
        return Copies(self.group, self._device, lambda: [whole]).wrap(whole)

    def join(self) -> None:
        """Exchange the blocks if any was written. That is a collective, so every rank must have written its own."""
        version = internals.version_of(self._clock)
        if version == self._joined_version:
            return
        self._joined_version = version
        with torch.no_grad():
            for whole in self._list_tensors():
                joined = torch.zeros(whole.shape, dtype=whole.dtype, device=self._device)
                self._own_block(joined).copy_(self._own_block(internals.plain(whole)))
                _merge(joined, self.group)
                whole.copy_(joined)

    def _own_block(self, whole: Tensor) -> Tensor:
        rows = _blocks(len(whole), self.group.size())[self.group.rank()]
        return whole[rows.start : rows.stop]


class _Block(Tensor):
    """An ordinary tensor, but that a write through its `data` counts in its version too."""

    __torch_function__ = nn.Parameter.__torch_function__  # type: ignore[assignment] # It gives ordinary tensors.

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class Replicated(ShardedTensor):
    """A `ShardedTensor` of which this rank holds all. PyTorch's functions and pickles take it as that tensor."""

    copies: Copies
    held: Tensor
    block: Tensor

    def whole(self) -> Tensor:
        self.copies.join()
        return self.held

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = internals.function_name(function)
        if name in _PROPERTIES and isinstance(args[0], Replicated):
            return function(args[0].held, *args[1:], **(kwargs or {}))
        result = function(*_unwrapped(args), **_unwrapped(kwargs or {}))
        return args[0].converted(result) if name in _CONVERSIONS else result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached from the `__torch_function__` of another argument."""
        return function(*_unwrapped(args), **_unwrapped(kwargs or {}))

    def converted(self, whole: Tensor) -> "Replicated":
        is_alias = whole.device == self.held.device and whole.data_ptr() == self.held.data_ptr()
        return self if is_alias else self.copies.wrap_copy(whole)

    def to(self, *args: Any, **kwargs: Any) -> "Replicated":
        return self.converted(self.whole().to(*args, **kwargs))

    def cpu(self, *args: Any, **kwargs: Any) -> "Replicated":
        return self.converted(self.whole().cpu(*args, **kwargs))

    def cuda(self, *args: Any, **kwargs: Any) -> "Replicated":
        return self.converted(self.whole().cuda(*args, **kwargs))

    def gather(self, dst: int = 0, out: Tensor | None = None, *args: Any, **kwargs: Any) -> None:
        whole = self.whole()
        if self.copies.group.rank() != dst:
            return
        if out is None or out.shape != whole.shape:
            raise ValueError(f"rank {dst} must give gather an `out` of the shape {tuple(whole.shape)}")
        out.detach().copy_(whole)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """`async_save` copies a tensor's attributes with its values, and a process group cannot be copied."""
        return {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        """What `torch.distributed.checkpoint` is to read on this rank: every rank's block."""
        parts = [part for part in self.metadata().shards_metadata if part.shard_sizes[0]]
        return [ChunkStorageMetadata(torch.Size(part.shard_offsets), torch.Size(part.shard_sizes)) for part in parts]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        """The block that `torch.distributed.checkpoint` reads into or writes from."""
        (own,) = self.local_shards()
        offsets = list(index.offset or ())
        if own.tensor is not self.block and offsets == own.metadata.shard_offsets:
            return own.tensor  # type: ignore[no-any-return] # An asynchronous save has put its own copy there.
        part = next(part for part in self.metadata().shards_metadata if part.shard_offsets == offsets)
        return self.held.narrow(0, offsets[0], part.shard_sizes[0])


def with_whole_tensors(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with an ordinary tensor for each entry that every rank holds, and without optimizer state."""
    weights = {key: value for key, value in state.items() if not is_optimizer_entry(key)}
    return {key: value.whole() if isinstance(value, Replicated) else value for key, value in weights.items()}


def assembled(value: ShardedTensor, group: dist.ProcessGroup | None, device: torch.device) -> Tensor:
    """All of `value`, on `device`. Every rank of `group` calls this."""
    whole = torch.zeros(value.size(), dtype=value.dtype, device=device)
    for shard in value.local_shards():
        spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        whole[tuple(slice(start, start + size) for start, size in spans)] = shard.tensor.detach()
    _merge(whole, group)
    return whole


def _merge(tensor: Tensor, group: dist.ProcessGroup | None) -> None:
    """Each element must be zero on all ranks but one. Summing bytes keeps its bits, whatever the type."""
    dist.all_reduce(tensor.view(-1).view(torch.uint8), group=group)


def _blocks(rows: int, count: int) -> list[range]:
    size = -(-rows // count)
    return [range(min(place * size, rows), min((place + 1) * size, rows)) for place in range(count)]


def _unwrapped(value: Any) -> Any:
    if isinstance(value, Replicated):
        return value.whole()
    if type(value) in (list, tuple):
        return type(value)(map(_unwrapped, value))
    if isinstance(value, dict):
        return {key: _unwrapped(each) for key, each in value.items()}
    return value
