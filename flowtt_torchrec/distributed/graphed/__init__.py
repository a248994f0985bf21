"""A training pipeline that replays each step as a CUDA graph."""

from flowtt_torchrec.distributed.graphed.pipeline import TrainPipelineGraphed

__all__ = ["TrainPipelineGraphed"]
