import pytest
from typer.testing import CliRunner

from persist3.cli.app import app
from tests.support.proxy import Proxy
from tests.support.upstream import Upstream


@pytest.fixture(scope="package")
def server(tmp_path_factory, invented_bundle):
    """Not the proxy of the other tests, since these switch its model off and change its bundle."""
    folder = tmp_path_factory.mktemp("admin")
    with Upstream() as upstream, Proxy(folder, invented_bundle, upstream) as proxy:
        yield proxy


@pytest.fixture
def command(server):
    """Runs `persist3` in this process, and returns what it printed."""

    def run(*arguments):
        words = list(map(str, arguments))
        result = CliRunner().invoke(app, words, env=server.env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run
