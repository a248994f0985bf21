"""What the trainer prints and records about the tables."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.filesize import decimal
from rich.table import Table
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.embedding_configs import EmbeddingBagConfig

from flowtt_torchrec.modules.config import TTEmbeddingBagConfig, dense_bytes, table_bytes


def describe_tables(tables: Sequence[EmbeddingBagConfig], plan: ShardingPlan) -> dict[str, Any]:
    """The entries of metrics.json on the tables."""
    (placements,) = plan.plan.values()
    return {
        "embedding_bytes": sum(map(table_bytes, tables)),
        "dense_embedding_bytes": sum(map(dense_bytes, tables)),
        "tables": {
            table.name: {
                "rows": table.num_embeddings,
                "embedding": "tt" if isinstance(table, TTEmbeddingBagConfig) else "dense",
                "hot_rows": table.hot_rows if isinstance(table, TTEmbeddingBagConfig) else 0,
                "bytes": table_bytes(table),
                "dense_bytes": dense_bytes(table),
                "sharding": placements[table.name].sharding_type,
                "ranks": list(placements[table.name].ranks or ()),
            }
            for table in tables
        },
    }


def compression_table(described: dict[str, Any]) -> Table:
    """A line for each TT table, one for all dense tables, and the total."""
    shown = Table("Table", box=box.SIMPLE_HEAD)
    for heading in ("Rows", "Dense", "Stored", "Smaller", "Sharding"):
        shown.add_column(heading, justify="right")

    def add(name: str, tables: list[dict[str, Any]], sharding: str = "") -> None:
        rows, dense, stored = (sum(table[key] for table in tables) for key in ("rows", "dense_bytes", "bytes"))
        shown.add_row(name, f"{rows:,}", decimal(dense), decimal(stored), f"{dense / stored:,.0f}x", sharding)

    tables = described["tables"]
    for name, table in tables.items():
        if table["embedding"] == "tt":
            add(name, [table], table["sharding"])
    if dense := [table for table in tables.values() if table["embedding"] == "dense"]:
        add(f"{len(dense)} dense", dense, ", ".join(sorted({table["sharding"] for table in dense})))
    add("Total", list(tables.values()))
    return shown
