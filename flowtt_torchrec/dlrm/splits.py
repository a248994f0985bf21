"""The training, validation and test rows, which follow one another in the log."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.data.criteo import MLPERF_ROWS
from flowtt_torchrec.data.features import SparseFeatures, dense_features
from flowtt_torchrec.data.interactions.examples import ExampleLoader
from flowtt_torchrec.data.loader import Loader
from flowtt_torchrec.dlrm.options import Distribution, Options
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.errors import InputError

AnyLoader = Loader | ExampleLoader


class Splits(NamedTuple):
    train: AnyLoader
    validation: AnyLoader
    test: AnyLoader


def first_test_row(rows: int, options: Options) -> int:
    return rows - round(rows * options.test_fraction)


def click_features(options: Options) -> SparseFeatures:
    distribution = options.multi_hot_distribution_type
    return SparseFeatures(
        options.table_rows,
        options.bag_sizes,
        pareto=distribution == Distribution.pareto,
        stored=distribution == Distribution.stored,
    )


def with_stored_bags(options: Options, bag_sizes: tuple[int, ...] | None) -> Options:
    """`options` for Criteo rows that hold bags of these sizes, if they hold any. Their tables default to MLPerf's."""
    if bag_sizes is None:
        if options.multi_hot_distribution_type == Distribution.stored:
            raise InputError("--multi-hot-distribution-type stored needs MLPerf's *_sparse_multi_hot.npz as --data")
        return options
    sizes = ",".join(map(str, bag_sizes))
    if options.multi_hot_sizes is not None and options.bag_sizes != bag_sizes:
        raise InputError(f"{options.data} has its own bags, of {sizes} ids; leave --multi-hot-sizes out")
    if options.multi_hot_distribution_type == Distribution.pareto:
        raise InputError(f"{options.data} has its own bags; leave --multi-hot-distribution-type out")
    if options.num_embeddings is None and options.num_embeddings_per_feature is None:
        options = dataclasses.replace(options, num_embeddings_per_feature=",".join(map(str, MLPERF_ROWS)))
    return dataclasses.replace(options, multi_hot_sizes=sizes, multi_hot_distribution_type=Distribution.stored)


def training_rows(rows: np.ndarray, options: Options) -> np.ndarray:
    test_start = first_test_row(len(rows), options)
    validation_start = test_start - round(len(rows) * options.validation_share)
    if not 0 < validation_start <= test_start < len(rows):
        raise InputError(
            f"{len(rows)} rows, with --test-fraction {options.test_fraction} and --validation-fraction "
            f"{options.validation_share}, leave none to {'train' if validation_start <= 0 else 'test'} on"
        )
    return rows[:validation_start]


def split(
    rows: np.ndarray,
    options: Options,
    world: World,
    features: Callable[[np.ndarray], KeyedJaggedTensor],
    numbers: Callable[[Tensor], Tensor] = dense_features,
) -> Splits:
    """`features` gives the sparse features of some rows, and `numbers` makes their dense ones."""
    validation_start, test_start = len(training_rows(rows, options)), first_test_row(len(rows), options)
    loader = functools.partial(Loader, dense_features=numbers)
    batch = options.rows_per_step(world.size)
    test_batch = options.test_batch_size * world.size if options.test_batch_size else batch
    ranks = world.rank, world.size
    train = loader(
        rows[:validation_start],
        features,
        batch,
        *ranks,
        limit=options.limit_train_batches,
        drop_last=options.drop_last_training_batch,
        shuffle_seed=options.seed if options.shuffle_training_set else None,
    )
    if not len(train):
        raise InputError(f"--drop-last-training-batch leaves nothing: {validation_start} rows are under one batch")
    return Splits(
        train,
        loader(rows[validation_start:test_start], features, test_batch, *ranks, limit=options.limit_val_batches),
        loader(rows[test_start:], features, test_batch, *ranks, limit=options.limit_test_batches),
    )
