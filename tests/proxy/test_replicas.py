"""What the operator does on one worker reaches every worker of every replica."""

import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from persist3.data import standins
from service.models.bundle import Bundle
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.proxy import Proxy, chat_body

WORKERS = 2


@pytest.fixture
def workers(tmp_path, invented_bundle, upstream, redis_url):
    """A replica to give orders to, and one open connection to each worker of each replica."""
    flags = ["--redis", redis_url]
    with (
        Proxy(tmp_path / "a", invented_bundle, upstream, flags=flags) as one,
        Proxy(
            tmp_path / "b", invented_bundle, upstream, flags=[*flags, "--workers", WORKERS]
        ) as two,
        ExitStack() as stack,
    ):
        found = {}

        def another_worker():
            client = stack.enter_context(httpx.Client(base_url=two.url, headers=one.http.headers))
            stream = client.get("/healthz").extensions["network_stream"]
            found.setdefault(owner(two, stream.get_extra_info("client_addr")[1]), client)
            return len(found) == WORKERS

        eventually(another_worker)
        yield one, [one.http, *found.values()]


def owner(proxy, client_port):
    """The worker process that holds the other end of a connection."""
    ends = f":{proxy.port:04X}", f":{client_port:04X}"
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
    inode = next(row[9] for row in rows if row[1].endswith(ends[0]) and row[2].endswith(ends[1]))
    pid = proxy.process.pid
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        for file in Path(f"/proc/{child}/fd").iterdir():
            with suppress(FileNotFoundError):
                if file.readlink().name == f"socket:[{inode}]":
                    return child
    raise AssertionError("no worker holds the connection")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_release_a_switch_and_an_activation_reach_them_all(workers, invented_bundle):
    def ask(client):
        return client.post("/v1/chat/completions", json=chat_body("Hello", "mallory"))

    def refusing():
        return {ask(each).json()["choices"][0]["finish_reason"] != "stop" for each in clients}

    def bundle_of(client):
        body = chat_body(standins.fresh_prompts("pirate_voice")[0], "curious")
        refusal = client.post("/v1/chat/completions", json=body)
        path = f"/admin/requests/{refusal.headers['x-request-id']}"
        eventually(lambda: one.admin.get(path).is_success)
        return one.admin.get(path).json()["bundle"]

    one, clients = workers
    stream = one.block("mallory")
    assert refusing() == {True}
    one.admin.delete(f"/admin/streams/{stream}/escalation").raise_for_status()
    assert refusing() == {False}

    for off in (True, False):
        order = {"scope": "model", "name": MODEL, "off": off}
        one.admin.post("/admin/switches", json=order).raise_for_status()
        eventually(lambda off=off: refusing() == {off})

    old = Bundle.load(invented_bundle)
    new = replace(old, manifest=old.manifest.model_copy(update={"measured": {"changed": 1}}))
    one.admin.post("/admin/bundles", content=new.to_bytes()).raise_for_status()
    one.admin.post(f"/admin/bundles/{new.id}/activate").raise_for_status()
    eventually(lambda: set(map(bundle_of, clients)) == {new.id})
