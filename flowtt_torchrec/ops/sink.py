"""Receives the gradient of many cores as one tensor."""

from collections.abc import Callable, Sequence

from torch import Tensor

from flowtt_torchrec.ops.layout import gradient_offsets


class GradientSink:
    """A leaf of the autograd graph that stands for all `cores`.

    `callback(flat_gradient)` runs once per backward pass, after every lookup that used the sink has added its share.
    `layout.split_gradient` takes that gradient apart. One leaf spares autograd a node per core.
    """

    def __init__(self, cores: Sequence[Tensor], callback: Callable[[Tensor], None]) -> None:
        size = gradient_offsets(core.numel() for core in cores)[-1]
        self.leaf = cores[0].new_zeros(1).expand(size).requires_grad_()

        def deliver(leaf: Tensor) -> None:
            gradient, leaf.grad = leaf.grad, None
            if gradient is not None:
                callback(gradient)

        self.leaf.register_post_accumulate_grad_hook(deliver)
