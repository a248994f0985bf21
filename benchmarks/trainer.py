"""The samples a second of `flowtt train` under Adagrad, for each kind of data: python -m benchmarks.trainer

The rows are made up, prepared before the timing, and in the page cache. All runs have the MLPs of the Kaggle model of
`flowtt bench --step`, and otherwise the trainer's defaults.
"""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.markdown import print_header, print_row
from flowtt_torchrec.bench.step import MODELS
from flowtt_torchrec.data.synthetic import synthetic_clicks
from flowtt_torchrec.dlrm.console import plain_console
from flowtt_torchrec.dlrm.options import Dataset, Options
from flowtt_torchrec.dlrm.trainer import train
from flowtt_torchrec.dlrm.world import World

KAGGLE = MODELS["kaggle"]
COMMON = Options(
    batch_size=KAGGLE.batch_size,
    dense_arch_layer_sizes=KAGGLE.dense_arch_layer_sizes,
    over_arch_layer_sizes=KAGGLE.over_arch_layer_sizes,
    checkpoint_every=0,
    limit_test_batches=1,
)
DISTINCT_ROWS, CRITEO_COPIES = 2**18, 10
TABLE_NUMBERS, TABLE_COLUMNS = 4, 12


def cases(folder: Path, distinct_rows: int = DISTINCT_ROWS) -> Iterator[tuple[str, Options]]:
    """Writes the data of each case into `folder`. A short last batch is dropped where there are several epochs."""
    rows = synthetic_clicks(distinct_rows)
    (folder / "criteo").mkdir()
    arrays = {
        "dense": np.log(rows["dense"] + 3),
        "sparse": rows["sparse"].view(np.int32),
        "labels": rows["label"].astype(np.int32)[:, None],
    }
    for name, values in arrays.items():
        np.save(folder / "criteo" / f"day_0_{name}.npy", np.tile(values, (CRITEO_COPIES, 1)))
    yield "Criteo, with Kaggle's tables", dataclasses.replace(COMMON, data=folder / "criteo")

    in_epochs = dataclasses.replace(COMMON, epochs=4, drop_last_training_batch=True)
    numbers = {f"n{place}": rows["dense"][:, place] for place in range(TABLE_NUMBERS)}
    ids = {f"c{place}": rows["sparse"][:, place] for place in range(TABLE_COLUMNS)}
    pyarrow.parquet.write_table(pa.table({"click": rows["label"], **numbers, **ids}), folder / "clicks.parquet")
    columns = {"label": "click", "dense": ",".join(numbers), "sparse": ",".join(ids), "num_embeddings": 10**6}
    options = dataclasses.replace(in_epochs, dataset=Dataset.table, data=folder / "clicks.parquet", **columns)
    yield f"A click table with {TABLE_COLUMNS} columns of ids", options

    random = np.random.default_rng(0)
    users = np.arange(distinct_rows) // 16
    items = (random.random(distinct_rows) ** 2 * distinct_rows / 2).astype(np.int64)
    pyarrow.parquet.write_table(pa.table({"user": users, "item": items}), folder / "log.parquet")
    options = dataclasses.replace(in_epochs, dataset=Dataset.amazon, data=folder / "log.parquet", order=False)
    yield "A log of users and items", options


def main() -> None:
    print_header("Data", "Steps", "Samples a second")
    with tempfile.TemporaryDirectory() as folder:
        for place, (name, options) in enumerate(cases(Path(folder))):
            own = dataclasses.replace(options, output=Path(folder, str(place)))
            own.output.mkdir()
            metrics = train(own, World.from_environment(), plain_console(quiet=True), lambda _: None, keep_model=False)
            print_row(name, f"{metrics['steps']:,}", f"{round(metrics['samples_per_second'], -3):,.0f}")


if __name__ == "__main__":
    main()
