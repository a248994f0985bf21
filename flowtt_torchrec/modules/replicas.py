"""Keeps the ranks' copies of an unsharded collection equal under DDP and FSDP, in what is no parameter or buffer."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from flowtt_torchrec import internals
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.ops.peers import Peers


class Counting(NamedTuple):
    """Tables, by place, whose hot rows count the batches of the same ranks.

    Attributes:
        peers: those ranks, or None for this one alone.
        is_under_fsdp: whether FSDP shards their weights. The ranks are then those of the weights' mesh.
    """

    tables: Sequence[int]
    peers: Peers | None = None
    is_under_fsdp: bool = False


class Replication:
    """What one collection knows about the wrapper that replicates it."""

    def __init__(self) -> None:
        self._ddp: Any = lambda: None
        self._replicated: set[str] = set()
        self._peers: Peers | None = None

    def follow_ddp(self, tables: Any) -> None:
        """In the first call under a DDP: send the first rank's orders and hot rows after its weights."""
        ddp = internals.running_ddp()
        if ddp is None or ddp is self._ddp():
            return
        self._ddp = weakref.ref(ddp)
        self._replicated = set()
        self._peers = None
        if ddp.process_group.size() == 1:
            return
        held = set(map(id, internals.ddp_parameters(ddp)))
        for name, table in tables.items():
            if not isinstance(table, TTTable) or id(table.cores[0]) not in held:
                continue
            self._replicated.add(name)
            order = table.order_on(table.cores[0].device)
            if order is not None:
                dist.broadcast(order, group=ddp.process_group, group_src=0)
            if table.hot_rows:
                self._peers = self._peers or Peers(ddp.process_group)
                for tensor in table.hot.stored_tensors().values():
                    dist.broadcast(internals.plain(tensor), group=ddp.process_group, group_src=0)

    def countings(self, tables: Any, names: Sequence[str], places: Sequence[int]) -> list[Counting]:
        """Divide the `places` among `names` by the wrapper that replicates their tables."""
        sharded = [place for place in places if internals.is_under_fsdp(tables[names[place]].hot)]
        refused = [names[place] for place in sharded if not tables[names[place]].hot_width]
        if refused:
            raise RuntimeError(
                f"the fp32 hot rows of the tables {refused} do not train under FSDP. Give them hot_bits=8, or use "
                "DistributedDataParallel or DistributedModelParallel."
            )
        replicated = []
        if self._ddp() is not None:
            replicated = [place for place in places if names[place] in self._replicated]
        alone = sorted(set(places).difference(sharded, replicated))
        each = Counting(alone), Counting(replicated, self._peers), Counting(sharded, is_under_fsdp=True)
        return [counting for counting in each if counting.tables]
