"""`flowtt prepare`."""

import time
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from flowtt_torchrec.commands.train import take_flags
from flowtt_torchrec.dlrm.options import TABLE_ONLY, Dataset, Options
from flowtt_torchrec.errors import InputError


@dataclass(frozen=True)
class _Flags:
    data: Annotated[Path, Option(help="A click log: text, Parquet or NumPy arrays, or a folder.")]
    output: Annotated[Path, Option(help="Folder for the converted rows; give it to flowtt train as --data.")]
    overwrite: Annotated[bool, Option("--overwrite", help="Discard rows of other files in --output.")] = False
    dataset: Annotated[Dataset, Option(help="The kind of --data: criteo or table.")] = Dataset.criteo


def prepare(context: Context, **flags: Any) -> None:
    """Convert a click log into memory-mapped rows. Run it again to resume after an interruption."""
    from flowtt_torchrec.data import prepare as preparation
    from flowtt_torchrec.dlrm.console import plain_console

    options, data, console, started = Options(**flags), flags["data"], plain_console(), time.perf_counter()
    if options.has_interactions:
        raise InputError("a log of users and items needs no preparing: give it to flowtt train as it is")
    if preparation.is_prepared(data):
        raise InputError(f"{data} is prepared already; give it to flowtt train as --data")
    with console.status("Reading") as status:

        def report(done: int) -> None:
            status.update(f"Reading: {done:,} rows")

        how = options.output, report, options.overwrite, options.reading
        if options.dataset == Dataset.table:
            table = preparation.prepare_table(data, options.schema, *how)
            rows, size = table.rows, table.rows.nbytes + table.hashes.nbytes
            console.print(table.describe())
        else:
            rows = preparation.prepare(data, *how)
            size = rows.nbytes
    seconds = time.perf_counter() - started
    console.print(f"{len(rows):,} rows, {size / 1e6:,.1f} MB, are ready in {options.output} after {seconds:.1f} s")


_TAKEN = {"columns", "reader_version", *TABLE_ONLY, *(field.name for field in fields(_Flags))}
_NOT_TAKEN = {field.name for field in fields(Options)} - _TAKEN
take_flags(prepare, _Flags, Options, without=_NOT_TAKEN)
