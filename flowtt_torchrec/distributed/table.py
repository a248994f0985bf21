"""The TT tables that a rank holds: their parameters and state dict, their replicas, and their optimizer."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torchrec.distributed.types import (
    Shard,
    ShardedTensor,
    ShardedTensorMetadata,
    ShardingEnv,
    ShardingEnv2D,
    ShardMetadata,
    TensorProperties,
)
from torchrec.optim.fused import FusedOptimizer

from flowtt_torchrec.distributed.optimizer_entries import OptimizerEntries
from flowtt_torchrec.distributed.placement import DATA_PARALLEL
from flowtt_torchrec.distributed.state import Replicated, assembled
from flowtt_torchrec.internals import plain, sharded_tensor
from flowtt_torchrec.modules.in_backward import keep_hooked_nodes
from flowtt_torchrec.modules.mismatch import like_advice, take_optimizer_entries
from flowtt_torchrec.modules.optimizer_rule import Choice
from flowtt_torchrec.modules.table import TTTable, hot_module


class ShardedTTTable(TTTable):
    """Holds the cores, or stand-ins for them on a rank that does not own the table.

    Args:
        source: the unsharded table.
        owner: the placement of the one rank whose cores count, or None if all ranks have replicas.
        group: the process group that `owner` belongs to.
        is_local: whether this rank's cores count.
        shadowed: gives the other ranks stand-ins of full size, which take the owner's gradient, in place of empty ones.

    Attributes:
        optimizer_entries: None if its state dict has no optimizer state.
    """

    optimizer_entries: OptimizerEntries | None = None

    def __init__(
        self,
        source: TTTable,
        device: torch.device,
        owner: Any,
        group: dist.ProcessGroup | None,
        is_local: bool,
        shadowed: bool,
    ) -> None:
        super().__init__(
            source.shape, torch.device("meta"), source.order, source.hashed, source.hot_rows, source.hot_width
        )
        self.is_local, self.owner, self.group = is_local, owner, group
        self.has_cores = is_local or shadowed
        keep_hooked_nodes(source)
        for k, core in enumerate(source.cores):
            values = torch.empty(core.shape if self.has_cores else 0, dtype=torch.float32, device=device)
            self.cores[k] = nn.Parameter(values, core.requires_grad)
        if self.hot_rows:
            self._hot_sizes = {name: tuple(each.shape) for name, each in self.hot.stored_tensors().items()}
            self.hot = hot_module(self.hot_rows if self.has_cores else 0, self.hot_width, self.shape, device)
            self.hot.requires_grad_(source.hot.weight.requires_grad)
        self.register_state_dict_post_hook(_wrap_owned)
        self.register_state_dict_post_hook(_add_optimizer_entries)

    def owned_tensors(self) -> Iterator[tuple[str, Tensor, tuple[int, ...]]]:
        """The key, this rank's tensor and the owner's size of each entry that only the owner may hold."""
        for k, (core, size) in enumerate(zip(self.cores, self.shape.core_shapes, strict=True)):
            yield f"cores.{k}", core.detach(), size
        if self.hot_rows:
            for name, tensor in self.hot.stored_tensors().items():
                yield f"hot.{name}", tensor, self._hot_sizes[name]

    @torch.no_grad()
    def agree_on_order(self, source: TTTable, device: torch.device, group: dist.ProcessGroup | None) -> None:
        """Take the first rank's order, as each may have learned its own. It stays on `device` only beside the cores.

        Weights fit only their own order, so those of the first rank's unsharded table, `source`, come with it.
        """
        if self.order is None:
            return
        order = self.order.to(device)
        if group is not None and group.size() > 1:
            dist.broadcast(order, group=group, group_src=0)
            if self.owner is not None:
                self._take_first_ranks_weights(source, device, group)
        self.order = order if self.has_cores else order.cpu()

    def _take_first_ranks_weights(self, source: TTTable, device: torch.device, group: dist.ProcessGroup) -> None:
        has_weights = torch.tensor([int(not source.cores[0].is_meta)], device=device)
        dist.broadcast(has_weights, group=group, group_src=0)
        if not has_weights:
            return
        given = source.state_dict()
        for key, own, size in self.owned_tensors():
            values = torch.empty(size, dtype=own.dtype, device=device)
            if group.rank() == 0:
                values.copy_(given[key])
            dist.broadcast(values, group=group, group_src=0)
            if self.has_cores:
                own.copy_(values)

    def load_state(self, state: dict[str, Any], prefix: str, missing: list[str]) -> None:
        self._load_optimizer_state(take_optimizer_entries(state, prefix), prefix)
        owned = {prefix + name for name, _, _ in self.owned_tensors()} if self.owner is not None else set()
        for key, value in state.items():
            if not key.startswith(prefix) or not isinstance(value, ShardedTensor):
                continue
            if isinstance(value, Replicated):
                state[key] = value.whole()
            elif key not in owned or len(value.metadata().shards_metadata) > 1:
                state[key] = assembled(value, self.group, self.cores[0].device)
        super().load_state(state, prefix, missing)
        _unwrap_owned(self, state, prefix)

    def _load_optimizer_state(self, given: dict[str, Any], prefix: str) -> None:
        """A state dict without any leaves the optimizer as it is."""
        if self.optimizer_entries is None or not self.optimizer_entries.fits(given):
            return
        own = self.optimizer_entries.tensors() if self.is_local else {}
        for key, value in given.items():
            if isinstance(value, Replicated):
                value = value.whole()
            elif isinstance(value, ShardedTensor) and (self.owner is None or len(value.metadata().shards_metadata) > 1):
                value = assembled(value, self.group, self.cores[0].device)
            if key in own:
                own[key].copy_(_whole(prefix + key, value) if isinstance(value, ShardedTensor) else value)

    def on_owner(self, tensor: Tensor, size: tuple[int, ...]) -> ShardedTensor:
        """The entry whose one shard is the owner's `tensor`. The other ranks pass an empty one of the same kind."""
        # An optimizer may count its steps on the host.
        placement = f"rank:{self.owner.rank()}/cpu" if tensor.is_cpu else self.owner
        whole = ShardMetadata([0] * len(size), list(size), placement)
        metadata = ShardedTensorMetadata([whole], torch.Size(size), TensorProperties(dtype=tensor.dtype))
        return sharded_tensor([Shard(tensor, whole)] if self.is_local else [], metadata, self.group)


def _wrap_owned(table: ShardedTTTable, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for name, tensor, size in table.owned_tensors() if table.owner is not None else ():
        state[prefix + name] = table.on_owner(tensor, size)


def _add_optimizer_entries(table: ShardedTTTable, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    if table.optimizer_entries is None:
        return
    own = table.optimizer_entries.tensors()
    for key, form in table.optimizer_entries.forms.items():
        tensor = own[key] if table.is_local else form.empty()
        state[prefix + key] = tensor if table.owner is None else table.on_owner(tensor, form.size)


def _unwrap_owned(table: ShardedTTTable, state: dict[str, Any], prefix: str) -> None:
    for name, tensor, size in table.owned_tensors():
        if (value := state.get(key := prefix + name)) is None:
            continue
        if tuple(value.size()) != size:
            raise ValueError(
                f"{key} has shape {tuple(value.size())} in the state dict, but {size} in the model. {like_advice()}"
            )
        if not table.has_cores or (not table.is_local and isinstance(value, ShardedTensor)):
            state[key] = tensor
        elif isinstance(value, ShardedTensor):
            state[key] = _whole(key, value)


def _whole(key: str, value: ShardedTensor) -> Tensor:
    shards = value.local_shards()
    if len(shards) != 1 or shards[0].tensor.numel() != math.prod(value.size()):
        raise ValueError(f"{key} lies on another rank in the state dict. To change the plan, go through a checkpoint.")
    return shards[0].tensor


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
        if len(tensors) == 1:
            dist.broadcast(plain(tensors[0]), group=self.group, group_src=0)
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.broadcast(flat, group=self.group, group_src=0)
        for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(values.view(tensor.shape))

    def share(self, table: ShardedTTTable) -> float:
        """What scales this rank's gradient of a term that every rank's loss has, so that `reduce` counts it once."""
        if self.group is None:
            return 1
        return self.divisor / self.group.size() if table.owner is None else float(table.is_local)

    def reduce(self, gradient: Tensor) -> None:
        """Give every replica the gradient of the global batch."""
        if self.group is not None:
            dist.all_reduce(gradient, group=self.group)
            if self.divisor > 1:
                gradient.div_(self.divisor)


class FusedCoreOptimizer(FusedOptimizer):
    """Shares its `state` and `param_groups` with the `torch.optim` instances that step the cores in backward.

    Attributes:
        holders: the instance that steps each core.
        unnamed: the cores for which the job has named no optimizer. It may still give them to one of its own.
    """

    def __init__(
        self, cores: Mapping[str, nn.Parameter], choices: Mapping[str, Choice | None], unnamed: Iterable[Tensor] = ()
    ) -> None:
        chosen = {key: choice for key in cores if (choice := choices[key])}
        distinct: list[Choice] = []
        for choice in chosen.values():
            if choice not in distinct:
                distinct.append(choice)
        self._built: list[tuple[Choice, optim.Optimizer]] = []
        self.holders: dict[Tensor, optim.Optimizer] = {}
        for choice in distinct:
            own = [cores[key] for key in chosen if chosen[key] == choice]
            optimizer = choice.build(own)
            self._built.append((choice, optimizer))
            self.holders |= dict.fromkeys(own, optimizer)
        self.unnamed = set(unnamed)
        self._aside: dict[Tensor, tuple[str, optim.Optimizer]] = {}
        # All share one dict of states, so that each sees the entries that another puts in.
        state: Any = collections.defaultdict(dict)
        for core, optimizer in self.holders.items():
            state[core] = optimizer.state[core]
        for optimizer in self.holders.values():
            optimizer.state = state
        super().__init__({key: cores[key] for key in chosen}, state, self._groups())

    def set_aside(self, core: Tensor) -> None:
        """Stop holding one of the `unnamed` cores."""
        key = next(key for key, parameter in self.params.items() if parameter is core)
        holder = self.holders.pop(core)
        self._aside[core] = key, holder
        del self.params[key]
        self.state.pop(core, None)
        (group,) = holder.param_groups
        group["params"] = [parameter for parameter in group["params"] if parameter is not core]
        self.param_groups[:] = self._groups()

    def take_back(self, core: Tensor) -> None:
        """Undo `set_aside`."""
        key, holder = self._aside.pop(core)
        self.holders[core] = holder
        self.params[key] = core
        self.state[core] = {}
        holder.param_groups[0]["params"].append(core)
        self.param_groups[:] = self._groups()

    def _groups(self) -> list[dict[str, Any]]:
        return [group for _, optimizer in self._built for group in optimizer.param_groups if group["params"]]

    def step(self, closure: Any = None) -> None:
        """Nothing is left to do: backward has made the update."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Cores that are updated in backward hold no gradient."""

    def set_optimizer_step(self, step: int) -> None:
        for state in self.state.values():
            if "step" in state:
                state["step"].fill_(step)

    def update_hyper_parameters(self, params_dict: Mapping[str, Any]) -> None:
        """Takes FBGEMM's names, as the dense tables' optimizers do."""
        for choice, optimizer in self._built:
            choice.set_hyper_parameters(optimizer.param_groups[0], params_dict)
