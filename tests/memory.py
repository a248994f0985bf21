"""Spares the processes that run many tests some costs of memory management, which grow as they go."""

import ctypes
import gc

import torch

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def set_aside_survivors():
    """Hides all that is still in use from the garbage collector, and from the package's searches for optimizers.

    Imports alone leave a million objects, which both would otherwise visit again and again.
    """
    gc.collect()
    gc.freeze()


def release_large_gpu_cache():
    """Other processes may share the GPU."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


def keep_freed_memory():
    """Lets malloc reuse the memory of large tensors. Fresh memory costs a page fault for every 4 KiB."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
    mallopt(M_TRIM_THRESHOLD, 512 * 2**20)
