"""The model whose files release 92f4351 stored, in the folder of that name."""

import torch
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagConfig, TTEmbeddingCollection, TTEmbeddingConfig

ROWS = {"hot": 60_000, "hashed": 50_021, "two": 9000, "four": 70_000, "small": 40, "history": 3000}


class Model(torch.nn.Module):
    """The shapes are spelled out, so that no default decides whether the files fit."""

    def __init__(self, device="cpu"):
        super().__init__()

        def table(name, p, q, ranks, kind=TTEmbeddingBagConfig, **more):
            return kind(
                ROWS[name], 16, name, feature_names=[name], tt_p_shapes=p, tt_q_shapes=q, tt_ranks=ranks, **more
            )

        pooled = [
            table("hot", (38, 40, 40), (2, 2, 4), 4, hot_rows=48),
            table("hashed", (37, 37, 37), (2, 2, 4), 4, tt_hash_ids=True),
            table("two", (90, 100), (4, 4), [3]),
            table("four", (15, 17, 17, 17), (2, 2, 2, 2), [3, 4, 3]),
            EmbeddingBagConfig(ROWS["small"], 16, "small", feature_names=["small"]),
        ]
        history = table(
            "history", (14, 14, 16), (2, 2, 4), 4, TTEmbeddingConfig, hot_rows=32, tt_order=torch.arange(3000).roll(7)
        )
        self.bags = TTEmbeddingBagCollection(pooled, device=torch.device(device))
        self.rows = TTEmbeddingCollection([history], device=torch.device(device))

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        pooled, rows = self.bags(features), self.rows(features)["history"].values()
        return torch.cat(
            [pooled[name].flatten() for name in ["hot", "hashed", "two", "four", "small"]] + [rows.flatten()]
        )


def batch():
    ids = torch.cat(
        [torch.arange(24) * 7919 % rows * (-(2**40) if name == "hashed" else 1) for name, rows in ROWS.items()]
    )
    return KeyedJaggedTensor(list(ROWS), ids, lengths=torch.tensor([0, 1, 2, 3, 4, 5, 9] * len(ROWS)))


def add_adagrad(model):
    from torch.distributed.optim import _apply_optimizer_in_backward

    _apply_optimizer_in_backward(torch.optim.Adagrad, model.parameters(), {"lr": 0.05})


COLUMNS = ["--dataset", "table", "--label", "click", "--dense", "price", "--sparse", "user,tags"]
TABLE = [
    *COLUMNS,
    "--data",
    "clicks.csv",
    "--output",
    "table",
    "--num-embeddings-per-feature",
    "60000,50",
    "--tt-ratio",
    "100",
    "--hot-share",
    "0.5",
    "--embedding-dim",
    "8",
    "--over-arch-layer-sizes",
    "8,1",
    "--global-batch-size",
    "64",
]
AMAZON = [
    "--dataset",
    "amazon",
    "--data",
    "log.csv",
    "--output",
    "amazon",
    "--min-rows",
    "200",
    "--tt-ratio",
    "4",
    "--global-batch-size",
    "512",
]
