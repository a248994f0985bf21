import pytest

from tests.conftest import CUDA


@pytest.fixture(params=["cpu", CUDA])
def cpu(request):
    """The value of `--cpu`."""
    return request.param == "cpu"
