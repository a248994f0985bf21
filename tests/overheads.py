"""Spares the processes that run many tests some needless costs, most of them in managing memory."""

import ctypes
import gc

import torch
from cuda.bindings import driver

from flowtt_torchrec.ops.cuda.compiler import checked

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
# Its kernels stay registered for as long as it lives.
_ATEN = torch.library.Library("aten", "IMPL")


def set_aside_survivors():
    """Hides all that is still in use from the garbage collector, and from the package's searches for optimizers.

    Imports alone leave a million objects, which both would otherwise visit again and again.
    """
    gc.collect()
    gc.freeze()


def sleep_while_the_gpu_works():
    """By default a process spins until its kernels are done. On a shared GPU that keeps a core from the others."""
    checked(driver.cuInit(0))
    checked(driver.cuDevicePrimaryCtxSetFlags(0, driver.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC))


def release_large_gpu_cache():
    """Gives back the GPU memory that PyTorch has kept after a large test, for other processes to use."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


def skip_drawing_meta_weights():
    """A weight on the meta device has no values. Yet PyTorch goes through the motions, for a millisecond a table."""
    _ATEN.impl("normal_", lambda tensor, *_, **__: tensor, "Meta", allow_override=True)


def keep_freed_memory():
    """Lets malloc reuse the memory of large tensors. Fresh memory costs a page fault for every 4 KiB."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
    mallopt(M_TRIM_THRESHOLD, 512 * 2**20)
