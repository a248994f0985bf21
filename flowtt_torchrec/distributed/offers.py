"""The sharding types that a sharder offers to a planner, table by table.

Every type runs. But one that splits a table gives each rank all of its hot rows, and each rank steps them for the
global batch, while TorchRec's planner would count on a share of both. So that planner gets those types only where a
constraint names them.
"""

import contextlib
import contextvars
from collections.abc import Collection, ItemsView, Iterator, Mapping
from typing import Any

from torch import nn
from torchrec.distributed.types import ShardingType

from flowtt_torchrec.distributed.placement import DATA_PARALLEL, TABLE_WISE

# Whether the table whose options a planner is listing has hot rows. TorchRec asks for the types without naming it.
_AT_HOT_TABLE = contextvars.ContextVar("at_hot_table", default=False)
_PRICES_HOT_ROWS = contextvars.ContextVar("prices_hot_rows", default=False)


class ShardableParameters(dict[str, nn.Parameter]):
    """While its `items` are gone through, `offered_types` answers for the table whose turn it is."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], with_hot_rows: Collection[str]) -> None:
        super().__init__(parameters)
        self.with_hot_rows = with_hot_rows

    def items(self) -> Any:
        return _Turns(self)


class _Turns(ItemsView[str, nn.Parameter]):
    def __init__(self, parameters: ShardableParameters) -> None:
        super().__init__(parameters)
        self._parameters = parameters

    def __iter__(self) -> Iterator[tuple[str, nn.Parameter]]:
        try:
            for name in self._parameters:
                _AT_HOT_TABLE.set(name in self._parameters.with_hot_rows)
                yield name, self._parameters[name]
        finally:
            _AT_HOT_TABLE.set(False)


class _OnRequest(str):
    """A sharding type that TorchRec's planner takes only where a constraint names it.

    Without a constraint, the planner keeps the types for which `kind != "grid_shard"`. While it lists the options of
    a table with hot rows, that test is false for this type too.
    """

    def __ne__(self, other: object) -> bool:
        if other == ShardingType.GRID_SHARD.value and _AT_HOT_TABLE.get():
            return False
        return super().__ne__(other)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """A plan that is copied, sent or stored holds an ordinary string."""
        return str, (str(self),)


def offered_types(types: list[str]) -> list[str]:
    if not _AT_HOT_TABLE.get() or _PRICES_HOT_ROWS.get():
        return types
    return [kind if kind in (DATA_PARALLEL, TABLE_WISE) else _OnRequest(kind) for kind in types]


@contextlib.contextmanager
def offering_all_types() -> Iterator[None]:
    """For a planner that knows what replicated hot rows cost."""
    token = _PRICES_HOT_ROWS.set(True)
    try:
        yield
    finally:
        _PRICES_HOT_ROWS.reset(token)
