"""Rank processes that stay up between tests, since starting a process group costs more than most cases do."""

import contextlib
import datetime
import faulthandler
import gc
import logging
import multiprocessing.connection
import os
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from flowtt_torchrec.ops.cuda import runtime
from tests.emulation.gpu import EmulatedGpu
from tests.overheads import keep_freed_memory, set_aside_survivors, skip_drawing_meta_weights, sleep_while_the_gpu_works
from tests.processes import fork_server

START_SECONDS = 180
# Beyond this a case is taken to hang. Ranks that share a GPU wait for their turns in every collective, so that the
# longest case takes about three minutes beside the other GPU checks.
CASE_SECONDS = 420
# How long the other ranks get to finish once one has failed.
GRACE_SECONDS = 3
# Ranks form hosts of this size, so that four ranks give the table-row-wise and grid types two hosts.
HOST_SIZE = 2
# The process groups that cases make are never destroyed, and each gloo group costs processor time even when idle.
MAX_GLOO_GROUPS = 6


def _polling_threads(pid):
    """The ids of gloo's polling threads, one for each group. They wake often, and spin while they wait for a lock."""
    found = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            if (thread / "comm").read_text() == "gloo_tcp_loop\n":
                found.append(int(thread.name))
    return found


def _run_polling_threads_only_on_idle_cores():
    for thread in _polling_threads(os.getpid()):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))


def _serve(rank, size, device, store, pipe):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(HOST_SIZE if size % HOST_SIZE == 0 else size))
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    keep_freed_memory()
    skip_drawing_meta_weights()
    if device == "cuda":
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(0)
        sleep_while_the_gpu_works()
    if device == "emulated":
        gpu = EmulatedGpu()
        runtime.gpu_of = lambda _: gpu
    timeout = datetime.timedelta(seconds=START_SECONDS)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    dist.barrier()
    gc.freeze()
    pipe.send((True, None))
    while True:
        set_aside_survivors()
        _run_polling_threads_only_on_idle_cores()
        function, args, kwargs = pipe.recv()
        # An earlier case may have left each rank with other random numbers.
        torch.manual_seed(0)
        faulthandler.dump_traceback_later(CASE_SECONDS - 1)
        try:
            reply = (True, function(torch.device("cuda:0" if device == "cuda" else "cpu"), *args, **kwargs))
        except BaseException:
            reply = (False, traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()
        pipe.send(reply)


class Pool:
    def __init__(self, size, device):
        self._size, self._device = size, device
        self._processes, self._pipes = [], []

    def run(self, function, *args, **kwargs):
        """Call `function(device, *args, **kwargs)` on every rank and return the results by rank."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args, kwargs))
        return self._collect(CASE_SECONDS)

    def _start(self):
        context = fork_server()
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            arguments = (rank, self._size, self._device, f"{self._folder.name}/store", theirs)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        self._collect(START_SECONDS)

    def _collect(self, seconds):
        deadline, replies, broken = time.monotonic() + seconds, {}, False
        while waiting := [pipe for pipe in self._pipes if pipe not in replies]:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                replies.update(dict.fromkeys(waiting, (False, "no answer in time")))
                broken = True
            for pipe in ready:
                try:
                    replies[pipe] = pipe.recv()
                except EOFError:
                    replies[pipe], broken = (False, "the process died"), True
                if not replies[pipe][0]:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        results = [replies[pipe] for pipe in self._pipes]
        # A failed assertion leaves the ranks in step, as does one error on all of them that spares the GPU.
        endings = {text.rstrip().splitlines()[-1] if not passed else "" for passed, text in results}
        crashes = [text for passed, text in results if not passed and "\nAssertionError" not in text]
        if broken or (crashes and (len(endings) > 1 or "CUDA" in crashes[0])):
            self.close()
        if failures := [f"rank {rank}: {text}" for rank, (passed, text) in enumerate(results) if not passed]:
            pytest.fail("\n".join(failures), pytrace=False)
        return [value for _, value in results]

    def close_if_too_many_groups(self):
        """The next case then starts new ranks."""
        if self._processes and len(_polling_threads(self._processes[0].pid)) > MAX_GLOO_GROUPS:
            self.close()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []
