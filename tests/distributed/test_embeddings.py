"""Plain TT embeddings under DDP, FSDP2 and `DistributedModelParallel`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel

from flowtt_torchrec import TTEmbedding, compress, load_checkpoint, save_checkpoint
from tests.modules.test_bare import BATCH, Net
from tests.reference import assert_close


def build(device, **size):
    torch.manual_seed(0)
    order = torch.randperm(2048)
    return compress(Net(device), min_rows=100, orders={"embeddings.item": order}, **size or {"tt_ranks": 4})


def wrapped(net, how, device, **options):
    if how == "DDP":
        return DistributedDataParallel(net)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    if how == "FSDP, each table":
        fully_shard(net.embeddings["item"], mesh=mesh, **options)
        fully_shard(net.tags[0], mesh=mesh, **options)
    return fully_shard(net, mesh=mesh, **options)


def train(net, optimizer, steps, part=slice(None)):
    device = next(net.parameters()).device
    for step in steps:
        ids = torch.randint(40, (8, 2), generator=torch.Generator().manual_seed(step))[part].to(device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(ids), ids[:, 0] + 1).backward()
        optimizer.step()
    with torch.no_grad():
        return net(BATCH.to(device))


def own_part():
    return slice(dist.get_rank(), None, dist.get_world_size())


def train_on_two_ranks(device, how):
    reference = build(device)
    net = wrapped(copy.deepcopy(reference), how, device)
    expected = train(reference, torch.optim.SGD(reference.parameters(), 0.1), range(3))
    assert_close(train(net, torch.optim.SGD(net.parameters(), 0.1), range(3), own_part()), expected)


WRAPPERS = ["DDP", "FSDP", "FSDP, each table"]


@pytest.mark.parametrize("how", WRAPPERS)
def test_two_ranks_train_as_one(ranks, how):
    ranks(2).run(train_on_two_ranks, how)


def train_hot_rows(device, how):
    reference = build(device, ratio=4)
    net = wrapped(copy.deepcopy(reference), how, device)
    before = train(reference, None, [])
    expected = train(reference, torch.optim.SGD(reference.parameters(), 0.1), range(4))
    found = train(net, torch.optim.SGD(net.parameters(), 0.1), range(4), own_part())
    assert_close(found - before, expected - before, 0.02)
    table = getattr(net, "module", net).embeddings["item"]
    assert table.hot.held()[1].any()
    assert_close(torch.cat([rows for _, rows in table.iter_rows()]), table.weight)
    return found.tolist()


@pytest.mark.parametrize("how", WRAPPERS)
def test_the_hot_rows_of_a_size_train_alike_on_every_rank(gloo_ranks, how):
    first, second = gloo_ranks(2).run(train_hot_rows, how)
    assert first == second


def resume(device, how, folder):
    net = wrapped(build(device, ratio=4), how, device)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    train(net, optimizer, range(3), own_part())
    save_checkpoint(folder, net, optimizer)
    resumed = wrapped(compress(Net(), like=folder), how, device)
    other = torch.optim.Adam(resumed.parameters(), 0.01)
    load_checkpoint(folder, resumed, other)
    assert torch.equal(train(resumed, other, range(3, 6), own_part()), train(net, optimizer, range(3, 6), own_part()))


@pytest.mark.parametrize("how", ["DDP", "FSDP, each table"])
def test_a_resumed_run_equals_an_uninterrupted_one(gloo_ranks, how, tmp_path):
    gloo_ranks(2).run(resume, how, tmp_path / "saved")


def start_from_meta(device, how):
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(TTEmbedding(5000, 16, padding_idx=0, tt_ranks=8, device="meta"))
    table = model[0]
    if how == "FSDP":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,))).to_empty(device=device)
        table.reset_parameters()
    else:
        model = DistributedModelParallel(model, device=device)
    assert abs(table.weight.std() - 1) < 0.01 and not table.weight[0].any()
    nn.init.normal_(table.weight, std=0.02)
    assert abs(table.weight.std() / 0.02 - 1) < 0.02
    assert_close(torch.cat([rows for _, rows in table.iter_rows()]), table.weight)


@pytest.mark.parametrize("how", ["FSDP", "DistributedModelParallel"])
def test_a_table_that_leaves_the_meta_device_gets_its_values(gloo_ranks, how):
    gloo_ranks(2).run(start_from_meta, how)


def train_in_mixed_precision(device):
    reference = build(device, ratio=4)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    net = wrapped(copy.deepcopy(reference), "FSDP", device, mp_policy=policy)
    expected = train(reference, torch.optim.SGD(reference.parameters(), 0.1), range(2))
    found = train(net, torch.optim.SGD(net.parameters(), 0.1), range(2), own_part())
    assert found.dtype == torch.bfloat16
    assert_close(found, expected, 0.05)


def test_fsdp_may_compute_in_16_bits(ranks):
    ranks(2).run(train_in_mixed_precision)


def broadcasting_the_weight(device):
    tables = []
    for seed in 0, dist.get_rank():
        torch.manual_seed(seed)
        tables.append(TTEmbedding(512, 8, tt_ranks=2))
    first, own = tables
    if torch.__version__ < "2.12":
        with pytest.raises(RuntimeError, match=r"Pass each of table.parameters\(\)"):
            dist.broadcast(own.weight.data, 0)
        for parameter in own.parameters():
            dist.broadcast(parameter.data, 0)
    else:
        dist.broadcast(own.weight.data, 0)
    assert_close(own.weight, first.weight, 1e-4)
    gathered = [torch.empty(512, 8) for _ in range(2)]
    dist.all_gather(gathered, own.weight.detach())
    with pytest.raises(RuntimeError, match="asynchronous collective"):
        dist.all_reduce(own.weight.data, async_op=True)


def test_a_collective_writes_to_the_weight_or_raises(gloo_ranks):
    gloo_ranks(2).run(broadcasting_the_weight)
