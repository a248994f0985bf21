"""The report of where a frozen model keeps its tables."""

from collections.abc import Mapping
from dataclasses import dataclass

from rich.filesize import decimal

from flowtt_torchrec.serving.collection import FrozenCollection


@dataclass(frozen=True)
class TablePlacement:
    # "tt", "cached", "dense" or "host".
    form: str
    cached_rows: int
    gpu_bytes: int
    # The relative error of the table's rows from 16-bit cores.
    core_error: float


@dataclass(frozen=True)
class Placement:
    """On requests like the samples, the model takes at most `gpu_bytes`, and its predicted latency is `p99_ms`."""

    tables: dict[str, TablePlacement]
    gpu_bytes: int
    p99_ms: float

    def __str__(self) -> str:
        width = max(map(len, ["Table", *self.tables]))
        lines = [f"{'Table':{width}}  {'Form':6}  {'Cached rows':>11}  {'On the GPU':>10}  {'Core error':>10}"]
        lines += [
            f"{name:{width}}  {table.form:6}  {table.cached_rows:11,}  {decimal(table.gpu_bytes):>10}  "
            f"{table.core_error:10.2g}"
            for name, table in self.tables.items()
        ]
        total = (
            f"At most {decimal(self.gpu_bytes)} with parameters and scratch memory; predicted P99 {self.p99_ms:.3g} ms"
        )
        return "\n".join([*lines, total])


def describe_tables(collections: Mapping[str, FrozenCollection]) -> dict[str, TablePlacement]:
    """Where there are several collections, a table's name starts with the path of its own."""
    described = {}
    for path, collection in collections.items():
        tables = collection.tables
        for table, (name, form) in enumerate(zip(tables.layout.names, collection.engine.forms, strict=True)):
            cores, order, *_ = tables.least[table]
            size = tables.bytes_of(table, form) + sum(part.nbytes for part in (*cores, order) if part is not None)
            described[f"{path}.{name}" if len(collections) > 1 else name] = TablePlacement(
                form.kind, 0 if form.ids is None else len(form.ids), size, tables.core_errors[table]
            )
    return described
