"""Looks a batch up in a sharded collection whose tables are all on this rank, with no wait for the host.

TorchRec's input distribution reads the number of each key's ids back to the host. Here the device picks out each
operator's features by itself, into buffers of a fixed size, which padding fills up.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torchrec.distributed.batched_embedding_kernel import BatchedDenseEmbeddingBag
from torchrec.distributed.embedding_sharding import EmbeddingShardingContext
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.collection import ShardedTTCollection
from flowtt_torchrec.distributed.graphed.device import NotCapturable
from flowtt_torchrec.distributed.lookup import CoreGroup, part_of
from flowtt_torchrec.distributed.placement import DATA_PARALLEL, ROW_SPLITTING
from flowtt_torchrec.distributed.sharding import TTSharding

# FBGEMM's padding lies in further samples: one for this many of the batch.
SAMPLES_PER_PADDING_SAMPLE = 8
# Without weight decay, these leave a row whose gradient is zero as it is, and do not depend on the number of steps.
_RULES_THAT_IGNORE_PADDING = EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD


class Part:
    """The tables that one operator looks up: a `CoreGroup`, or TorchRec's module around one of FBGEMM's.

    Attributes:
        fused: FBGEMM's operator if that updates the tables in backward, and else None.
    """

    def __init__(self, module: Any, configs: Sequence[Any]) -> None:
        self.module = module
        self.keys = [key for config in configs for key in config.feature_names()]
        self.last_table_rows = configs[-1].embedding_tables[-1].local_rows
        self.is_tt = isinstance(module, CoreGroup)
        self.fused: Any = None
        if not self.is_tt and not isinstance(module, BatchedDenseEmbeddingBag):
            self.fused = module.emb_module
            if type(self.fused) is not SplitTableBatchedEmbeddingBagsCodegen:
                raise NotCapturable(f"some tables have the kernel {configs[0].compute_kernel.value!r}")
        if any(config.has_feature_processor for config in configs):
            raise NotCapturable("some tables have a feature processor")

    def can_be_captured(self) -> bool:
        """If not, the operator runs before and after the graph."""
        if self.fused is None:
            return True
        if any(location not in (EmbeddingLocation.DEVICE, EmbeddingLocation.HOST) for location in self._locations()):
            return False
        options = self.fused.optimizer_args
        is_plain = not (options.weight_decay or options.regularization_mode or options.max_norm)
        divides_by_zero = self.fused.optimizer != EmbOptimType.EXACT_SGD and not options.eps
        return self.fused.optimizer in _RULES_THAT_IGNORE_PADDING and is_plain and not divides_by_zero

    def fbgemm_options(self) -> Hashable:
        """FBGEMM passes these to its kernels by value, so a graph keeps those of its capture."""
        return self.fused.get_learning_rate(), self.fused.optimizer_args

    def _locations(self) -> list[EmbeddingLocation]:
        return [location for _, _, location, _ in self.fused.embedding_specs]


class Collection:
    """A sharded pooled collection, as its parts."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.group: dist.ProcessGroup = internals.group_of(module)
        self._is_tt = isinstance(module, ShardedTTCollection)
        tt_configs = module.tt_configs if self._is_tt else {}
        for name, sharding in module.module_sharding_plan.items():
            if self.group.size() > 1 and sharding.sharding_type != DATA_PARALLEL:
                raise NotCapturable(
                    f"the table {name!r} is not replicated but {sharding.sharding_type}; "
                    "make_planner(replicate=True) replicates all tables"
                )
            is_hashed = name in tt_configs and tt_configs[name].tt_hash_ids
            if is_hashed and sharding.sharding_type in ROW_SPLITTING:
                raise NotCapturable(f"the table {name!r} hashes its ids and is {sharding.sharding_type}")
        if internals.divides_for_means(module):
            raise NotCapturable("a collection without TT tables pools a row-wise table by mean")
        self._shardings = [_Sharding(*pair) for pair in internals.shardings_with_lookups(module)]
        self.parts = [part for sharding in self._shardings for part in sharding.parts]
        # The parameters of data-parallel dense tables, which DDP averages.
        self.averaged = [parameter for sharding in self._shardings for parameter in sharding.averaged]

    def follow_writes(self) -> None:
        """Do what a call would for values that the job has written into a state dict's shards."""
        if self._is_tt:
            self.module.join_written_shards()

    def output(self, features: KeyedJaggedTensor, outputs: Sequence[Tensor]) -> Any:
        """What the collection returns for `features`, from the output of each of its `parts`."""
        remaining = iter(outputs)
        joined = [sharding.join([next(remaining) for _ in sharding.parts]) for sharding in self._shardings]
        context = self.module.create_context()
        if self._is_tt:
            self.module.note_input(context, features)
        context.sharding_contexts = [EmbeddingShardingContext([len(each)]) for each in joined]
        return self.module.output_dist(context, joined)


class _Sharding:
    """The tables of one sharding type."""

    def __init__(self, sharding: Any, lookup: Any) -> None:
        self.averaged: list[Tensor] = []
        if isinstance(lookup, nn.parallel.DistributedDataParallel):
            self.averaged = internals.ddp_parameters(lookup)
            lookup = lookup.module
        has_tt = isinstance(sharding, TTSharding)
        configs = internals.local_groups(sharding.stock if has_tt else sharding)
        kernels = iter(internals.fbgemm_kernels(lookup))
        self.parts: list[Part] = []
        for name, run in itertools.groupby(configs, part_of):
            if name is None:
                self.parts += [Part(next(kernels), [config]) for config in run]
            else:
                self.parts.append(Part(lookup.groups[name], list(run)))
        self._dtype: torch.dtype | None = lookup.output_dtype if has_tt else None

    def join(self, outputs: list[Tensor]) -> Tensor:
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        return joined.to(self._dtype or joined.dtype)


class Reader:
    """Gives a part its features out of those that have `keys`, at `input_index` among the batch's."""

    def __init__(self, part: Part, input_index: int, keys: Sequence[str], device: torch.device) -> None:
        self.part = part
        self.input_index = input_index
        self._places = [keys.index(key) for key in part.keys]
        self._places_on_device = torch.tensor(self._places, dtype=torch.int32, device=device)

    def count(self, counts: Sequence[Sequence[int]]) -> int:
        """The number of its ids, from those of the batch's features."""
        return sum(map(counts[self.input_index].__getitem__, self._places))

    def look_up(self, features: KeyedJaggedTensor, count: int) -> Tensor:
        """For features in which it has exactly `count` ids."""
        lengths, ids, weights = self._pick(features, count)
        own = KeyedJaggedTensor(self.part.keys, ids, weights, lengths.flatten(), stride=features.stride())
        return self.part.module(own)  # type: ignore[no-any-return]

    def look_up_padded(self, features: KeyedJaggedTensor, capacity: int) -> Tensor:
        """For features in which it has at most `capacity` ids."""
        lengths, ids, weights = self._pick(features, capacity)
        pad = self._with_padding_key if self.part.is_tt else self._with_padding_samples
        padded = pad(lengths, ids, weights)
        output: Tensor = self.part.module(padded)
        return output if self.part.is_tt else output[: features.stride()]

    def _pick(self, features: KeyedJaggedTensor, size: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Its lengths, with a row for each key, and `size` ids and weights. Those beyond the lengths are undefined."""
        lengths = features.lengths().view(len(features.keys()), features.stride())
        arguments = self._places_on_device, lengths, features.values(), features.weights_or_none(), size
        return torch.ops.fbgemm.permute_2D_sparse_data(*arguments)  # type: ignore[no-any-return]

    def _with_padding_key(self, lengths: Tensor, ids: Tensor, weights: Tensor | None) -> KeyedJaggedTensor:
        """The padding belongs to a further key, which no table reads."""
        samples = lengths.shape[1]
        offsets = nn.functional.pad(_offsets(lengths), (0, samples), value=len(ids))
        return KeyedJaggedTensor([*self.part.keys, ""], ids, weights, offsets=offsets, stride=samples)

    def _with_padding_samples(self, lengths: Tensor, ids: Tensor, weights: Tensor | None) -> KeyedJaggedTensor:
        """FBGEMM reads every id. So the padding has valid ones, in further samples, whose gradient is zero."""
        samples = lengths.shape[1]
        further = -(-samples // SAMPLES_PER_PADDING_SAMPLE)
        offsets = _offsets(nn.functional.pad(lengths, (0, further))).long()
        positions = torch.arange(len(ids), dtype=ids.dtype, device=ids.device)
        is_padding = positions >= offsets[-1]
        ids = torch.where(is_padding, positions % min(self.part.last_table_rows, len(ids)), ids)
        if weights is not None:
            weights = weights.masked_fill(is_padding, 0)
        # The last key's further samples share the padding equally.
        shares = torch.arange(1, further + 1, device=ids.device)
        offsets[-further:] += (len(ids) - offsets[-1]) * shares // further
        return KeyedJaggedTensor(self.part.keys, ids, weights, offsets=offsets, stride=samples + further)


def _offsets(lengths: Tensor) -> Tensor:
    return torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.flatten())  # type: ignore[no-any-return]
