"""What the plan, the job's optimizers and FBGEMM's options together ask of one sharded TT table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.types import ParameterSharding, ShardingEnv

from flowtt_torchrec.distributed.placement import DATA_PARALLEL, is_replicated
from flowtt_torchrec.modules.config import TTConfig
from flowtt_torchrec.modules.fbgemm_options import bad_id_mode, gradient_bound
from flowtt_torchrec.modules.optimizer_rule import Choice, choose_optimizer, has_default_optimizer, table_options
from flowtt_torchrec.modules.table import TTTable

# The fields of a config that promise something of single rows, and what that is.
_REFUSED_FIELDS = {
    "enable_embedding_update": "write a row without changing the others",
    "use_virtual_table": "add and evict single rows",
}


@dataclass(frozen=True)
class TableSettings:
    """The same on every rank.

    Attributes:
        choices: the in-backward optimizer of each parameter; None for one that gets `.grad`.
        unnamed: for each parameter, whether it has FBGEMM's default only until the job's own optimizer takes it.
        replicated: whether every rank holds the cores.
        gradient_bound: the magnitude to which the gradient of this rank's output is clamped, or None.
        on_bad_id: what `bounds_check_mode` says, or None to leave it to the collection.
    """

    choices: list[Choice | None]
    unnamed: list[bool]
    replicated: bool
    gradient_bound: float | None
    on_bad_id: str | None

    @classmethod
    def of(
        cls,
        config: TTConfig,
        table: TTTable,
        sharding: ParameterSharding,
        fused_params: Mapping[str, Any] | None,
        env: ShardingEnv,
    ) -> "TableSettings":
        """Raises a `ValueError`, with the table's name, for what a TT table cannot do."""
        name = config.name
        for field, promise in _REFUSED_FIELDS.items():
            if getattr(config, field, False):
                raise ValueError(f"table {name!r} has {field}=True, but a TT table cannot {promise}. Leave it dense.")
        choices = [choose_optimizer(name, table, parameter, fused_params) for parameter in table.parameters()]
        unnamed = [has_default_optimizer(parameter, fused_params) for parameter in table.parameters()]
        if table.hot_rows and not table.hot_width:
            # fp32 hot rows are too large to replicate on the chance that the job will step them itself.
            unnamed = [False] * len(unnamed)
        # All ranks need the gradient of a core that the job's own optimizer steps, to clip it alike.
        may_step_outside = any(unnamed) or not all(choices)
        replicated = may_step_outside or is_replicated(sharding.sharding_type, sharding.ranks)

        options = table_options(name, table, fused_params)
        if sharding.bounds_check_mode is not None:
            options["bounds_check_mode"] = sharding.bounds_check_mode
        bound = None
        if options.get("optimizer") != EmbOptimType.NONE:
            bound = gradient_bound(name, options)
        if bound is not None and sharding.sharding_type == DATA_PARALLEL and get_gradient_division():
            # FBGEMM clamps a gradient that the all-to-all has divided by the world size. This one is divided later.
            bound *= env.world_size
        return cls(choices, unnamed, replicated, bound, bad_id_mode(options))

    @property
    def part(self) -> str:
        """Tables of one sharding type share a lookup if this is equal. It is a valid name for a module."""
        holder = "replicated" if self.replicated else "owned"
        return f"{holder} {self.gradient_bound} {self.on_bad_id}".replace(".", "_")
