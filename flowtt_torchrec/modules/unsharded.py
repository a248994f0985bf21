"""Notices a collection that `DistributedModelParallel` passed over, which it does without a word."""

import warnings
from collections.abc import Iterable

from torch.nn.parallel import DistributedDataParallel


def warn_if_left_unsharded(tables: Iterable[str]) -> None:
    """Call this in an unsharded collection's forward."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    # DistributedModelParallel always tells DDP which parameters are sharded; a model under plain DDP has no such list.
    if ddp is not None and hasattr(ddp.module, "_ddp_params_and_buffers_to_ignore"):
        warnings.warn(
            f"the tables {list(tables)} are not sharded: every rank holds all of them. Give the planner and "
            "DistributedModelParallel sharders=flowtt_torchrec.get_default_sharders().",
            stacklevel=2,
        )
