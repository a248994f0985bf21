"""The interface of a backend, and the choice of one for a device."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import runtime
from flowtt_torchrec.ops.cuda.backend import CudaBackend
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.torch_backend import TorchBackend


class Backend(Protocol):
    def forward(self, cores: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Any]:
        """The pooled output, and the grouping of the ids, which the gradients can reuse."""

    def infer(self, cores: Sequence[Tensor], batch: Batch) -> Tensor:
        """The pooled output alone."""

    def core_gradient(self, cores: Sequence[Tensor], batch: Batch, grad: Tensor, grouping: Any) -> Tensor:
        """The flat gradient of all cores. `grouping` comes from `forward`, or is None."""

    def weight_gradient(self, cores: Sequence[Tensor], batch: Batch, grad: Tensor, grouping: Any) -> Tensor:
        """The gradient of the per-sample weights."""

    def check_ids(self) -> None:
        """Wait for the lookups made so far and report their bad ids."""


def create(device: torch.device, layout: Layout, on_bad_id: str, workspace_bytes: int) -> Backend:
    if gpu := runtime.gpu_of(device):
        return CudaBackend(gpu, layout, on_bad_id, workspace_bytes)
    if device.type != "cpu":
        raise RuntimeError(f"TT tables run on CPU and CUDA devices, not on {device}")
    return TorchBackend(layout)


def describe(device: torch.device) -> str:
    """One line on the backend that serves tensors on `device`."""
    gpu = runtime.gpu_of(device)
    return gpu.describe() if gpu else "PyTorch operators (CPU)"
