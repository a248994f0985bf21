"""One scoring run, from the checkpoint to the output file."""

import itertools
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from flowtt_torchrec.data.interactions.prepare import MANIFEST
from flowtt_torchrec.data.prepare import is_prepared
from flowtt_torchrec.data.sources import list_files, parts_of
from flowtt_torchrec.dlrm.checkpoints import find_step
from flowtt_torchrec.dlrm.console import plain_console
from flowtt_torchrec.dlrm.options import Dataset
from flowtt_torchrec.dlrm.predict.clicks import click_work
from flowtt_torchrec.dlrm.predict.options import PredictOptions
from flowtt_torchrec.dlrm.predict.output import check_output, table_writer
from flowtt_torchrec.dlrm.predict.pairs import file_work, held_out_work
from flowtt_torchrec.dlrm.predict.trained import Trained, load_trained
from flowtt_torchrec.dlrm.predict.work import ScoringBatch
from flowtt_torchrec.dlrm.run_folder import LATEST, METRICS
from flowtt_torchrec.dlrm.scores import Scores
from flowtt_torchrec.dlrm.stopping import handling_signals, leave
from flowtt_torchrec.dlrm.trained_log import histories_of
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.serving.model import prepare_for_inference

# With --gpu-bytes, the tables are placed for this many of the first batches.
SAMPLE_BATCHES = 8
_CPU = torch.device("cpu")


def run(request: PredictOptions) -> Scores | None:
    """Write the output, and return the figures of the rows that have labels, if any do."""
    console = plain_console()
    if request.data is None and not request.test_rows:
        raise InputError("give the rows to score as --data, or pass --test-rows")
    device = torch.device("cuda:0" if torch.cuda.is_available() and not request.cpu else "cpu")
    step = find_step(request.checkpoint)
    cache = request.cache or step.resolve().parent.parent / "prepared"
    check_output(request.output, _inputs(step, cache, request))
    if request.test_rows and request.log is None:
        trained = load_trained(step, cache, request.data, request.columns)
    else:
        trained = load_trained(step, cache, request.log)
    console.print(f"Scoring on {device.type} with {step}, a model of {Dataset(trained.options.dataset).value} data")
    # A frozen model moves its inputs itself, within its budget.
    inputs_on = device if request.gpu_bytes is None else _CPU
    model, works = _placed(trained.model.dlrm, _works(trained, request, inputs_on), request.gpu_bytes, device)

    rows = scored = 0
    # Two growing buffers: a small array kept from each batch fragments the heap, to 50 times their size.
    kept_logits, kept_labels = array("f"), array("b")
    with handling_signals(leave), table_writer(request.output) as write, console.status("Scoring") as status:
        for work in works:
            logits = _logits(model, work, inputs_on)
            if np.isnan(logits).any():
                row = rows + int(np.isnan(logits).argmax()) + 1
                raise InputError(f"{step} gives NaN for row {row:,}: its training had diverged when it was saved")
            probabilities = pa.array(torch.from_numpy(logits).sigmoid().numpy(), mask=~work.scored)
            write(pa.table(work.columns | {"probability": probabilities}))
            if "label" in work.columns:
                labels = work.columns["label"].fill_null(-1).to_numpy()
                kept_logits.frombytes(logits[labels >= 0].tobytes())
                kept_labels.frombytes(labels[labels >= 0].tobytes())
            rows, scored = rows + len(logits), scored + int(work.scored.sum())
            status.update(f"Scoring: {rows:,} rows")

    console.print(f"Wrote {rows:,} rows to {request.output}")
    if scored < rows:
        hint = "" if scored else ". If the columns were mistaken, name them with --columns"
        console.print(f"{rows - scored:,} of them have no probability, as their user or item is unknown{hint}")
    if not kept_labels:
        return None
    scores = Scores.of(
        torch.frombuffer(kept_logits, dtype=torch.float32), torch.frombuffer(kept_labels, dtype=torch.int8)
    )
    console.print(str(scores))
    return scores


def _inputs(step: Path, cache: Path, request: PredictOptions) -> list[Path]:
    """The files and folders that the output must leave alone."""
    paths = [step, *cache.glob("interactions-*")]
    paths += [folder for folder in (cache, histories_of(step)) if (folder / MANIFEST).exists()]
    parent = step.resolve().parent
    if (parent / LATEST).exists():
        paths += [parent, parent.parent / METRICS]
    for data in filter(None, [request.data, request.log]):
        paths.append(data)
        if not is_prepared(data):
            paths += [part for file in list_files(data) for part in parts_of(file)]
    return paths


def _works(trained: Trained, request: PredictOptions, device: torch.device) -> Iterator[ScoringBatch]:
    if trained.log is None:
        if request.log is not None:
            raise InputError("--log does not apply to a model of clicks")
        return click_work(trained, request, device)
    if request.test_rows or request.data is None:
        return held_out_work(trained, trained.log, request.data, request.columns, request.batch_size)
    return file_work(trained, trained.log, request.data, request.columns, request.batch_size)


def _placed(
    model: nn.Module, works: Iterator[ScoringBatch], gpu_bytes: int | None, device: torch.device
) -> tuple[nn.Module, Iterator[ScoringBatch]]:
    """The model on `device`, and `works` from their start."""
    if gpu_bytes is None:
        return model.to(device), works
    works, ahead = itertools.tee(works)
    batches = (work.batch.to(_CPU, non_blocking=False) for work in ahead if work.batch is not None)
    samples = [(batch.dense, batch.sparse) for batch in itertools.islice(batches, SAMPLE_BATCHES)]
    if not samples:
        return model, works
    try:
        return prepare_for_inference(model, samples, gpu_bytes=gpu_bytes, device=device, count_every=0), works
    except ValueError as error:
        raise InputError(str(error).replace("gpu_bytes=", "--gpu-bytes ")) from error


@torch.no_grad()
def _logits(model: nn.Module, work: ScoringBatch, device: torch.device) -> np.ndarray:
    """A row that is not scored has 0."""
    logits = np.zeros(len(work.scored), np.float32)
    if work.batch is not None:
        batch = work.batch.to(device, non_blocking=False)
        logits[work.scored] = model(batch.dense, batch.sparse).squeeze(-1).cpu().numpy()
    return logits
