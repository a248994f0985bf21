"""Keeps the copies of cores on several ranks equal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed.types import ShardingEnv, ShardingEnv2D

from flowtt_torchrec.distributed.placement import DATA_PARALLEL


@dataclass(frozen=True)
class Replicas:
    """The ranks that hold the same cores (None for this rank alone), and what their gradients' sum is divided by."""

    group: dist.ProcessGroup | None
    divisor: int

    @classmethod
    def of(cls, env: ShardingEnv, sharding_type: str, replicated: bool) -> "Replicas":
        # TorchRec's output collectives have scaled the gradients within a sharding group; data-parallel has none.
        # Under 2D parallelism the sharding groups are averaged here, because `DMPCollection.sync` sees only FBGEMM.
        groups = env.num_sharding_groups() if isinstance(env, ShardingEnv2D) else 1
        divisor = groups * env.world_size if sharding_type == DATA_PARALLEL else groups
        group = env.process_group if replicated else env.replica_pg if isinstance(env, ShardingEnv2D) else None
        return cls(group if group is not None and group.size() > 1 else None, divisor)

    @torch.no_grad()
    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Give every replica the values of the first."""
        if self.group is None or not tensors or tensors[0].is_meta:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.broadcast(flat, group=self.group, group_src=0)
        for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(values.view(tensor.shape))

    def reduce(self, gradient: Tensor, then: Callable[[Tensor], None]) -> None:
        """From inside a backward pass: combine the replicas' gradients and pass the result to `then`.

        The all-reduce overlaps the rest of that pass, and `then` runs at its end.
        """
        if self.group is None:
            then(gradient)
            return
        work = dist.all_reduce(gradient, group=self.group, async_op=True)

        def finish() -> None:
            work.wait()
            then(gradient.div_(self.divisor) if self.divisor > 1 else gradient)

        torch.autograd.Variable._execution_engine.queue_callback(finish)
