"""Proposes plans that trade total work against balance, and then a bounded number of TorchRec's own."""

import collections
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from torchrec.distributed.planner.proposers import GreedyProposer, GridSearchProposer, UniformProposer
from torchrec.distributed.planner.types import Enumerator, Proposer, ShardingOption
from torchrec.distributed.types import ShardingType

from flowtt_torchrec.distributed.planner.costs import Costs

# Limits on what one table may add to one rank, as multiples of the mean load of a rank.
_PEAK_LIMITS = (float("inf"), 2, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 64, 0)
# Once a plan exists, each stock proposer stops after this many shards, which take about a second to place.
_SHARD_BUDGET = 30_000
# Among options of equal cost, the first wins.
_SIMPLEST_FIRST = [kind.value for kind in (ShardingType.TABLE_WISE, ShardingType.DATA_PARALLEL, ShardingType.ROW_WISE)]


class _Candidate(NamedTuple):
    total_ms: float
    peak_ms: float
    option: ShardingOption


class TTProposer(Proposer):
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._current: list[ShardingOption] | None = None
        self._has_plan = False

    def load(self, search_space: list[ShardingOption], enumerator: Enumerator | None = None) -> None:
        self._has_plan = False
        self._search = self._proposals(search_space, enumerator)
        self._current = next(self._search)

    def propose(self) -> list[ShardingOption] | None:
        return self._current

    def feedback(self, partitionable: bool, *args: Any, **kwargs: Any) -> None:
        self._has_plan |= partitionable
        self._current = self._search.send((partitionable, args, kwargs))

    def _proposals(
        self, space: list[ShardingOption], enumerator: Enumerator | None
    ) -> Generator[list[ShardingOption] | None, Any, None]:
        seen = set()
        for proposal in self._balanced(space):
            if (key := tuple(map(id, proposal))) not in seen:
                seen.add(key)
                yield proposal
        # These find the plans that only just fit in memory.
        for stock in GreedyProposer(), GreedyProposer(use_depth=False), UniformProposer(), GridSearchProposer():
            stock.load(space, enumerator)
            shards = 0
            while (proposal := stock.propose()) and not (self._has_plan and shards > _SHARD_BUDGET):
                shards += sum(option.num_shards for option in proposal)
                partitionable, args, kwargs = yield proposal
                stock.feedback(partitionable, *args, **kwargs)
        yield None

    def _balanced(self, space: list[ShardingOption]) -> Iterator[list[ShardingOption]]:
        """Each table takes its cheapest option that stays below a limit per rank, for ever lower limits."""
        costs = self._costs
        tables: dict[str, list[_Candidate]] = collections.defaultdict(list)
        for option in sorted(space, key=lambda option: (option.fqn, _simplicity(option), option.compute_kernel)):
            # Rounded, so that options that differ only in the order of additions count as equal.
            total, peak = (float(f"{ms:.6g}") for ms in costs.spread(option))
            tables[option.fqn].append(_Candidate(total, peak, option))
        mean = sum(min(each.total_ms for each in table) for table in tables.values()) / costs.topology.world_size
        for limit in _PEAK_LIMITS:
            yield [_cheapest(table, limit * mean) for table in tables.values()]
        # Every sharding type among the TT tables is one more call, so try each type by itself too.
        for kind in _SIMPLEST_FIRST:
            yield [
                _cheapest([c for c in table if fqn in costs.tables and c.option.sharding_type == kind] or table, mean)
                for fqn, table in tables.items()
            ]


def _simplicity(option: ShardingOption) -> tuple[int, str]:
    return [*_SIMPLEST_FIRST, option.sharding_type].index(option.sharding_type), option.sharding_type


def _cheapest(candidates: list[_Candidate], limit_ms: float) -> ShardingOption:
    return min(candidates, key=lambda each: (max(each.peak_ms, limit_ms), each.total_ms)).option
