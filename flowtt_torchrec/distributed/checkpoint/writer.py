"""Writes a `torch.distributed.checkpoint` folder, at once or on a thread while training goes on."""

import contextlib
import pickle
import uuid
import warnings
import weakref
from collections.abc import Iterator
from concurrent import futures
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta

from flowtt_torchrec.distributed.checkpoint.folder import INDEX_FILE, Folder, index_seal
from flowtt_torchrec.distributed.checkpoint.ranks import gather, on_every_rank, rank_and_size
from flowtt_torchrec.errors import InputError

# The version of torch's format.
_DCP_VERSION = "1.0.0"
# At most one, so that at most one copy of the state waits in memory.
_under_way: set[futures.Future[None]] = set()
_side_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def wait_for_saves() -> None:
    futures.wait(tuple(_under_way))
    _under_way.clear()


class Writer:
    """One save. The ranks agree on who writes each value when it is made; all of them then call one of the methods."""

    def __init__(self, folder: Folder, values: dict[str, Any], group: dist.ProcessGroup | None) -> None:
        self._folder, self._group, (self._rank, _) = folder, group, rank_and_size(group)
        planner = dcp.DefaultSavePlanner()
        with on_every_rank(group):
            if folder.holds(INDEX_FILE):
                raise InputError(f"{folder} already holds a checkpoint; save to a new folder")
            planner.set_up_planner(values, is_coordinator=self._rank == 0)
            own = planner.create_local_plan(), str(uuid.uuid4())
        offers = gather(own, group)
        plans, self._index = planner.create_global_plan([plan for plan, _ in offers])
        # It writes this rank's file through `_data_file`, one value at a time, without a CUDA stream of its own.
        system: Any = SimpleNamespace(concat_path=lambda _, name: name, create_stream=self._data_file)
        self._files = dcp.FileSystemWriter("", sync_files=False, per_thread_copy_ahead=0)
        self._files.fs = system
        self._plan, self._names = self._files.prepare_global_plan(plans)[self._rank], list[str]()
        self._id: str = offers[0][1]
        with on_every_rank(group):
            self._values = {item.index: planner.resolve_data(item) for item in self._plan.items}

    def write(self) -> None:
        self._write(self._group)

    def write_in_background(self) -> futures.Future[None]:
        """Copies this rank's values to host memory, and writes the copies on a thread."""
        with on_every_rank(self._group):
            self._values = {index: _host_copy(value) for index, value in self._values.items()}
        pool = futures.ThreadPoolExecutor(1, "flowtt-save")
        future = pool.submit(self._write, _side_group(self._group))
        pool.shutdown(wait=False)
        _under_way.add(future)
        future.add_done_callback(_warn_of_failure)
        return future

    def _write(self, group: dist.ProcessGroup | None) -> None:
        try:
            with on_every_rank(group):
                source: Any = SimpleNamespace(resolve_data=lambda item: self._values.pop(item.index))
                results = self._files.write_data(self._plan, source).value()
            everyone = gather(results, group)
            with on_every_rank(group):
                if self._rank == 0:
                    self._write_index({result.index: result.storage_data for each in everyone for result in each})
        except OSError:
            for name in self._names:
                self._folder.remove(name)
            raise

    @contextlib.contextmanager
    def _data_file(self, name: str, mode: str) -> Iterator[Any]:
        """torch closes the file that it is given, and the seal has yet to follow."""
        self._names.append(name)
        with self._folder.create(name) as file:
            yield SimpleNamespace(write=file.write, tell=file.tell, flush=file.flush, close=file.flush)
            file.write(self._id.encode())

    def _write_index(self, records: dict[Any, Any]) -> None:
        self._index.storage_data, self._index.version = records, _DCP_VERSION
        self._index.storage_meta = StorageMeta(save_id=self._id)
        index = pickle.dumps(self._index, protocol=4)
        with self._folder.create(partial := f"{INDEX_FILE}.tmp") as file:
            file.write(index + index_seal(index))
        self._folder.rename(partial, INDEX_FILE)


def _host_copy(value: Any) -> Any:
    """A value that is no tensor has been serialized already."""
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def _side_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The same ranks on gloo, since two threads cannot share the order of one group's collectives."""
    if rank_and_size(group)[1] == 1:
        return group
    main: Any = group or dist.group.WORLD
    if main not in _side_groups:
        ranks, only_these = dist.get_process_group_ranks(main), main is not dist.group.WORLD
        _side_groups[main] = dist.new_group(ranks, backend="gloo", use_local_synchronization=only_these)
    return _side_groups[main]


def _warn_of_failure(future: futures.Future[None]) -> None:
    """The caller may never ask for the result."""
    if error := future.exception():
        warnings.warn(f"a checkpoint was not saved: {error}", RuntimeWarning, stacklevel=1)
