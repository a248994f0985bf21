"""Checkpoints in the format of `torch.distributed.checkpoint` that load under any plan, or unsharded."""

from flowtt_torchrec.distributed.checkpoint.save_load import load_checkpoint, save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
