"""One training run, from the data to metrics.json."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from rich.console import Console

from flowtt_torchrec.dlrm.checkpoints import Checkpoints
from flowtt_torchrec.dlrm.console import plain_console
from flowtt_torchrec.dlrm.curves import curves
from flowtt_torchrec.dlrm.loop import train_and_test
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.dlrm.parallel import shard
from flowtt_torchrec.dlrm.recall import recall_at
from flowtt_torchrec.dlrm.report import compression_table, describe_tables
from flowtt_torchrec.dlrm.run_folder import METRICS, owned, refuse_foreign, resumed_flags, settings_of
from flowtt_torchrec.dlrm.setup import set_up
from flowtt_torchrec.dlrm.splits import Splits
from flowtt_torchrec.dlrm.steps import Stepper
from flowtt_torchrec.dlrm.stopping import handling_signals, leave
from flowtt_torchrec.dlrm.world import World, joined
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig
from flowtt_torchrec.ops.lookup import describe_backend
from flowtt_torchrec.records import write_record

METRICS_VERSION = 1


def run(flags: dict[str, Any], given: Collection[str]) -> None:
    """`given` names the `flags` that are no defaults."""
    world = World.from_environment()
    # This refuses bad flags before anything is written.
    output = Options(**resumed_flags(flags, given, world.job)).output
    with owned(output, world):
        # The job's earlier ranks may have saved while it waited for the folder.
        options = Options(**resumed_flags(flags, given, world.job))
        console = plain_console(quiet=world.rank > 0)
        train(options, world, console, console.print)


def train(
    options: Options, world: World, console: Console, on_step: Callable[[str], None], keep_model: bool = True
) -> dict[str, Any]:
    """Train into an `--output` that the job owns, and return the entries of metrics.json.

    `on_step` takes the lines of progress. Without `keep_model`, checkpoints serve only to resume, and none is left.
    """
    refuse_foreign(options.output / METRICS, "steps")
    torch.manual_seed(options.seed)
    torch.set_float32_matmul_precision("high" if options.allow_tf32 else "highest")
    # Before the ranks join, since converting a large log takes longer than a collective may wait.
    setup = set_up(options, world, console)
    options, model, splits = setup.options, setup.model, setup.splits
    tested = splits.validation if options.validate else splits.test
    extra = {"test_rows": sum(map(tested.rows_in, range(len(tested))))} | setup.extra
    checkpoints = Checkpoints(options, world, settings_of(options, world, setup.fingerprint), extra, setup.log)
    if checkpoints.step > (last_step := len(splits.train) * options.epochs):
        raise InputError(f"the checkpoint, at step {checkpoints.step}, is past the end of --epochs {options.epochs}")
    checkpoints.build_saved_tables(model)
    tables = model.collection.embedding_bag_configs()

    with joined(world):
        compressed = any(isinstance(table, TTEmbeddingBagConfig) for table in tables)
        backend = describe_backend(world.device) if compressed else "FBGEMM"
        _introduce(console, options, world, splits, backend)
        # Otherwise tables of one size on different ranks would start out equal.
        torch.manual_seed(options.seed * world.size + world.rank + 1)
        sharded, optimizer = shard(model, options, world, setup.bag_sizes)
        described = describe_tables(tables, sharded.plan)
        console.print(compression_table(described))
        if options.print_sharding_plan:
            console.print(str(sharded.plan))

        checkpoints.restore(sharded, optimizer, last_step)
        if options.resume:
            console.print(
                f"Resuming after step {checkpoints.step:,}" if checkpoints.step else "No checkpoint to resume"
            )
        stepper = Stepper(sharded, optimizer, options, world)
        setting = {
            "data": "synthetic" if options.data is None else str(options.data),
            "seed": options.seed,
            "backend": backend,
            "device": world.device.type,
            "process_group": torch.distributed.get_backend(),
            "world_size": world.size,
            "ranks_per_gpu": world.ranks_per_gpu if world.device.type == "cuda" else None,
        }
        board = options.output / "tensorboard" if world.rank == 0 else None
        with curves(board, checkpoints.step) as record, handling_signals(stepper.stop.receive):
            results = train_and_test(stepper, splits, checkpoints, options, console, on_step, record, keep_model)
            if options.recall_at and setup.log:
                stepper.finish()
                recall = recall_at(options.recall_at, model.dlrm, setup.log.sequences, options.history, world)
                console.print(f"Recall@{options.recall_at}: {recall:.4f}")
                results[f"{'validation' if options.validate else 'test'}_recall@{options.recall_at}"] = recall
            metrics = results | setting | described
            if world.rank == 0:
                write_record(options.output / METRICS, METRICS_VERSION, metrics)
                console.print(f"Wrote {options.output / METRICS}")
        if not keep_model:
            if stepper.stop.received:
                leave(stepper.stop.received)
            checkpoints.discard()
    return metrics


def _introduce(console: Console, options: Options, world: World, splits: Splits, backend: str) -> None:
    train, validation, test = (len(loader.rows) if len(loader) else 0 for loader in splits)
    console.print(f"Rows: {train:,} to train on, {validation:,} to validate, {test:,} to test")
    console.print(f"Ranks: {world.size} on {world.device.type}. Lookups: {backend}")
    if world.ranks_per_gpu > 1:
        console.print(
            f"{world.ranks_per_gpu} ranks share a GPU: results hold, but the speed says nothing about scaling."
        )
    optimizer = "Adagrad" if options.adagrad else "SGD"
    console.print(f"{optimizer} at {options.learning_rate}, {splits.train.global_batch_size:,} rows a step")
