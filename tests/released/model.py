"""A program written against release 4e16c81. Its stored files are in the folder of that name."""

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagConfig, compress, grouped_config

ROWS = {"plain": 100_003, "ordered": 3000, "grouped": 6000, "small": 40, "swapped": 60_000}


def build(device="cpu"):
    """Default shapes are part of the promise: this program must go on building tables that fit its checkpoints."""
    tables = [
        TTEmbeddingBagConfig(ROWS["plain"], 16, "plain", feature_names=["plain"], tt_ranks=(4, 6)),
        TTEmbeddingBagConfig(
            ROWS["ordered"],
            12,
            "ordered",
            feature_names=["ordered"],
            tt_ranks=4,
            pooling=PoolingType.MEAN,
            tt_init="grouped",
            tt_order=torch.arange(ROWS["ordered"]).roll(7),
        ),
        grouped_config(EmbeddingBagConfig(ROWS["grouped"], 16, "grouped", feature_names=["grouped"]), ratio=30),
        EmbeddingBagConfig(ROWS["small"], 8, "small", feature_names=["small"]),
    ]
    stock = EmbeddingBagConfig(ROWS["swapped"], 16, "swapped", feature_names=["swapped"])
    return torch.nn.ModuleDict(
        {
            "own": TTEmbeddingBagCollection(
                tables, False, torch.device(device), on_bad_id="raise", workspace_bytes=2**24
            ),
            "swapped": compress(
                EmbeddingBagCollection([stock], device=torch.device(device)), ratio=200, from_weights=False
            ),
        }
    )


def batch():
    ids = torch.cat([torch.arange(24) * 7919 % rows for rows in ROWS.values()])
    return KeyedJaggedTensor(list(ROWS), ids, lengths=torch.tensor([0, 1, 2, 3, 4, 5, 9] * len(ROWS)))


def outputs(collections):
    return torch.cat([collection(batch()).values() for collection in collections.values()], dim=1)


def add_adagrad(collections):
    from torch.distributed.optim import _apply_optimizer_in_backward

    _apply_optimizer_in_backward(torch.optim.Adagrad, collections.parameters(), {"lr": 0.05})


CRITEO = [
    "--data",
    "clicks.tsv",
    "--output",
    "criteo",
    "--num-embeddings-per-feature",
    ",".join(["60000"] * 2 + ["20"] * 24),
    "--tt-ranks",
    "4",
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
