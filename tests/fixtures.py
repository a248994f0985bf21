"""The fixtures and settings of every process that runs tests."""

import gc

import pytest
import torch
import torch._inductor.config
from hypothesis import settings

from flowtt_torchrec.ops.cuda import runtime
from tests.conftest import CUDA
from tests.emulation.gpu import EmulatedGpu
from tests.overheads import (
    keep_freed_memory,
    release_large_gpu_cache,
    set_aside_survivors,
    skip_drawing_meta_weights,
    sleep_while_the_gpu_works,
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_configure():
    keep_freed_memory()
    skip_drawing_meta_weights()
    # The tests need Inductor's C++ to be right, not fast. Its search for vector instructions alone takes 20 s.
    torch._inductor.config.cpp.vec_isa_ok = False
    torch._inductor.config.aot_inductor.compile_wrapper_opt_level = "O0"
    if torch.cuda.is_available():
        sleep_while_the_gpu_works()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    set_aside_survivors()
    release_large_gpu_cache()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def freeze():
    """`gc.freeze`. The test's objects are let go afterwards."""
    yield gc.freeze
    gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture
def emulated(monkeypatch):
    """Sends CPU tensors through the CUDA sources."""
    gpu = EmulatedGpu()
    monkeypatch.setattr(runtime, "gpu_of", lambda device: gpu if device.type == "cpu" else None)
    return gpu


def device_named(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    return torch.device("cuda:0" if request.param == "cuda" else "cpu")


@pytest.fixture(params=["cpu", "emulated", CUDA])
def device(request):
    """Runs a test on each backend."""
    return device_named(request)


@pytest.fixture(params=["emulated", CUDA])
def kernel_device(request):
    """Runs a test through the kernels alone."""
    return device_named(request)
