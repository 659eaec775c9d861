"""Fixtures for every test. Most use the invented model; `standin_bundle` is of the real one."""

import os

# Before NumPy and torch load: test processes that each take every core slow one another down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.redis"]


@pytest.fixture(scope="session", autouse=True)
def _own_ports(worker_id):
    """Each test process takes every other run of 64 ports, or every third, and so on."""
    from persist3 import launch

    count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    own = int(worker_id.removeprefix("gw")) if count > 1 else 0
    launch.PORTS = {port for port in range(2**16) if port // 64 % count == own}


@pytest.fixture(scope="session")
def invented_bundle(tmp_path_factory):
    from tests.support.invented import make_bundle

    path = tmp_path_factory.mktemp("bundle") / "invented.bundle"
    make_bundle().save(path)
    return path


@pytest.fixture(scope="session")
def standin_bundle(tmp_path_factory):
    from tests.support.small_model import make_bundle

    path = tmp_path_factory.mktemp("bundle") / "standins.bundle"
    make_bundle().save(path)
    return path


@pytest.fixture(scope="session")
def _shared(tmp_path_factory, invented_bundle):
    from tests.support.proxy import Proxy
    from tests.support.upstream import Upstream

    folder = tmp_path_factory.mktemp("proxy")
    with Upstream() as upstream, Proxy(folder, invented_bundle, upstream).traced() as proxy:
        yield proxy, upstream


@pytest.fixture
def upstream(_shared):
    """The scripted server behind `proxy`, with a fresh script."""
    _shared[1].reset()
    return _shared[1]


@pytest.fixture
def proxy(_shared, upstream):
    """One proxy with default settings for all tests, so use keys or user ids of your own."""
    return _shared[0]
