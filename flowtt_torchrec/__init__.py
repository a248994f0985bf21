"""Drop-in TorchRec embedding collections whose large tables are Tensor-Train cores."""

from flowtt_torchrec import environment as _environment

# A mismatched FBGEMM fails inside TorchRec's import with a linker error, so this comes first.
_environment.check_environment()

from flowtt_torchrec.conversion.compress import compress
from flowtt_torchrec.conversion.dense import dense_state_dict, load_dense
from flowtt_torchrec.conversion.parallel import TTModelParallel
from flowtt_torchrec.distributed.checkpoint import load_checkpoint, save_checkpoint
from flowtt_torchrec.distributed.graphed import TrainPipelineGraphed
from flowtt_torchrec.distributed.planner.planner import make_planner
from flowtt_torchrec.distributed.sharder import (
    TTEmbeddingBagCollectionSharder,
    TTEmbeddingCollectionSharder,
    get_default_sharders,
)
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection, TTEmbeddingCollection
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig, TTEmbeddingConfig
from flowtt_torchrec.modules.embedding import TTEmbedding, TTEmbeddingBag
from flowtt_torchrec.modules.fbtt import load_fbtt
from flowtt_torchrec.modules.growth import grow
from flowtt_torchrec.modules.portable import portable
from flowtt_torchrec.modules.quantized import quantization_mapping
from flowtt_torchrec.modules.swap import decompress
from flowtt_torchrec.serving.model import load_for_inference, prepare_for_inference
from flowtt_torchrec.tt.ordering import order_from_interactions, order_from_table

__all__ = [
    "TTEmbedding",
    "TTEmbeddingBag",
    "TTEmbeddingBagCollection",
    "TTEmbeddingBagCollectionSharder",
    "TTEmbeddingBagConfig",
    "TTEmbeddingCollection",
    "TTEmbeddingCollectionSharder",
    "TTEmbeddingConfig",
    "TTModelParallel",
    "TrainPipelineGraphed",
    "compress",
    "decompress",
    "dense_state_dict",
    "get_default_sharders",
    "grow",
    "load_checkpoint",
    "load_dense",
    "load_fbtt",
    "load_for_inference",
    "make_planner",
    "order_from_interactions",
    "order_from_table",
    "portable",
    "prepare_for_inference",
    "quantization_mapping",
    "save_checkpoint",
]
