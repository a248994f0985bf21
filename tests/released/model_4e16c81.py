"""The tables whose files release 4e16c81 stored, in the folder of that name."""

import torch
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagConfig

ROWS = {"plain": 100_003, "ordered": 3000, "grouped": 6000, "small": 40, "swapped": 60_000}


def table(name, dim, p, q, ranks, **more):
    return TTEmbeddingBagConfig(
        ROWS[name], dim, name, feature_names=[name], tt_p_shapes=p, tt_q_shapes=q, tt_ranks=ranks, **more
    )


def build(device="cpu"):
    """The shapes are spelled out, so that no default decides whether the files fit."""
    tables = [
        table("plain", 16, (46, 47, 47), (2, 2, 4), (4, 6)),
        table(
            "ordered",
            12,
            (14, 15, 15),
            (2, 2, 3),
            4,
            pooling=PoolingType.MEAN,
            tt_order=torch.arange(ROWS["ordered"]).roll(7),
        ),
        table("grouped", 16, (20, 19, 16), (4, 4, 1), (20, 1)),
        EmbeddingBagConfig(ROWS["small"], 8, "small", feature_names=["small"]),
    ]
    return torch.nn.ModuleDict(
        {
            "own": TTEmbeddingBagCollection(
                tables, False, torch.device(device), on_bad_id="raise", workspace_bytes=2**24
            ),
            "swapped": TTEmbeddingBagCollection(
                [table("swapped", 16, (38, 40, 40), (2, 2, 4), 6)], device=torch.device(device)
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
