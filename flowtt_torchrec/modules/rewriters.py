"""Stops those of TorchRec's model rewriters that would pass over a TT collection.

They find collections by their exact type. Each of them still asks something of the modules that it leaves as they are,
and the answer of a TT collection is an error with the line to write.
"""

from typing import Any

from torch import nn
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizerModule
from torchrec.quant.embedding_modules import MODULE_ATTR_CACHE_FEATURES_ORDER
from torchrec.types import CacheMixin

from flowtt_torchrec.modules.table import TTTable


class NotShardedError(ValueError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr(collection, "fused_optimizer")` is False."""


@FusedOptimizerModule.register
class RewriterGuard(nn.Module, CacheMixin):
    """The base class of the unsharded TT collections."""

    # Whether TorchRec may leave it unsharded, as it does beside quantized tables.
    stays_whole = False

    def __getattr__(self, name: str) -> Any:
        """`DistributedModelParallel` collects the `fused_optimizer` of each module once it has sharded the model."""
        if name != "fused_optimizer":
            return super().__getattr__(name)
        self._refuse_to_stay_unsharded()
        return EmptyFusedOptimizer()

    def clear_cache(self) -> None:
        """`shard_modules` calls this on each module once it has sharded the model."""
        self._refuse_to_stay_unsharded()

    def __setattr__(self, name: str, value: Any) -> None:
        """`quantize_inference_model` marks each collection, and then gives no `qconfig` to one that it will skip."""
        is_skipped = name == "qconfig" and value is None and hasattr(self, MODULE_ATTR_CACHE_FEATURES_ORDER)
        if is_skipped and not self.stays_whole:
            raise ValueError(
                f"the collection with the TT tables {self._tables_of_cores()} would be skipped. "
                "Pass quantize_inference_model quantization_mapping=flowtt_torchrec.quantization_mapping()."
            )
        super().__setattr__(name, value)

    def _refuse_to_stay_unsharded(self) -> None:
        names = self._tables_of_cores()
        if names and not self.stays_whole:
            raise NotShardedError(
                f"the TT tables {names} would be left unsharded, without their optimizer or starting values. "
                "Give both the planner and DistributedModelParallel sharders=flowtt_torchrec.get_default_sharders()."
            )

    def _tables_of_cores(self) -> list[str]:
        return [path.rpartition(".")[2] for path, module in self.named_modules() if isinstance(module, TTTable)]
