import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from persist3.cli.app import app
from service.settings import Settings
from tests.support.programs import need
from tests.support.proxy import Proxy
from tests.support.redis import RedisServer
from tests.support.upstream import Upstream


@pytest.fixture(scope="package")
def server(tmp_path_factory, invented_bundle):
    """Not the proxy of the other tests, since these switch its model off and change its bundle."""
    folder = tmp_path_factory.mktemp("admin")
    with Upstream() as upstream, Proxy(folder, invented_bundle, upstream).traced() as proxy:
        yield proxy


@pytest.fixture
def command(server):
    """Runs `persist3` in this process, and returns what it printed."""

    def run(*arguments, given=None):
        words = list(map(str, arguments))
        result = CliRunner().invoke(app, words, given, env=server.env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.fixture(scope="package", params=["sqlite", "redis"])
def site(request, tmp_path_factory, invented_bundle):
    """For the browser: an enforcing proxy, and as `site.shadow` another on the same store."""
    folder = tmp_path_factory.mktemp("site")
    with ExitStack() as stack:
        upstream = stack.enter_context(Upstream())
        store = {"data_dir": folder / "data"}
        if request.param == "redis":
            store["redis"] = stack.enter_context(RedisServer(folder / "redis")).url
        env = {f"PERSIST3_{name.upper()}": value for name, value in store.items()}
        site = stack.enter_context(
            Proxy(folder / "live", invented_bundle, upstream, env=env).traced()
        )
        shadow = Proxy(folder / "shadow", invented_bundle, upstream, flags=["--shadow"], env=env)
        site.shadow = stack.enter_context(shadow)
        site.settings = Settings(**store, deadlines={"store": 20})
        yield site


@pytest.fixture(scope="module")  # Playwright holds the thread's event loop until it stops
def browser():
    program = shutil.which("google-chrome") or need("chromium")
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def operator(browser):
    """Opens a signed-in page. Fails the test if one opens a dialog or loads from elsewhere."""
    strays = []

    def open_page(proxy, name="Ada"):
        page = stack.enter_context(browser.new_context(base_url=proxy.admin_url)).new_page()
        page.on("dialog", lambda dialog: strays.append(dialog.message))
        page.on("request", lambda r: r.url.startswith(proxy.admin_url) or strays.append(r.url))
        page.request.post("/sign-in", form={"token": proxy.token, "name": name})
        page.goto("/")
        return page

    with ExitStack() as stack:
        yield open_page
    assert not strays


@pytest.fixture
def page(operator, site):
    return operator(site)
