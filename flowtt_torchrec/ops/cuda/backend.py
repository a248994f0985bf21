"""The lookup through the CUDA kernels. Nothing here waits for the device."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from flowtt_torchrec.ops.bad_ids import BadIdReports
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.addresses import CoreAddresses
from flowtt_torchrec.ops.cuda.family import Family, by_family
from flowtt_torchrec.ops.cuda.grouping import Grouping
from flowtt_torchrec.ops.cuda.runtime import Gpu
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.torch_backend import TorchBackend


class CudaBackend:
    def __init__(self, gpu: Gpu, layout: Layout, on_bad_id: str, workspace_bytes: int) -> None:
        self._gpu, self._layout = gpu, layout
        members = by_family(layout, range(len(layout.shapes)))
        self._families = [Family(gpu, layout, tables, workspace_bytes) for tables in members]
        self._reports = BadIdReports(layout, on_bad_id, gpu.pinned)
        self._addresses = CoreAddresses(gpu, layout)

    def forward(self, cores: Sequence[Tensor], batch: Batch) -> tuple[Tensor, list[Grouping]]:
        self._reports.poll()
        groupings = self._plan(batch)
        out = (cores[0].new_empty if groupings else cores[0].new_zeros)((batch.size, self._layout.width))
        # Forward only reads the cores and overwrites its output, so it can start on a guess and be repeated.
        guess = self._addresses.likely
        self._run("forward", cores, batch, groupings, out, addresses=guess)
        if guess and self._addresses.locate(cores) is not guess:
            self._run("forward", cores, batch, groupings, out)
        return out, groupings

    def infer(self, cores: Sequence[Tensor], batch: Batch) -> Tensor:
        if not batch.size or not all(family.suits_one_hot(batch) for family in self._families):
            return self.forward(cores, batch)[0]
        self._reports.poll()
        out = cores[0].new_empty((batch.size, self._layout.width))
        call, addresses = structs.describe(batch, out), self._addresses.locate(cores)
        call.bad_ids = self._reports.address
        with self._gpu.current_stream() as stream:
            for family in self._families:
                family.whole.describe(call, batch)
                family.whole.locate(addresses)
                family.launch_direct("one_hot", call, stream)
        return out

    def core_gradient(
        self, cores: Sequence[Tensor], batch: Batch, grad: Tensor, grouping: list[Grouping] | None
    ) -> Tensor:
        if torch.are_deterministic_algorithms_enabled():
            return self._repeatable().core_gradient(cores, batch, grad, None)
        flat = grad.new_zeros(self._layout.gradient_size)
        self._run("backward", cores, batch, grouping or self._plan(batch), self._aligned(grad), flat)
        return flat

    def weight_gradient(
        self, cores: Sequence[Tensor], batch: Batch, grad: Tensor, grouping: list[Grouping] | None
    ) -> Tensor:
        if torch.are_deterministic_algorithms_enabled():
            return self._repeatable().weight_gradient(cores, batch, grad, None)
        d_weights = grad.new_zeros(len(batch.ids))
        self._run("weight_gradient", cores, batch, grouping or self._plan(batch), self._aligned(grad), d_weights)
        return d_weights

    def check_ids(self) -> None:
        self._gpu.synchronize()
        self._reports.poll()

    def _repeatable(self) -> TorchBackend:
        """The backward kernels add with atomics, in whatever order blocks arrive."""
        warnings.warn(
            "deterministic algorithms are on, so TT gradients come from PyTorch operators, which are far slower than "
            "the CUDA kernels and wait for the GPU",
            RuntimeWarning,
            stacklevel=1,
        )
        return TorchBackend(self._layout, checked=True)

    def _plan(self, batch: Batch) -> list[Grouping]:
        if not batch.ids.numel() or not batch.size:
            return []
        return [Grouping(family, span, batch) for family in self._families for span in family.spans(batch)]

    def _aligned(self, grad: Tensor) -> Tensor:
        """`grad` with rows that are aligned as those of the output are."""
        if grad.stride(1) == 1 and grad.data_ptr() % 16 == 0 and (grad.stride(0) - self._layout.width) % 4 == 0:
            return grad
        return grad.clone(memory_format=torch.contiguous_format)

    def _run(
        self,
        kernel: str,
        cores: Sequence[Tensor],
        batch: Batch,
        groupings: list[Grouping],
        pooled: Tensor,
        gradient: Tensor | None = None,
        addresses: list[int] | None = None,
    ) -> None:
        call = structs.describe(batch, pooled)
        if gradient is None:
            call.bad_ids = self._reports.address
        else:
            call.gradient = gradient.data_ptr()
        # Backward builds the groupings again unless they fit the workspace together.
        keep = sum(grouping.size for grouping in groupings) <= self._families[0].grouping_bytes if groupings else False
        with self._gpu.current_stream() as stream:
            for grouping in groupings:
                grouping.span.wave.describe(call, batch)
                grouping.prepare(call, stream)
                # Grouping does not read the cores, so the device has work while the host goes over them.
                addresses = addresses or self._addresses.locate(cores)
                grouping.span.wave.locate(addresses)
                grouping.launch(kernel, call, stream)
                if not keep:
                    grouping.memory = None
