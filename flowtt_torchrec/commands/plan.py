"""`flowtt plan`."""

import enum
import itertools
import logging
import warnings
from pathlib import Path
from typing import Annotated

import torch
from rich.console import Console
from rich.table import Table
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from typer import Option

from flowtt_torchrec.data.criteo import MLPERF_BAG_SIZES, MLPERF_ROWS
from flowtt_torchrec.distributed.planner.cost_model import CostModel
from flowtt_torchrec.distributed.planner.costs import RankLoad
from flowtt_torchrec.distributed.planner.planner import TTPlanner
from flowtt_torchrec.distributed.planner.work import DEFAULT_ZIPF_EXPONENT
from flowtt_torchrec.distributed.sharder import get_default_sharders
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.internals import apply_optimizer_in_backward
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig, table_bytes
from flowtt_torchrec.modules.sizing import choose_sizing

BYTES_PER_MS_IN_GB_PER_SECOND = 1e6


class Embedding(str, enum.Enum):
    tt = "tt"
    dense = "dense"


class Optimizer(str, enum.Enum):
    sgd = "sgd"
    adagrad = "adagrad"
    adam = "adam"


def plan(
    world_size: Annotated[int, Option(min=1, help="The number of GPUs.")] = 8,
    local_world_size: Annotated[int | None, Option(min=1, help="GPUs per host; 8, or all if fewer.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Samples per GPU.")] = 8192,
    num_embeddings_per_feature: Annotated[
        str | None, Option(help="Rows of each table, with commas; MLPerf's DLRM-DCNv2 by default.")
    ] = None,
    multi_hot_sizes: Annotated[str | None, Option(help="Mean ids per bag of each table, with commas.")] = None,
    embedding_dim: Annotated[int, Option(min=1)] = 128,
    embedding: Annotated[Embedding, Option(help="dense plans the same tables uncompressed.")] = Embedding.tt,
    tt_ratio: Annotated[float | None, Option(min=1, help="How many times smaller. Default: as compress does.")] = None,
    tt_ranks: Annotated[str | None, Option(help="One rank or two with a comma, for plain cores.")] = None,
    min_rows: Annotated[int | None, Option(min=1, help="Smaller tables stay dense. Default: as in compress.")] = None,
    optimizer: Optimizer = Optimizer.adagrad,
    zipf_exponent: Annotated[float, Option(min=0, help="The skew of the ids; 0 is uniform.")] = DEFAULT_ZIPF_EXPONENT,
    cost_model: Annotated[Path | None, Option(help="A file from flowtt calibrate.")] = None,
    gpu_memory: Annotated[float, Option(min=0.001, help="GiB per GPU.")] = 80,
    memory_bandwidth: Annotated[float, Option(min=0.001, help="GB/s of a GPU's memory.")] = 3350,
    intra_host_bandwidth: Annotated[float, Option(min=0.001, help="GB/s per GPU within a host.")] = 450,
    inter_host_bandwidth: Annotated[float, Option(min=0.001, help="GB/s per GPU between hosts.")] = 50,
) -> None:
    """Print where the planner puts each table, and each rank's predicted memory and time. It needs no GPU."""
    local_world_size = local_world_size or min(world_size, 8)
    if world_size % local_world_size:
        raise InputError(f"--world-size {world_size} is not a multiple of --local-world-size {local_world_size}")
    rows, bag_sizes = _table_sizes(num_embeddings_per_feature, multi_hot_sizes)
    tables = [EmbeddingBagConfig(count, embedding_dim, f"t{place}") for place, count in enumerate(rows)]
    if embedding == Embedding.tt:
        tables = _compressed(tables, min_rows, tt_ranks, tt_ratio)
    collection = TTEmbeddingBagCollection(tables, device=torch.device("meta"))
    rule = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.Adam}[optimizer.value]
    apply_optimizer_in_backward(rule, collection.parameters(), {"lr": 0.01}, register_hook=False)

    # TorchRec's planner gives advice on options that this command does not have.
    logging.getLogger().setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning)
    topology = Topology(
        world_size,
        "cuda",
        hbm_cap=round(gpu_memory * 2**30),
        local_world_size=local_world_size,
        hbm_mem_bw=memory_bandwidth * BYTES_PER_MS_IN_GB_PER_SECOND,
        intra_host_bw=intra_host_bandwidth * BYTES_PER_MS_IN_GB_PER_SECOND,
        inter_host_bw=inter_host_bandwidth * BYTES_PER_MS_IN_GB_PER_SECOND,
    )
    constraints = {
        table.name: ParameterConstraints(pooling_factors=[size]) for table, size in zip(tables, bag_sizes, strict=True)
    }
    model = CostModel.load(cost_model)
    planner = TTPlanner(
        model, zipf_exponent, topology=topology, batch_size=batch_size, constraints=constraints, stats=[]
    )
    try:
        chosen = planner.plan(collection, get_default_sharders())
    except PlannerError as error:
        raise InputError(f"the tables do not fit on {world_size} GPUs of {gpu_memory:g} GiB. {error}") from error

    console = Console(highlight=False, markup=False)
    console.print(_placement_table(tables, bag_sizes, chosen))
    console.print(_load_table(planner.rank_loads))
    print(f"Predicted time of the tables per training step: {max(load.ms for load in planner.rank_loads):.2f} ms")
    print(f"Predicted memory on the fullest GPU: {max(load.bytes for load in planner.rank_loads) / 2**30:.2f} GiB")
    if any(isinstance(table, TTEmbeddingBagConfig) for table in tables):
        source = f"was fitted on {model.device}" if model.device else "is an estimate that was not measured"
        print(f"The TT cost model {source}; flowtt calibrate fits one to your GPU.")


def _compressed(
    tables: list[EmbeddingBagConfig], min_rows: int | None, ranks_text: str | None, ratio: float | None
) -> list[EmbeddingBagConfig]:
    """As `compress` makes them."""
    ranks = None
    if ranks_text is not None:
        if ratio is not None:
            raise InputError("give --tt-ranks or --tt-ratio, not both")
        ranks = _numbers("--tt-ranks", ranks_text, int)
        ranks = ranks * 2 if len(ranks) == 1 else ranks
    try:
        return list(map(choose_sizing(tables, min_rows, tt_ranks=ranks, ratio=ratio).config_for, tables))
    except ValueError as error:
        raise InputError(str(error)) from error


def _numbers(option: str, text: str, kind: type) -> list:
    try:
        values = [kind(part) for part in text.split(",")]
    except ValueError:
        values = [0]
    if not all(0 < value < float("inf") for value in values):
        raise InputError(
            f"{option} takes positive {'integers' if kind is int else 'numbers'} with commas, got {text!r}"
        )
    return values


def _table_sizes(rows_text: str | None, sizes_text: str | None) -> tuple[list[int], list[float]]:
    rows, sizes = list(MLPERF_ROWS), list(map(float, MLPERF_BAG_SIZES))
    if rows_text is not None:
        rows = _numbers("--num-embeddings-per-feature", rows_text, int)
        sizes = [1.0] * len(rows)
    if sizes_text is not None:
        sizes = _numbers("--multi-hot-sizes", sizes_text, float)
    if len(sizes) != len(rows):
        raise InputError(f"--multi-hot-sizes has {len(sizes)} entries for {len(rows)} tables")
    return rows, sizes


def _placement_table(tables: list[EmbeddingBagConfig], bag_sizes: list[float], chosen: ShardingPlan) -> Table:
    view = Table("table", "rows", "ids/bag", "form", "MiB", "sharding", "ranks", box=None)
    for table, bag_size in zip(tables, bag_sizes, strict=True):
        sharding = chosen.get_plan_for_module("")[table.name]
        form = "dense"
        if isinstance(table, TTEmbeddingBagConfig):
            form = "TT"
        elif "uvm" in sharding.compute_kernel:
            form = "on host"
        numbers = (f"{table.num_embeddings:,}", f"{bag_size:g}", form, f"{table_bytes(table) / 2**20:,.1f}")
        view.add_row(table.name, *numbers, sharding.sharding_type, _ranges(sharding.ranks))
    return view


def _load_table(loads: list[RankLoad]) -> Table:
    view = Table("ranks", "GiB", "compute ms", "communication ms", "total ms", box=None)
    lines = [
        tuple(f"{value:.2f}" for value in (load.bytes / 2**30, load.compute_ms, load.communication_ms, load.ms))
        for load in loads
    ]
    for line, ranks in itertools.groupby(range(len(loads)), key=lines.__getitem__):
        view.add_row(_ranges(list(ranks)), *line)
    return view


def _ranges(ranks: list[int]) -> str:
    """Such as `0-3,7`."""
    runs = itertools.groupby(enumerate(sorted(set(ranks))), key=lambda pair: pair[1] - pair[0])
    spans = [[rank for _, rank in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
