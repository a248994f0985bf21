"""Writes a `torch.distributed.checkpoint` folder, at once or on a thread while training goes on."""

import dataclasses
import io
import math
import re
import warnings
import weakref
from concurrent import futures
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from flowtt_torchrec.distributed.checkpoint.folder import SAVE_ID, CommitInDoubt, Folder, new_save_id
from flowtt_torchrec.distributed.checkpoint.index import INDEX_FILE, encode_index
from flowtt_torchrec.distributed.checkpoint.objects import encode_object
from flowtt_torchrec.distributed.checkpoint.ranks import on_every_rank, rank_and_size
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.internals import CheckpointPlace

# The files of a save, apart from its index.
SAVED_FILE = re.compile(rf"__\d+_{SAVE_ID}\.distcp|{re.escape(INDEX_FILE)}\.{SAVE_ID}\.tmp")
# The version of torch's format.
_DCP_VERSION = "1.0.0"
# At most one, so that at most one copy of the state waits in memory.
_under_way: set[futures.Future[None]] = set()
_side_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def wait_for_saves() -> None:
    futures.wait(tuple(_under_way))
    _under_way.clear()


def write(
    folder: Folder, values: dict[str, Any], group: dist.ProcessGroup | None, background: bool
) -> futures.Future[None] | None:
    """Every rank of `group` calls this. In the `background`, it writes copies of `values` in host memory."""
    leftovers = []
    with on_every_rank(group):
        if rank_and_size(group)[0] == 0:
            if folder.holds(INDEX_FILE):
                raise InputError(f"{folder} already holds a checkpoint; save to a new folder")
            leftovers = [name for name in folder.names() if SAVED_FILE.fullmatch(name)]
        planner = _Snapshot(values, copy=background)
    writer = _Writer(folder, leftovers)
    if not background:
        _save(planner, writer, group)
        return None
    pool = futures.ThreadPoolExecutor(1, "flowtt-save")
    future = pool.submit(_save, planner, writer, _side_group(group))
    pool.shutdown(wait=False)
    _under_way.add(future)
    future.add_done_callback(_warn_of_failure)
    return future


def _save(planner: "_Snapshot", writer: "_Writer", group: dist.ProcessGroup | None) -> None:
    is_alone = rank_and_size(group)[1] == 1
    if is_alone:
        # `catch_warnings` is not safe on a thread.
        warnings.filterwarnings("ignore", "torch.distributed is disabled.*save in a single process")
    try:
        dcp.save(planner.state_dict, storage_writer=writer, planner=planner, process_group=group, no_dist=is_alone)
    except dcp.CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        # After any other error, such as an interrupt, the save may have been committed.
        if isinstance(cause, InputError | OSError) and not isinstance(cause, CommitInDoubt):
            writer.remove_own_file()
        raise cause from cause.__cause__
    finally:
        planner.release()


class _Snapshot(dcp.DefaultSavePlanner):
    """Plans a save of `values` as they are when it is made. A dict or a list among them stays one value."""

    def __init__(self, values: dict[str, Any], copy: bool) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.set_up_planner(values)
        self._own_plan = super().create_local_plan()
        self._data: dict[dcp.metadata.MetadataIndex, Any] = {}
        for item in self._own_plan.items:
            if item.type == WriteItemType.BYTE_IO:
                data = io.BytesIO(encode_object(item.index.fqn, values[item.index.fqn]))
            else:
                data = self.lookup_object(item.index).detach()
                if copy:
                    data = data.to("cpu", copy=True)  # type: ignore[attr-defined]
            self._data[item.index] = data

    def create_local_plan(self) -> SavePlan:
        return self._own_plan

    def resolve_data(self, write_item: WriteItem) -> Any:
        return self._data.pop(write_item.index)

    def release(self) -> None:
        """Drop the copies of what other ranks have written."""
        self._data.clear()


class _Writer(dcp.StorageWriter):
    """Writes one data file for each rank. The first rank commits the save, and removes `leftovers` of earlier ones."""

    def __init__(self, folder: Folder, leftovers: list[str]) -> None:
        self._folder = folder
        self._leftovers = leftovers
        # The first rank's counts, and comes to the others with their plans.
        self._save_id = new_save_id()
        self._own_files: list[str] = []

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def reset(self, checkpoint_id: Any = None) -> None:
        """A writer serves one save, to the folder that it was made for."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """All that a rank has to know comes with its plan."""

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return [dataclasses.replace(plan, storage_data=(rank, self._save_id)) for rank, plan in enumerate(plans)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        rank, save_id = plan.storage_data
        name = f"__{rank}_{save_id}.distcp"
        self._own_files.append(name)
        results = []
        with self._folder.create(name) as file:
            # The small values, which a load reads first, can then be fetched together.
            for item in sorted(plan.items, key=_elements):
                start = file.tell()
                _write_value(file, planner.resolve_data(item))
                length = file.tell() - start
                results.append(WriteResult(item.index, length, CheckpointPlace(name, start, length)))
            file.write(save_id.encode())
        written: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        written.set_result(results)
        return written

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.version = _DCP_VERSION
        metadata.storage_meta = StorageMeta(save_id=self._save_id)
        metadata.storage_data = {result.index: result.storage_data for own in results for result in own}
        if not self._folder.commit(INDEX_FILE, encode_index(metadata)):
            raise InputError(f"{self._folder} already holds a checkpoint: another save to it finished first")
        self._folder.remove(self._leftovers)

    def remove_own_file(self) -> None:
        self._folder.remove(self._own_files)


def _elements(item: WriteItem) -> int:
    if item.tensor_data is None:
        return 0
    return math.prod(item.tensor_data.chunk.sizes)


def _write_value(file: IO[bytes], value: torch.Tensor | io.BytesIO) -> None:
    if isinstance(value, io.BytesIO):
        file.write(value.getvalue())
        return
    tensor = value.cpu()
    # `torch.save` writes all the memory that a tensor is a view of.
    if tensor.untyped_storage().nbytes() != tensor.nbytes:
        tensor = tensor.clone()
    torch.save(tensor, file)


def _side_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The same ranks on gloo, since two threads cannot share the order of one group's collectives."""
    if rank_and_size(group)[1] == 1:
        return group
    main: Any = group or dist.group.WORLD
    if main not in _side_groups:
        ranks = dist.get_process_group_ranks(main)
        is_part = main is not dist.group.WORLD
        _side_groups[main] = dist.new_group(ranks, backend="gloo", use_local_synchronization=is_part)
    return _side_groups[main]


def _warn_of_failure(future: futures.Future[None]) -> None:
    """The caller may never ask for the result."""
    error = future.exception()
    if error is not None:
        warnings.warn(f"a checkpoint was not saved: {error}", RuntimeWarning, stacklevel=1)
