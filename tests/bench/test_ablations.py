import pytest
import torch

from benchmarks import variants
from flowtt_torchrec.bench.subjects import TTSubject
from flowtt_torchrec.bench.workloads import TableLoad


@pytest.mark.parametrize("name", variants.ABLATIONS)
def test_variant_gives_the_reference_result(kernel_device, name):
    subject = TTSubject([TableLoad(1_000_000, 1, (2, 4, 4))], kernel_device, "sgd", False)
    variants.apply(variants.ABLATIONS[name], subject.module, kernel_device)
    # Eight full prefixes have four groups each, and a short one before them pushes the last group into a second tile.
    prefixes = 10_000 * torch.arange(1, 9)[:, None] + torch.arange(100)
    ids = torch.cat([torch.tensor([0]), prefixes.flatten(), torch.randint(100, 1100, (399,))]).to(kernel_device)
    inputs = subject.adapt([(ids, torch.full((100,), 12, device=kernel_device))])
    assert subject.check(inputs, torch.randn(100, 32, device=kernel_device)) < 1e-5
