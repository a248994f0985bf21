"""`flowtt prepare`."""

import time
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Option

from flowtt_torchrec.data import prepare as preparation
from flowtt_torchrec.errors import InputError, refuse_urls


def prepare(
    data: Annotated[Path, Option(help="A Criteo log: TSV, CSV, Parquet or TorchRec's .npy files, or a folder.")],
    output: Annotated[Path, Option(help="Folder for the converted rows; give it to flowtt train as --data.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Discard rows of other files in --output.")] = False,
) -> None:
    """Convert a Criteo click log into memory-mapped rows. Run it again to resume after an interruption."""
    refuse_urls({"data": data, "output": output})
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if preparation.is_prepared(data):
        raise InputError(f"{data} is prepared already; give it to flowtt train as --data")
    started = time.perf_counter()
    try:
        with console.status("Reading") as status:
            rows = preparation.prepare(data, output, lambda done: status.update(f"Reading: {done:,} rows"), overwrite)
    except OSError as error:
        raise InputError(str(error)) from error
    seconds = time.perf_counter() - started
    console.print(f"{len(rows):,} rows, {rows.nbytes / 1e6:,.1f} MB, are ready in {output} after {seconds:.1f} s")
