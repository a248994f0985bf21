"""Train on Criteo data under TorchX, with TT and dense tables, three seeds, on one rank and on two; print one table.

    python benchmarks/criteo_sample.py DATA OUTPUT [--jobs N] [-- FLAGS OF flowtt train]

Exits with status 1 if a run fails or a target is missed. The targets are for the 137,139-row Kaggle sample.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

LEAST_AUC, LARGEST_GAP, LEAST_RATIO = 0.745, 0.003, 117
EMBEDDINGS = ("tt", "dense")

Metrics = dict[str, Any]


class Run(NamedTuple):
    seed: int
    ranks: int
    embedding: str

    def __str__(self) -> str:
        return f"{self.embedding}-{self.ranks}ranks-seed{self.seed}"


def train(run: Run, arguments: argparse.Namespace, scratch: Path) -> Metrics | None:
    output, log = scratch / str(run), arguments.output / f"{run}.log"
    command = [
        *(sys.executable, "-m", "torchx.cli.main", "run", "-s", "local_cwd", "dist.ddp", "-j", f"1x{run.ranks}"),
        *("-m", "flowtt_torchrec", "--", "train", "--dataset", "criteo", "--data", str(arguments.data)),
        *("--output", str(output), "--cache", str(scratch / "data"), "--checkpoint-every", "0"),
        *("--embedding", run.embedding, "--seed", str(run.seed), *arguments.flags),
    ]
    environment = {"OMP_NUM_THREADS": "1", **os.environ, "PATH": f"{scratch}{os.pathsep}{os.environ['PATH']}"}
    started = time.monotonic()
    with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as process:
        try:
            process.wait(arguments.timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # TorchX then stops the ranks
    finished = (output / "metrics.json").exists() and process.returncode == 0
    print(f"{run}: {'done' if finished else 'FAILED'} after {time.monotonic() - started:.0f} s", flush=True)
    return json.loads((output / "metrics.json").read_text()) if finished else None


def summarize(groups: dict[tuple[int, str], list[Metrics]]) -> list[str]:
    """Print the table and return the targets that were missed."""
    print("\n| Ranks | Tables | Test AUC by seed | Mean | Log loss | Smaller | Samples/s | Sharding | Backend |")
    print("|---" * 9 + "|")
    missed, means = [], {}
    for (ranks, embedding), runs in groups.items():
        aucs = [run["test_auc"] for run in runs]
        means[ranks, embedding] = statistics.mean(aucs)
        ratio = runs[0]["dense_embedding_bytes"] / runs[0]["embedding_bytes"]
        shardings = {table["sharding"] for table in runs[0]["tables"].values() if table["embedding"] == embedding}
        print(
            f"| {ranks} | {embedding} | {' '.join(f'{auc:.4f}' for auc in aucs)} | {means[ranks, embedding]:.4f} "
            f"| {statistics.mean(run['test_logloss'] for run in runs):.4f} | {ratio:.0f}x "
            f"| {statistics.median(run['samples_per_second'] for run in runs):,.0f} | {', '.join(sorted(shardings))} "
            f"| {runs[0]['backend']}; {runs[0]['process_group']} |"
        )
        if embedding == "tt" and min(aucs) < LEAST_AUC:
            missed.append(f"{ranks} ranks: an AUC is below {LEAST_AUC}")
        if embedding == "tt" and ratio < LEAST_RATIO:
            missed.append(f"{ranks} ranks: the tables are less than {LEAST_RATIO} times smaller")
    for (ranks, _), mean in means.items():
        if abs(mean - means.get((ranks, "dense"), mean)) > LARGEST_GAP:
            missed.append(f"{ranks} ranks: the mean AUC is further than {LARGEST_GAP} from dense's")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path, help="folder for results.json and each run's log")
    parser.add_argument("flags", nargs="*", help="passed on to flowtt train")
    parser.add_argument(
        "--jobs", type=int, default=max(1, len(os.sched_getaffinity(0)) * 3 // 4), help="runs at a time"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--timeout", type=float, default=240, help="seconds that one run may take")
    arguments = parser.parse_intermixed_args()
    arguments.output.mkdir(parents=True, exist_ok=True)

    results: dict[Run, Metrics | None] = {}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        # TorchX calls whichever torchrun is on PATH; this one is sure to be this interpreter's.
        torchrun = Path(scratch, "torchrun")
        torchrun.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m torch.distributed.run "$@"\n')
        torchrun.chmod(0o755)
        # One world size at a time: ranks that share a GPU spin on it while they wait, which slows all other runs.
        for ranks in arguments.ranks:
            runs = [Run(seed, ranks, embedding) for seed in range(arguments.seeds) for embedding in EMBEDDINGS]
            results.update(zip(runs, pool.map(lambda run: train(run, arguments, Path(scratch)), runs), strict=True))
    (arguments.output / "results.json").write_text(json.dumps({str(run): m for run, m in results.items()}, indent=2))

    groups: dict[tuple[int, str], list[Metrics]] = {}
    for run, metrics in sorted(results.items()):
        if metrics is not None:
            groups.setdefault((run.ranks, run.embedding), []).append(metrics)
    failed = [run for run, metrics in results.items() if metrics is None]
    if failed:
        lines = (arguments.output / f"{failed[0]}.log").read_text(errors="replace").splitlines()
        first_error = next((index for index, line in enumerate(lines) if "Traceback" in line), len(lines) - 60)
        print(f"\nFrom the log of {failed[0]}:", *lines[max(first_error, 0) :][:60], sep="\n")
    missed = summarize(groups) + [f"{run} failed" for run in failed]
    print("", *(missed or ["All targets are met."]), sep="\n")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
