"""Keeps the ranks' copies of an unsharded collection equal under DDP and FSDP, in what is no parameter or buffer."""

import weakref
from typing import Any

import torch.distributed as dist

from flowtt_torchrec import internals
from flowtt_torchrec.modules.table import TTTable


class Replication:
    """What one collection knows about the wrapper that replicates it."""

    def __init__(self) -> None:
        self._ddp: Any = lambda: None
        self._replicated: set[str] = set()

    def follow_ddp(self, tables: Any) -> None:
        """In the first call under a DDP: send the first rank's orders and hot indexes after its weights."""
        ddp = internals.running_ddp()
        if ddp is None or ddp is self._ddp():
            return
        self._ddp = weakref.ref(ddp)
        self._replicated = set()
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
                dist.broadcast(table.hot.index, group=ddp.process_group, group_src=0)

    def refuse_to_train(self, tables: Any, names: list[str]) -> None:
        """Raise if the hot rows of one of the named tables have copies on other ranks."""
        if any(internals.is_under_fsdp(tables[name].hot) for name in names):
            wrapper = "FSDP"
        elif self._ddp() is not None and self._replicated.intersection(names):
            wrapper = "DistributedDataParallel"
        else:
            return
        raise RuntimeError(
            f"the hot rows of the tables {names} would hold other ids on each rank, so {wrapper} cannot average their "
            "gradients. Use DistributedModelParallel."
        )
