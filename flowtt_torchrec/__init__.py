"""Drop-in TorchRec embedding collections whose large tables are Tensor-Train cores."""

from flowtt_torchrec.environment import check_environment as _check_environment

# A mismatched FBGEMM fails inside TorchRec's import with a linker error, so this comes first.
_check_environment()

from flowtt_torchrec.distributed.checkpoint import load_checkpoint, save_checkpoint  # noqa: E402
from flowtt_torchrec.distributed.planner.planner import make_planner  # noqa: E402
from flowtt_torchrec.distributed.sharder import (  # noqa: E402
    TTEmbeddingBagCollectionSharder,
    TTEmbeddingCollectionSharder,
    get_default_sharders,
)
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection, TTEmbeddingCollection  # noqa: E402
from flowtt_torchrec.modules.compress import compress, decompress  # noqa: E402
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig, TTEmbeddingConfig, grouped_config  # noqa: E402
from flowtt_torchrec.modules.fbtt import load_fbtt  # noqa: E402
from flowtt_torchrec.modules.growth import grow  # noqa: E402
from flowtt_torchrec.serving.model import prepare_for_inference  # noqa: E402
from flowtt_torchrec.tt.ordering import order_from_interactions, order_from_table  # noqa: E402

__all__ = [
    "TTEmbeddingBagCollection",
    "TTEmbeddingBagCollectionSharder",
    "TTEmbeddingBagConfig",
    "TTEmbeddingCollection",
    "TTEmbeddingCollectionSharder",
    "TTEmbeddingConfig",
    "compress",
    "decompress",
    "get_default_sharders",
    "grouped_config",
    "grow",
    "load_checkpoint",
    "load_fbtt",
    "make_planner",
    "order_from_interactions",
    "order_from_table",
    "prepare_for_inference",
    "save_checkpoint",
]
