import pytest
import torch

from flowtt_torchrec.ops.layout import gradient_offsets, split_gradient
from flowtt_torchrec.ops.update import _Step
from tests.reference import assert_close

KINDS = [torch.optim.SGD, torch.optim.Adagrad, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, None]


@pytest.mark.parametrize("size", [1, 4095, 8196])
def test_one_step_serves_cores_of_any_size_under_different_optimizers(device, size):
    cores = [torch.randn(size + place, device=device, requires_grad=True) for place in range(len(KINDS))]
    twins = [core.detach().clone().requires_grad_() for core in cores]
    fused, plain = (
        [kind and kind([core], lr=0.1) for kind, core in zip(KINDS, each, strict=True)] for each in (cores, twins)
    )
    optimizer = _Step(cores, [[each] if each else [] for each in fused], [True] * len(cores), [])
    for _ in range(3):
        flat = torch.randn(gradient_offsets([core.shape for core in cores])[-1], device=device)
        for twin, gradient, own in zip(twins, split_gradient(flat.clone(), twins), plain, strict=True):
            twin.backward(gradient)
            if own:
                own.step()
                own.zero_grad()
        with torch.no_grad():
            optimizer(flat)
    for pair in [*zip(cores, twins, strict=True), (cores[-1].grad, twins[-1].grad)]:
        assert_close(*pair)
