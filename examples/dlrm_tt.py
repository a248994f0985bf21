"""A sharded DLRM that learns made-up clicks. Run it with `torchrun --standalone --nproc-per-node 2 FILE`."""

import os

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

from flowtt_torchrec import TrainPipelineGraphed, compress, get_default_sharders, make_planner

ROWS = {"user": 2_000_000, "item": 1_000_000, "country": 200}
BATCH_SIZE, STEPS, RATE = 256, 100, 0.02


def clicks() -> Batch:
    """Each feature takes 100 values, spread over its table. Every other item gets clicked."""
    picks = {name: torch.randint(100, (BATCH_SIZE,)) for name in ROWS}
    ids = torch.cat([picks[name] * 9973 % rows for name, rows in ROWS.items()])
    features = KeyedJaggedTensor(list(ROWS), ids, lengths=torch.ones_like(ids))
    return Batch(torch.rand(BATCH_SIZE, 4), features, labels=picks["item"] % 2)


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())

    tables = [
        EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=16, feature_names=[name])
        for name, rows in ROWS.items()
    ]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DLRMTrain(DLRM(bags, 4, [32, 16], [64, 1], dense_device=device))
    model = compress(model)
    embeddings = list(model.model.sparse_arch.parameters())
    megabytes = sum(value.nbytes for value in model.model.sparse_arch.state_dict().values()) / 1e6

    apply_optimizer_in_backward(torch.optim.Adagrad, embeddings, {"lr": RATE})
    plan = make_planner(replicate=True).collective_plan(model)
    model = DistributedModelParallel(model, device=device, plan=plan, sharders=get_default_sharders())
    others = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    pipeline = TrainPipelineGraphed(model, torch.optim.Adagrad(others, lr=RATE), device)
    batches = (clicks() for _ in range(STEPS))
    losses = [pipeline.progress(batches)[0] for _ in range(STEPS)]
    if dist.get_rank() == 0:
        print(f"embeddings: {megabytes:.1f} MB, loss: {losses[0]:.3f} to {losses[-1]:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
