"""Every sharding type gives the unsharded model's weights on the global batch."""

import pytest
import torch
from torchrec import PoolingType
from torchrec.distributed import DistributedModelParallel

from flowtt_torchrec import get_default_sharders
from tests.distributed import models
from tests.distributed.models import ADAGRAD, TWO_HOST_TYPES, TWO_RANK_TYPES, Model, check_training, dense, tt

EVERY_TYPE = [(2, kind) for kind in TWO_RANK_TYPES] + [(4, kind) for kind in TWO_HOST_TYPES]


@pytest.mark.parametrize(("size", "kind"), EVERY_TYPE)
def test_five_pipelined_steps_match_the_unsharded_model(ranks, size, kind):
    ranks(size).run(check_training, kind, optimizer=ADAGRAD)


@pytest.mark.parametrize(("size", "kind"), EVERY_TYPE)
def test_uneven_weighted_batches_with_32_bit_ids(ranks, size, kind):
    options = {"weighted": True, "sizes": [3, 5, 1, 7][:size], "dtype": torch.int32}
    ranks(size).run(check_training, kind, models.mixed_tables(mean=PoolingType.SUM), **options)


def test_all_types_in_one_collection(ranks):
    kinds = TWO_RANK_TYPES + TWO_HOST_TYPES
    tables = [
        make(f"{make.__name__}_{kind}", 100 + index, pooling=(PoolingType.SUM, PoolingType.MEAN)[index % 2])
        for index, kind in enumerate(kinds)
        for make in (tt, dense)
    ]
    ranks(4).run(check_training, {table.name: table.name.split("_", 1)[1] for table in tables}, tables)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("kind", TWO_RANK_TYPES)
def test_a_global_batch_gives_the_same_update_at_any_world_size(gloo_ranks, size, kind):
    gloo_ranks(size).run(check_training, kind)


@pytest.mark.parametrize(("size", "kind"), [(2, "table_wise"), (4, "column_wise"), (4, "table_row_wise")])
def test_ranks_without_a_shard_take_part(ranks, size, kind):
    ranks(size).run(check_training, kind, [tt("item", 1001)], sizes=[3, 5, 1, 7][:size])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("size", "kind"), [(2, "row_wise"), (4, "table_row_wise"), (4, "grid_shard")])
def test_row_shards_of_more_than_2_to_the_31_rows(ranks, size, kind, dtype):
    one_large_step = {"steps": [0], "sizes": [120 // size] * size}
    ranks(size).run(check_training, kind, [tt("item", 2**32 + 5)], dtype=dtype, **one_large_step)


def train_with_defaults(device):
    model = models.tag(Model(models.mixed_tables(), device=torch.device("meta")))
    sharded = DistributedModelParallel(model, device=device, sharders=get_default_sharders())
    reference = Model(models.mixed_tables())
    sharded.load_state_dict(reference.state_dict())
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model))
    models.assert_same_weights(sharded, models.train_unsharded(reference))


def test_default_sharders_and_the_stock_planner_train_a_meta_model(gloo_ranks):
    gloo_ranks(2).run(train_with_defaults)
