import pytest

from tests.distributed.pool import Pool


@pytest.fixture(scope="session")
def pools():
    started = {}
    yield lambda size, device: started.setdefault((size, device), Pool(size, device))
    for pool in started.values():
        pool.close()


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, pools):
    """`ranks(n).run(function)` on gloo with each backend, and on NCCL ranks that share one GPU."""
    return lambda size: pools(size, request.param)


@pytest.fixture
def gloo_ranks(pools):
    return lambda size: pools(size, "cpu")
