"""The tables and the features of a run on a table whose columns the user names."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torchrec.modules.embedding_configs import EmbeddingBagConfig, PoolingType
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.data.features import signed_log
from flowtt_torchrec.data.prepare import PreparedTable, Progress, is_prepared, prepare_table, prepared_schema
from flowtt_torchrec.data.table import spans
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.errors import InputError

# The numbers are scaled by this many training rows at most, and cut off at so many of their deviations.
_SCALING_ROWS, _MOST_DEVIATIONS = 100_000, 10


def load_table(options: Options, on_progress: Progress) -> tuple[PreparedTable, Options]:
    """The prepared rows, and `options` with the columns and the tables' sizes filled in where they were left out."""
    if (data := options.data) is None:
        raise InputError("--dataset table needs --data")
    if is_prepared(data) and options.label is None and options.sparse is None and options.dense is None:
        stored = prepared_schema(data)
        named = {"label": stored.label, "dense": ",".join(stored.dense) or None, "sparse": ",".join(stored.sparse)}
        options = dataclasses.replace(options, **named, list_separator=stored.separator)  # type: ignore[arg-type]
    if options.num_embeddings_per_feature is not None:
        options.sizes("num_embeddings_per_feature", (len(options.schema.sparse),))
    cache = options.cache or options.output / "prepared"
    table = prepare_table(data, options.schema, cache, on_progress, reading=options.reading)
    if options.num_embeddings is None and options.num_embeddings_per_feature is None:
        sizes = ",".join(str(rows_for(count)) for count in table.distinct)
        options = dataclasses.replace(options, num_embeddings_per_feature=sizes)
    return table, options


def rows_for(distinct: int) -> int:
    """With four rows to an id, a fifth of the ids share their row. Small tables can afford more room."""
    return int(float(f"{max(4 * distinct, min(50 * distinct, 10_000), 1):.2g}"))


def table_names(columns: Sequence[str]) -> list[str]:
    """A column's table has its name, unless a module cannot: then its place goes first, as in `2_type`."""
    taken = nn.ModuleDict()
    return [
        name if name.isidentifier() and not hasattr(taken, name) else f"{place}_" + re.sub(r"\W", "_", name)
        for place, name in enumerate(columns, 1)
    ]


def column_tables(options: Options) -> list[EmbeddingBagConfig]:
    """A list of ids stands for the mean of their rows."""
    return [
        EmbeddingBagConfig(rows, options.stored_dim(rows), name, feature_names=[name], pooling=PoolingType.MEAN)
        for name, rows in zip(table_names(options.schema.sparse), options.table_rows, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class HashedIds:
    """Gives the sparse features of some rows of a table. An id's row is its hash modulo the table's rows."""

    hashes: np.ndarray
    names: list[str]
    table_rows: tuple[int, ...]

    @classmethod
    def of(cls, hashes: np.ndarray, options: Options) -> "HashedIds":
        return cls(np.asarray(hashes), table_names(options.schema.sparse), options.table_rows)

    def __call__(self, rows: np.ndarray) -> KeyedJaggedTensor:
        lengths = rows["lengths"].T.astype(np.int64)
        starts, per_key = rows["start"] + lengths.cumsum(axis=0) - lengths, lengths.sum(axis=1)
        places = spans(starts.ravel(), lengths.ravel())
        hashes = self.hashes.take(places, mode="clip")
        if hashes.sum(dtype=np.uint32) != rows["check"].sum(dtype=np.uint32):
            raise InputError("the prepared rows are damaged: their ids do not match their sums. Prepare the data again")
        ids = hashes % np.repeat(np.array(self.table_rows, np.uint64), per_key)
        return KeyedJaggedTensor(
            keys=self.names,
            values=torch.from_numpy(ids.astype(np.int64)),
            lengths=torch.from_numpy(lengths.astype(np.int32).ravel()),
            stride=len(rows),
            length_per_key=per_key.tolist(),
        )


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Gives the dense features: each number on a signed log scale, standardized, and whether it is missing."""

    means: list[float]
    deviations: list[float]

    @classmethod
    def of(cls, training_rows: np.ndarray) -> "Scaling":
        sample = signed_log(torch.from_numpy(training_rows[:: -(-len(training_rows) // _SCALING_ROWS)]["dense"].copy()))
        means = sample.nanmean(dim=0)
        deviations = (sample - means).square().nanmean(dim=0).sqrt().nan_to_num()
        # What is left of a constant column is rounding.
        constant = deviations <= 1e-12 * means.nan_to_num().abs()
        return cls(means.nan_to_num().tolist(), deviations.masked_fill(constant, 1).tolist())

    @property
    def width(self) -> int:
        """DLRM needs a dense input, so a table without numbers gives it a zero."""
        return max(2 * len(self.means), 1)

    def __call__(self, numbers: Tensor) -> Tensor:
        if not self.means:
            return torch.zeros(len(numbers), 1)
        scaled = (signed_log(numbers) - numbers.new_tensor(self.means)) / numbers.new_tensor(self.deviations)
        return torch.cat([scaled.nan_to_num().clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS), numbers.isnan()], 1).float()
