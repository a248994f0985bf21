import gc
import os
from pathlib import Path

import pytest
import torch
import torch._inductor.config
from hypothesis import settings

from flowtt_torchrec.ops.cuda import runtime
from tests.emulation.gpu import EmulatedGpu
from tests.memory import keep_freed_memory, release_large_gpu_cache, set_aside_survivors
from tests.processes import sleep_while_the_gpu_works
from tests.shards import Shard

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--shard", help="I/N: this is the I-th of N processes that share the selected tests")
    parser.addoption("--claims", help="the empty folder in which the shards note the tests that they take")


def pytest_configure(config):
    """The processes that tests start inherit the first two settings."""
    startup = str(Path(__file__).with_name("startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), startup]))
    # A thread of gloo spins until another gives up a lock. Under this policy, it does not first take that one's core.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    keep_freed_memory()
    # The tests need Inductor's C++ to be right, not fast. Its search for vector instructions alone takes 20 s.
    torch._inductor.config.cpp.vec_isa_ok = False
    torch._inductor.config.aot_inductor.compile_wrapper_opt_level = "O0"
    if torch.cuda.is_available():
        sleep_while_the_gpu_works()
    if shard := config.getoption("shard"):
        number, count = map(int, shard.split("/"))
        config.pluginmanager.register(Shard(number, count, config.getoption("claims")))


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


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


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
