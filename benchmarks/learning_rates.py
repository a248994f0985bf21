"""Compares TT tables with dense ones at a job's own learning rates.

python -m benchmarks.learning_rates [--jobs N]           # a made-up task, over sizes and optimizers
python -m benchmarks.learning_rates --criteo DATA        # the highest SGD rate that each survives
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.optim import RowWiseAdagrad

from flowtt_torchrec import compress
from flowtt_torchrec.internals import apply_optimizer_in_backward

LARGEST_GAP, USED_IDS, STEPS = 0.015, 200, 300
# The table's optimizer, that of the layer on top, and their rate.
OPTIMIZERS = {
    **{f"SGD {rate:g}": (torch.optim.SGD, torch.optim.SGD, rate) for rate in (0.1, 1.0)},
    **{f"Adagrad {rate:g}": (torch.optim.Adagrad, torch.optim.Adagrad, rate) for rate in (0.02, 0.2)},
    **{f"Row-wise {rate:g}": (RowWiseAdagrad, torch.optim.Adagrad, rate) for rate in (0.02, 0.2)},
    "Adam 0.001": (torch.optim.Adam, torch.optim.Adam, 0.001),
}
ROWS, DIMS, RANKS = (10**5, 10**6, 10**7, 4 * 10**7), (16, 32, 64, 128), (8, 16, 32, 64)
SGD_RATES = (0.1, 0.5, 1, 2, 3, 4, 6, 8, 12)


@functools.cache
def learned_auc(rows: int, dim: int, optimizer: str, rank: int | None = None) -> float:
    """The AUC on a task that only the table explains. Without a `rank` it is dense, and holds just the rows in use."""
    torch.manual_seed(0)
    used, chance = torch.randint(rows, (USED_IDS,)), torch.sigmoid(2 * torch.randn(USED_IDS))
    top = torch.nn.Linear(dim, 1)
    if rank:
        config = EmbeddingBagConfig(rows, dim, "t", feature_names=["t"])
        table = compress(EmbeddingBagCollection([config], device=torch.device("meta")), tt_ranks=rank)
        table.to_empty(device="cpu").reset_parameters()
    else:
        start = {"weight_init_min": -(rows**-0.5), "weight_init_max": rows**-0.5}
        table = EmbeddingBagCollection([EmbeddingBagConfig(USED_IDS, dim, "t", feature_names=["t"], **start)])
        used = torch.arange(USED_IDS)
    of_table, of_top, rate = OPTIMIZERS[optimizer]
    apply_optimizer_in_backward(of_table, table.parameters(), {"lr": rate})
    stepper, rng = of_top(top.parameters(), lr=rate), torch.Generator().manual_seed(1)

    def draw(size: int) -> tuple[torch.Tensor, torch.Tensor]:
        which = torch.randint(USED_IDS, (size,), generator=rng)
        features = KeyedJaggedTensor(["t"], used[which], lengths=torch.ones_like(which))
        return top(table(features).values())[:, 0], torch.bernoulli(chance[which], generator=rng)

    for _ in range(STEPS):
        stepper.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(*draw(256)).backward()
        stepper.step()
    logits, labels = draw(4000)
    return roc_auc_score(labels, logits.detach())


def gap(case: tuple[str, int, int, int]) -> float:
    optimizer, rows, dim, rank = case
    torch.set_num_threads(1)
    return learned_auc(rows, dim, optimizer) - learned_auc(rows, dim, optimizer, rank)


def sweep(jobs: int) -> None:
    print("| Optimizer | Mean AUC below dense | Most | At rows, dimension, rank |\n|---|--:|--:|---|")
    sizes = list(itertools.product(ROWS, DIMS, RANKS))
    with multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=4) as pool:
        for name in OPTIMIZERS:
            gaps = pool.map(gap, [(name, *size) for size in sizes], chunksize=1)
            worst = sizes[gaps.index(max(gaps))]
            print(f"| {name} | {sum(gaps) / len(gaps):.4f} | {max(gaps):.4f} | {worst} |", flush=True)


def criteo(data: Path) -> None:
    print("| SGD rate | Test AUC, dense | TT |\n|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:

        def auc(embedding: str, rate: float) -> str:
            flags = [
                "--data",
                data,
                "--output",
                folder,
                "--overwrite",
                "--checkpoint-every",
                0,
                "--embedding",
                embedding,
            ]
            command = [sys.executable, "-m", "flowtt_torchrec", "train", *flags, "--sgd", "--learning-rate", rate]
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
            if "training diverged" in done.stderr:
                return "diverged"
            done.check_returncode()
            return f"{json.loads(Path(folder, 'metrics.json').read_text())['test_auc']:.4f}"

        for rate in SGD_RATES:
            print(f"| {rate:g} | {auc('dense', rate)} | {auc('tt', rate)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--criteo", type=Path)
    arguments = parser.parse_args()
    criteo(arguments.criteo) if arguments.criteo else sweep(arguments.jobs)
