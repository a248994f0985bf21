"""The flags of `flowtt predict`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from flowtt_torchrec.errors import refuse_urls


@dataclass(frozen=True)
class PredictOptions:
    checkpoint: Annotated[Path, Option(help="A run's --output, its checkpoints folder, or one step folder.")]
    output: Annotated[Path, Option(help="File for the scores: CSV, or by its name .tsv, .gz or .parquet.")]
    data: Annotated[Path | None, Option(help="The rows to score, in any form that flowtt train reads.")] = None
    test_rows: Annotated[bool, Option("--test-rows", help="Score only the rows that the run tested on.")] = False
    columns: Annotated[str | None, Option(help="The columns in order, or some by header, as in user=uid.")] = None
    cache: Annotated[Path | None, Option(help="Amazon, MovieLens: the run's histories folder, if moved.")] = None
    log: Annotated[Path | None, Option(help="Amazon, MovieLens: the training log, in place of that folder.")] = None
    batch_size: Annotated[int, Option(min=1, help="Most rows scored at once.")] = 4096
    cpu: Annotated[bool, Option("--cpu", help="Score on the CPU even if there is a GPU.")] = False
    gpu_bytes: Annotated[
        int | None, Option(min=0, help="Most GPU memory; tables that do not fit stay on the host.")
    ] = None

    def __post_init__(self) -> None:
        refuse_urls(vars(self))
