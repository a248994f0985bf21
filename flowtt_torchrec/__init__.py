"""A drop-in TorchRec EmbeddingBagCollection whose large tables are Tensor-Train cores."""

from flowtt_torchrec.environment import check_environment as _check_environment

# A mismatched FBGEMM fails inside TorchRec's import with a linker error, so this comes first.
_check_environment()
