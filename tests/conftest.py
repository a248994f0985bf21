import os
import warnings
from pathlib import Path

import pytest

from tests.shards import Shard

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--shard", help="I/N: this is the I-th of N processes that share the selected tests")
    parser.addoption("--claims", help="the empty folder in which the shards note the tests that they take")


def pytest_configure(config):
    """The processes that tests start inherit the path."""
    startup = str(Path(__file__).with_name("startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), startup]))
    # The process that only starts xdist's workers would keep them waiting while it imports TorchRec.
    if not config.getoption("numprocesses", None):
        # Importing TorchRec gives dozens of warnings, which pytest would print here one by one.
        with warnings.catch_warnings(record=True):
            config.pluginmanager.import_plugin("tests.fixtures")
    if shard := config.getoption("shard"):
        number, count = map(int, shard.split("/"))
        config.pluginmanager.register(Shard(number, count, config.getoption("claims")))
