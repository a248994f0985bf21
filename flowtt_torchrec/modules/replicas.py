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

    `peers` has those ranks, or is None for this one alone.
    """

    tables: Sequence[int]
    peers: Peers | None = None


class Replication:
    """What one collection knows about the wrapper that replicates it."""

    def __init__(self) -> None:
        self._ddp: Any = lambda: None
        self._replicated: set[str] = set()
        self._peers: Peers | None = None
        self._of_mesh: dict[Any, Peers] = {}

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
        by_peers: dict[Peers | None, list[int]] = {}
        for place in places:
            name = names[place]
            peers = None
            if internals.is_under_fsdp(tables[name].hot):
                peers = self._fsdp_peers(name, tables[name])
            elif name in self._replicated and self._ddp() is not None:
                peers = self._peers
            by_peers.setdefault(peers, []).append(place)
        return [Counting(own, peers) for peers, own in by_peers.items()]

    def _fsdp_peers(self, name: str, table: TTTable) -> Peers:
        if not table.hot_width:
            raise RuntimeError(
                f"the fp32 hot rows of table {name!r} do not train under FSDP. Give them hot_bits=8, or use "
                "DistributedDataParallel or DistributedModelParallel."
            )
        weight = table.hot.sharded_weight()
        if weight is None:
            raise RuntimeError(
                f"the hot rows of table {name!r} do not train under FullyShardedDataParallel. Use fully_shard, or "
                "give the table no hot rows, as compress does with hot_share=0."
            )
        mesh = weight.device_mesh
        if mesh not in self._of_mesh:
            self._of_mesh[mesh] = Peers(mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD)  # type: ignore[arg-type]
        return self._of_mesh[mesh]
