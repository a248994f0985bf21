import pytest

from tests.distributed.pool import Pool


@pytest.fixture(scope="package")
def started_pools():
    started = {}
    yield started
    for pool in started.values():
        pool.close()


@pytest.fixture(scope="module")
def pools(started_pools):
    yield lambda size, device: started_pools.setdefault((size, device), Pool(size, device))
    for pool in started_pools.values():
        pool.close_if_too_many_groups()


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, pools):
    """`ranks(n).run(function)` on gloo with each backend, and on NCCL ranks that share one GPU."""
    return lambda size: pools(size, request.param)


@pytest.fixture
def gloo_ranks(pools):
    return lambda size: pools(size, "cpu")
