"""Meets those of TorchRec's model rewriters that would pass over a TT collection.

They find collections by their exact type, but each still asks something of the modules that it leaves as they are.
A sharder's question is answered by an error with the line to write. A quantizer's is answered by quantizing.
"""

import abc
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.ao.quantization import PlaceholderObserver
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizerModule
from torchrec.quant.embedding_modules import MODULE_ATTR_CACHE_FEATURES_ORDER
from torchrec.types import CacheMixin

from flowtt_torchrec.modules.table import TTTable


class NotShardedError(ValueError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr(collection, "fused_optimizer")` is False."""


@FusedOptimizerModule.register
class RewriterGuard(abc.ABC, nn.Module, CacheMixin):
    """The base class of the unsharded TT collections.

    `abc.ABC` comes first, as in the stock classes, since Python only then lets `__class__` change between the two.
    """

    # Whether TorchRec may leave it unsharded, as it does beside quantized tables.
    stays_whole = False
    # Whether a quantizer has just given it a `qconfig`, and is about to go on to its children.
    _is_visited = False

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
        if name == "qconfig":
            # A quantizer keeps a `qconfig` that the job has set, and None then means "leave it alone".
            is_left_alone = value is None and "qconfig" in vars(self)
            self._is_visited = not is_left_alone and not self.stays_whole
        super().__setattr__(name, value)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """A quantizer is first shown an empty stock collection, to learn what it would have done before `compress`."""
        if self._is_visited:
            self._is_visited = False
            stock = EmbeddingCollection([]) if isinstance(self, EmbeddingCollection) else EmbeddingBagCollection([])
            yield "stock", stock
            if "qconfig" in vars(stock) and self._follow_quantizer(stock.qconfig or self.qconfig):
                return
        yield from super().named_children()

    def _follow_quantizer(self, qconfig: Any) -> bool:
        """Become the quantized collection if `qconfig` is one for TorchRec's collections, and say whether it is."""
        # That module builds on the collections, so it cannot be imported before them.
        from flowtt_torchrec.modules.quantized import quantize_in_place

        if qconfig is not None and isinstance(qconfig.weight(), PlaceholderObserver):
            self.qconfig = qconfig
            quantize_in_place(self)
            return True
        if qconfig is None and hasattr(self, MODULE_ATTR_CACHE_FEATURES_ORDER):
            # `quantize_inference_model` marks every collection, but names only the stock classes that the model has.
            del self.qconfig
            raise ValueError(
                f"the collection with the TT tables {self._tables_of_cores()} would be skipped. "
                "Pass quantize_inference_model quantization_mapping=flowtt_torchrec.quantization_mapping()."
            )
        return False

    def _refuse_to_stay_unsharded(self) -> None:
        names = self._tables_of_cores()
        if names and not self.stays_whole:
            raise NotShardedError(
                f"the TT tables {names} would be left unsharded, without their optimizer or starting values. "
                "Give both the planner and DistributedModelParallel sharders=flowtt_torchrec.get_default_sharders()."
            )

    def _tables_of_cores(self) -> list[str]:
        return [path.rpartition(".")[2] for path, module in self.named_modules() if isinstance(module, TTTable)]
