import pytest

from tests.support.policies import CONFIG
from tests.support.programs import eventually
from tests.support.proxy import Proxy
from tests.support.upstream import Upstream

HASTY = """
cors_origins = ["https://chat.example/"]
[deadlines]
connect = 1
states = 1
silence = 1.5
client = 1
[limits]
requests = 50
body_bytes = 100_000
buffered_bytes = 250_000
"""


@pytest.fixture(scope="session")
def _hasty(tmp_path_factory, invented_bundle):
    folder = tmp_path_factory.mktemp("hasty")
    with (
        Upstream() as server,
        Proxy(folder, invented_bundle, server, config=HASTY).traced() as proxy,
    ):
        yield proxy, server


@pytest.fixture
def hasty(_hasty):
    """A proxy with short deadlines and low limits, and its upstream."""
    _hasty[1].reset()
    eventually(lambda: _hasty[0].chat("Hello").status_code == 200)
    _hasty[1].reset()
    return _hasty


@pytest.fixture(scope="session")
def company(tmp_path_factory, invented_bundle):
    """A proxy with several policies. Its upstream is `company.upstream`."""
    folder = tmp_path_factory.mktemp("company")
    with (
        Upstream() as server,
        Proxy(folder, invented_bundle, server, config=CONFIG).traced() as proxy,
    ):
        proxy.upstream = server
        yield proxy
