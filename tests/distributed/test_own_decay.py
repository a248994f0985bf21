"""The job's own optimizer decays a row as fast as a dense one under PyTorch's wrappers too."""

import pytest
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.modules.test_own_optimizer import DECAY, collection, each_has, shares_left


class Pooled(nn.Module):
    """FSDP must find the tensors of an output, and does not look into a `KeyedTensor`."""

    def __init__(self):
        super().__init__()
        self.bags = collection()

    def forward(self, features):
        return self.bags(features).values()


def decay(device, wrapper):
    bags = Pooled()
    if wrapper == "fully_shard":
        fully_shard(bags, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), reshard_after_forward=True)
        optimizer = optim.AdamW(bags.parameters(), **DECAY)
    else:
        optimizer = ZeroRedundancyOptimizer(bags.parameters(), optim.AdamW, **DECAY)
    # A convolution's weight has four dimensions, as a core has.
    other = fully_shard(nn.Conv2d(2, 2, 1), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizers = optimizer, optim.AdamW(other.parameters(), **DECAY)
    assert shares_left(bags, lambda: [each.step() for each in optimizers]) == each_has(0.95**3)


@pytest.mark.parametrize("wrapper", ["fully_shard", "ZeRO"])
def test_a_row_decays_as_fast_as_a_dense_one(gloo_ranks, wrapper):
    gloo_ranks(2).run(decay, wrapper)
