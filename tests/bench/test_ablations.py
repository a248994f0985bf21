import pytest
import torch

from benchmarks import variants
from flowtt_torchrec.bench.subjects import TTSubject
from flowtt_torchrec.bench.workloads import TableLoad


@pytest.mark.parametrize("name", variants.ABLATIONS)
def test_variant_gives_the_reference_result(kernel_device, name):
    if name == "static schedule" and kernel_device.type == "cpu":
        pytest.skip("its blocks must run at the same time")
    subject = TTSubject([TableLoad(1_000_000, 1, (2, 4, 4))], kernel_device, "sgd", False)
    variants.apply(variants.ABLATIONS[name], subject.module, kernel_device)
    # Full groups of 100 rows; the eleventh is cut at slot 1,024.
    ids = torch.cat([torch.arange(1100), torch.randint(1100, (100,))]).to(kernel_device)
    inputs = subject.adapt([(ids, torch.full((100,), 12, device=kernel_device))])
    assert subject.check(inputs, torch.randn(100, 32, device=kernel_device)) < 1e-5
