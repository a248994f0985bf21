"""A small self-attention model that predicts each user's next item, on a sharded TorchRec `EmbeddingCollection`.

    torchx run -s local_cwd dist.ddp -j 1x2 --script examples/next_item.py -- LOG [--columns user,item] [--ratio 10]

LOG is any interaction log that `flowtt train` reads. Without `--ratio` the model is stock TorchRec. A user's last item
is the test, and the one before it chooses the epoch.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints
from torchrec.optim.optimizers import in_backward_optimizer_filter

from flowtt_torchrec import compress, get_default_sharders, make_planner, order_from_interactions
from flowtt_torchrec.data.interactions.reader import read_interactions
from flowtt_torchrec.data.interactions.sequences import Sequences

DIM, HISTORY, BATCH_SIZE, NEGATIVES, TOP, DROPOUT = 64, 20, 256, 1024, 10, 0.4


class NextItem(nn.Module):
    def __init__(self, items: int) -> None:
        super().__init__()
        features = ["history", "candidates"]
        table = EmbeddingConfig(items, DIM, "item", feature_names=features, weight_init_min=-0.05, weight_init_max=0.05)
        self.items = EmbeddingCollection([table], device=torch.device("meta"))
        self.positions = nn.Parameter(0.02 * torch.randn(HISTORY + 1, DIM))
        self.prepare = nn.Sequential(nn.LayerNorm(DIM), nn.Dropout(DROPOUT))
        layer = nn.TransformerEncoderLayer(DIM, 2, 2 * DIM, DROPOUT, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, features: KeyedJaggedTensor) -> tuple[Tensor, Tensor, Tensor]:
        """The state after each item of each history, those items' rows, and the candidates' rows."""
        looked_up = self.items(features)
        history = looked_up["history"]
        rows = torch.ops.fbgemm.jagged_2d_to_dense(history.values(), history.offsets(), HISTORY + 1)
        mask = nn.Transformer.generate_square_subsequent_mask(HISTORY + 1, rows.device)
        states = self.encoder(self.prepare(rows + self.positions), mask, is_causal=True)
        return states, rows, looked_up["candidates"].values()


def to_features(histories: list[Tensor], candidates: Tensor, device: torch.device) -> KeyedJaggedTensor:
    """All users share the candidates, which are sent as the first one's."""
    lengths = torch.tensor([*map(len, histories), len(candidates), *[0] * (len(histories) - 1)])
    return KeyedJaggedTensor(["history", "candidates"], torch.cat([*histories, candidates]), lengths=lengths).to(device)


def loss_of(model: nn.Module, histories: list[Tensor], items: int) -> Tensor:
    """A softmax over each next item and a sample of all items."""
    features = to_features(histories, torch.randint(items, (NEGATIVES,)), model.device)
    states, rows, negatives = model(features)
    has_next = torch.arange(1, HISTORY + 1, device=model.device) < features["history"].lengths()[:, None]
    states, targets = states[:, :-1][has_next], rows[:, 1:][has_next]
    logits = torch.cat([(states * targets).sum(1, keepdim=True), states @ negatives.T], dim=1)
    return -logits.log_softmax(1)[:, 0].mean()


@torch.no_grad()
def recall(model: nn.Module, sequences: list[Tensor], items: int) -> float:
    """How often the last item of a sequence is among the best `TOP` of all items that the user has not had."""
    own = sequences[dist.get_rank() :: dist.get_world_size()]
    histories = [each[-HISTORY - 1 : -1] for each in own]
    states, _, candidates = model.eval()(to_features(histories, torch.arange(items), model.device))
    states = states[torch.arange(len(own)), torch.tensor(list(map(len, histories))) - 1]
    hits = torch.zeros((), device=model.device)
    for first in range(0, len(own), BATCH_SIZE):
        users, scores = own[first : first + BATCH_SIZE], states[first : first + BATCH_SIZE] @ candidates.T
        earlier = [each[:-1] for each in users]
        scores[torch.repeat_interleave(torch.tensor(list(map(len, earlier)))), torch.cat(earlier)] = -torch.inf
        targets = torch.stack([each[-1:] for each in users]).to(model.device)
        hits += (scores.topk(min(TOP, items)).indices == targets).sum()
    dist.all_reduce(hits)
    return hits.item() / len(sequences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("--columns", help="those of a log without a header, as in user,item")
    parser.add_argument("--ratio", type=float, help="compress the item table, to this many times smaller")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--table-rate", type=float, default=0.05, help="of the item table's Adagrad")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(options.seed * ranks + rank)

    log = Sequences.of(read_interactions(options.log, options.columns))
    items, by_user = (
        len(log.item_rows),
        torch.from_numpy(log.item_rows[log.items]).split(np.bincount(log.users).tolist()),
    )
    sequences = [each for each in by_user if len(each) >= 4]
    if len(sequences) < ranks:
        parser.error(f"{options.log} has {len(sequences)} users with four or more items; each rank needs one")
    training = [each[:-2] for each in sequences]

    model = NextItem(items)
    if options.ratio:
        users = torch.repeat_interleave(torch.tensor(list(map(len, training))))
        orders = {"item": order_from_interactions(torch.cat(training), users, items)}
        model = compress(model, ratio=options.ratio, orders=orders)
    megabytes = sum(each.nbytes for each in model.items.state_dict().values()) / 1e6

    sharders = get_default_sharders({"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": options.table_rate})
    planner = make_planner(
        batch_size=BATCH_SIZE, constraints={"item": ParameterConstraints(["table_wise"], pooling_factors=[8, 4])}
    )
    model = DistributedModelParallel(
        model, device=device, plan=planner.collective_plan(model, sharders), sharders=sharders
    )
    optimizer = torch.optim.Adam([each for _, each in in_backward_optimizer_filter(model.named_parameters())], 2e-3)

    best, shuffler = (-1.0, 0.0), np.random.default_rng(options.seed)
    for epoch in range(options.epochs):
        model.train()
        for users in np.array_split(shuffler.permutation(len(training)), max(len(training) // BATCH_SIZE, 1)):
            optimizer.zero_grad()
            loss_of(model, [training[user][-HISTORY - 1 :] for user in users[rank::ranks]], items).backward()
            optimizer.step()
        if (validation := recall(model, [each[:-1] for each in sequences], items)) > best[0]:
            best = validation, recall(model, sequences, items)
        if rank == 0:
            print(f"epoch {epoch + 1}: validation Recall@{TOP} {validation:.4f}", flush=True)
    if rank == 0:
        print(f"item table: {megabytes:.2f} MB, test Recall@{TOP}: {best[1]:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
