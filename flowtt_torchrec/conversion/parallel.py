"""`TTModelParallel`: the whole swap, as one changed import."""

from typing import Any

import torch
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ModuleSharder, ShardingEnv, ShardingPlan

from flowtt_torchrec.conversion.compress import compress
from flowtt_torchrec.distributed.collection import ShardedTTCollection
from flowtt_torchrec.distributed.sharder import get_default_sharders, with_tt_sharders
from flowtt_torchrec.modules.table import TTTable


class TTModelParallel(DistributedModelParallel):
    """A `DistributedModelParallel` that compresses the model, and adds the sharders that its TT tables need.

    Args:
        module: `compress` gives it the default tables, unless it already has a TT table. So for another size, call
            `compress` first.
        plan: it may have been made for the dense tables. Each TT table then takes the dense one's sharding.
        sharders: each stock one gets a TT sharder with the same options.
        saves_optimizer_state: puts the state of the TT tables' in-backward optimizers into `state_dict()`, so that a
            job that saves only its model and its own optimizer resumes exactly.
        args, kwargs: the stock class's further arguments.

    Example::

        from flowtt_torchrec import TTModelParallel as DistributedModelParallel

        model = DistributedModelParallel(model, device=device)
    """

    # `TrainPipelineGraphed` captures a subclass only if it has this attribute itself.
    steps_as_stock = True

    def __init__(
        self,
        module: nn.Module,
        env: ShardingEnv | None = None,
        device: torch.device | None = None,
        plan: ShardingPlan | None = None,
        sharders: list[ModuleSharder[nn.Module]] | None = None,
        *args: Any,
        saves_optimizer_state: bool = True,
        **kwargs: Any,
    ) -> None:
        if not any(isinstance(each, TTTable) for each in module.modules()):
            module = compress(module)
        sharders = get_default_sharders() if sharders is None else with_tt_sharders(sharders)
        super().__init__(module, env, device, plan, sharders, *args, **kwargs)
        if saves_optimizer_state:
            for collection in self.modules():
                if isinstance(collection, ShardedTTCollection):
                    collection.add_optimizer_entries()
