"""The search space: TorchRec's, with true costs for TT tables and without kernels that they cannot use."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.shard_estimators import EmbeddingPerfEstimator, EmbeddingStorageEstimator
from torchrec.distributed.planner.types import (
    Enumerator,
    ParameterConstraints,
    PlannerError,
    PlannerErrorType,
    ShardEstimator,
    ShardingOption,
    Topology,
)
from torchrec.distributed.types import ModuleSharder, ShardingType

from flowtt_torchrec.distributed.offers import offering_all_types
from flowtt_torchrec.distributed.placement import DATA_PARALLEL, DEVICE_KERNELS, TABLE_WISE
from flowtt_torchrec.distributed.planner.costs import Costs, TableCost
from flowtt_torchrec.modules.collection import TTCollection, configs_of
from flowtt_torchrec.modules.config import TTConfig

_STRICT = PlannerErrorType.STRICT_CONSTRAINTS


class TTEnumerator(Enumerator):
    """Wraps `stock`, or else an `EmbeddingEnumerator`."""

    def __init__(
        self, costs: Costs, batch_size: int, constraints: Mapping[str, ParameterConstraints], stock: Enumerator | None
    ) -> None:
        self._costs, self._batch_size, self._constraints, self._given = costs, batch_size, constraints, stock
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        """TorchRec's statistics and plan hashes read attributes of the stock class."""
        return getattr(self.__dict__.get("_stock"), name)

    def enumerate(self, module: nn.Module, sharders: list[ModuleSharder[nn.Module]]) -> list[ShardingOption]:
        costs, constraints = self._costs, dict(self._constraints)
        costs.tables.clear()
        for path, collection, sharder in _collections(module, "", {each.module_type: each for each in sharders}):
            for config in configs_of(collection):
                if isinstance(config, TTConfig):
                    cost = TableCost.of(config.name, collection, sharder.fused_params, costs.model, costs.topology)
                    costs.tables[f"{path}.{config.name}"] = cost
                    constraints[config.name] = _on_device(config, self._constraints.get(config.name))
        estimators = [_PerfBySize(costs.topology, constraints), EmbeddingStorageEstimator(costs.topology, constraints)]
        self._stock = self._given or EmbeddingEnumerator(costs.topology, self._batch_size, constraints, estimators)
        with offering_all_types():
            options = self._stock.enumerate(module, sharders)
        options = [each for each in options if each.fqn not in costs.tables or each.compute_kernel in DEVICE_KERNELS]
        if unplaced := costs.tables.keys() - {option.fqn for option in options}:
            raise PlannerError(
                f"no allowed compute kernel and sharding type suit the TT tables {sorted(unplaced)}", _STRICT
            )
        options = _distinct(options, costs.topology.world_size)
        self._correct(options)
        return options

    def populate_estimates(self, sharding_options: list[ShardingOption]) -> None:
        assert self._stock is not None
        self._stock.populate_estimates(sharding_options)
        self._correct(sharding_options)

    def _correct(self, options: list[ShardingOption]) -> None:
        for option in options:
            if option.fqn in self._costs.tables:
                self._costs.estimate(option)


class _PerfBySize(ShardEstimator):
    """The stock time estimates, made once for all equal shards of an option, since they are slow."""

    def __init__(self, topology: Topology, constraints: dict[str, ParameterConstraints] | None = None) -> None:
        self._stock = EmbeddingPerfEstimator(topology, constraints)

    def estimate(self, sharding_options: list[ShardingOption], *args: Any, **kwargs: Any) -> None:
        samples = [copy.copy(option) for option in sharding_options]
        for sample in samples:
            sample.shards = list({tuple(shard.size): shard for shard in sample.shards}.values())
        self._stock.estimate(samples, *args, **kwargs)
        for option, sample in zip(sharding_options, samples, strict=True):
            perfs = {tuple(shard.size): shard.perf for shard in sample.shards}
            for shard in option.shards:
                shard.perf = copy.copy(perfs[tuple(shard.size)])


def _distinct(options: list[ShardingOption], world_size: int) -> list[ShardingOption]:
    """Without the options that only rename a simpler one, each of which would cost collectives of its own."""
    offered = {(option.fqn, option.sharding_type, option.compute_kernel) for option in options}

    def is_alias(option: ShardingOption) -> bool:
        simpler = None
        if option.num_shards == 1 and option.sharding_type not in (TABLE_WISE, DATA_PARALLEL):
            simpler = TABLE_WISE
        elif option.num_shards == world_size and option.sharding_type == ShardingType.TABLE_ROW_WISE.value:
            simpler = ShardingType.ROW_WISE.value
        return (option.fqn, simpler, option.compute_kernel) in offered

    return [option for option in options if not is_alias(option)]


def _on_device(config: TTConfig, given: ParameterConstraints | None) -> ParameterConstraints:
    given = given or ParameterConstraints(pooling_factors=[1.0] * config.num_features())
    if not (kernels := sorted(DEVICE_KERNELS.intersection(given.compute_kernels or DEVICE_KERNELS))):
        raise PlannerError(
            f"table {config.name!r} is constrained to the compute kernels {given.compute_kernels}, "
            f"but TT cores stay in device memory and take only {sorted(DEVICE_KERNELS)}",
            _STRICT,
        )
    return dataclasses.replace(given, compute_kernels=kernels)


def _collections(
    module: nn.Module, path: str, sharders: Mapping[type[nn.Module], Any]
) -> Iterator[tuple[str, TTCollection, Any]]:
    """Each TT collection, with the path and the sharder of the module that is sharded: itself or one around it."""
    if sharder := sharders.get(type(module)):
        yield from ((path, each, sharder) for each in module.modules() if isinstance(each, TTCollection))
    elif isinstance(module, TTCollection):
        raise PlannerError(
            f"no sharder takes the {type(module).__name__} at {path!r}; pass flowtt_torchrec.get_default_sharders()"
        )
    else:
        for name, child in module.named_children():
            yield from _collections(child, f"{path}.{name}" if path else name, sharders)
