"""`flowtt bench`."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from flowtt_torchrec.bench import custom, report
from flowtt_torchrec.bench.measure import Settings, compare
from flowtt_torchrec.bench.offload import OffloadResult, compare_offload
from flowtt_torchrec.bench.step import MODELS, StepResult, compare_steps
from flowtt_torchrec.bench.subjects import OPTIMIZERS
from flowtt_torchrec.bench.workloads import WORKLOADS, Workload, meta_ids, uniform_ids, zipf_ids
from flowtt_torchrec.dlrm.options import AUTO
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.tt.shape import MAX_RANK, MAX_ROW_FACTOR

DEFAULT_WORKLOADS = ("meta-40", "mlperf", "kaggle", "many-small", "serve-788", "seq-128", "seq-256", "seq-512")
SAMPLERS = {"zipf": zipf_ids, "meta": meta_ids, "uniform": uniform_ids}
DEFAULT_RANK, TABLES_BATCH, TRACE_BATCH = 32, 8192, 32_768


def bench(
    output: Annotated[Path, Option(help="The folder for bench.json and bench.png.")] = Path("runs/bench"),
    workload: Annotated[list[str] | None, Option(help=f"Any of {', '.join(WORKLOADS)}; may be repeated.")] = None,
    table: Annotated[list[str] | None, Option(help="Your own table, ROWSxDIM[xIDS_PER_BAG]; may be repeated.")] = None,
    trace: Annotated[Path | None, Option(help="A .pt or .pt.gz trace of facebookresearch/dlrm_datasets.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="In place of the workload's own.")] = None,
    tt_ranks: Annotated[
        int | None, Option(min=1, max=MAX_RANK, help="32 by default; a whole step has the default tables of compress.")
    ] = None,
    ids: Annotated[str | None, Option(help=f"Draw ids as one of {', '.join(SAMPLERS)}; not for a trace.")] = None,
    optimizer: Annotated[str, Option(help=f"One of {', '.join(OPTIMIZERS)}.")] = "sgd",
    weighted: Annotated[bool, Option("--weighted", help="Give each id a weight.")] = False,
    dense: Annotated[bool, Option(help="Time dense FBGEMM too.")] = True,
    repeats: Annotated[int, Option(min=1, help="Timed calls per figure.")] = 30,
    cpu: Annotated[bool, Option("--cpu", help="Time the CPU backend instead of the GPU.")] = False,
    step: Annotated[list[str] | None, Option(help=f"Time a whole sharded DLRM: {', '.join(MODELS)}.")] = None,
    allow_tf32: Annotated[bool, Option("--allow-tf32", help="Pass allow_tf32 to the TT tables.")] = False,
    offload: Annotated[bool, Option("--offload", help="Also time dense rows in host memory, with a cache.")] = False,
    ratio: Annotated[float | None, Option(min=1, help="Time the tables of compress(model, ratio=...).")] = None,
    group_size: Annotated[int | None, Option(min=1, max=MAX_ROW_FACTOR, help="That of compress.")] = None,
) -> None:
    """Check and time TT tables beside dense FBGEMM."""
    names = workload or ([] if table or trace or step else list(DEFAULT_WORKLOADS))
    models = step or ([] if workload or table or trace else list(MODELS))
    _require("--step", models, MODELS)
    _require("--workload", names, WORKLOADS)
    _require("--ids", [ids] if ids else [], SAMPLERS)
    _require("--optimizer", [optimizer], OPTIMIZERS)
    if not cpu and not torch.cuda.is_available():
        raise InputError("there is no GPU to measure; pass --cpu, with small --table shapes, to time the CPU backend")
    if cpu and offload:
        raise InputError("--offload caches rows on a GPU, so leave --cpu out")
    if ratio is not None and tt_ranks is not None:
        raise InputError("give --tt-ranks or --ratio, not both")
    rank = tt_ranks or DEFAULT_RANK
    chosen = {name: _adjusted(WORKLOADS[name], batch_size, rank, ids) for name in names}
    if table:
        chosen["tables"] = custom.from_shapes(table, rank, batch_size or TABLES_BATCH, SAMPLERS[ids or "zipf"])
    if trace:
        chosen[trace.name] = custom.from_trace(trace, rank, batch_size or TRACE_BATCH)
    try:
        chosen = {name: each.compressed(ratio, group_size) for name, each in chosen.items()}
    except ValueError as error:
        raise InputError(str(error)) from error
    if (dense or offload) and any(each.dim % 4 for own in chosen.values() for each in own.tables):
        raise InputError("FBGEMM needs dimensions that are multiples of 4; pass --no-dense, and no --offload")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output {output} cannot be made a folder: {error.strerror}") from error

    device = torch.device("cpu") if cpu else torch.device("cuda", torch.cuda.current_device())
    settings, results = Settings(device, repeats, optimizer, weighted, dense, allow_tf32), []
    offloads: list[OffloadResult] = []
    steps: list[StepResult] = []
    try:
        for name, each in chosen.items():
            results.append(compare(name, each, settings))
            print(*[report.HEADER] * (len(results) == 1), report.table_row(results[-1]), sep="\n", flush=True)
            report.write_json(results, offloads, steps, settings, output / "bench.json")
        for name in chosen if offload else ():
            offloads.append(compare_offload(name, chosen[name], settings))
            header = ["", report.OFFLOAD_HEADER] * (len(offloads) == 1)
            print(*header, report.offload_row(offloads[-1]), sep="\n", flush=True)
            report.write_json(results, offloads, steps, settings, output / "bench.json")
        for name in models:
            own = dataclasses.replace(MODELS[name], batch_size=batch_size or MODELS[name].batch_size)
            if tt_ranks is not None:
                own = dataclasses.replace(own, tt_ranks=str(tt_ranks))
            if ratio is not None:
                own = dataclasses.replace(own, tt_ranks=AUTO, tt_ratio=ratio)
            steps.append(compare_steps(name, own, device, repeats, dense))
            print(*["", report.STEP_HEADER] * (len(steps) == 1), report.step_row(steps[-1]), sep="\n", flush=True)
            report.write_json(results, offloads, steps, settings, output / "bench.json")
    except torch.OutOfMemoryError as error:
        raise InputError(f"{name} does not fit the GPU; pass --no-dense or a smaller --batch-size") from error
    if results:
        report.write_plot(results, output / "bench.png")
    print(f"\nWritten to {output / 'bench.json'}" + (f" and {output / 'bench.png'}." if results else "."))


def _require(flag: str, given: list[str], known: Collection[str]) -> None:
    for value in given:
        if value not in known:
            raise InputError(f"{flag} {value!r} is not one of {', '.join(known)}")


def _adjusted(workload: Workload, batch_size: int | None, rank: int, ids: str | None) -> Workload:
    tables = tuple(dataclasses.replace(table, ranks=(rank, rank)) for table in workload.tables)
    sampler = SAMPLERS[ids] if ids and not (workload.sequences and ids == "zipf") else workload.sampler
    return Workload(tables, batch_size or workload.batch_size, sampler, sequences=workload.sequences)
