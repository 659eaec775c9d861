"""Whatever goes wrong on the way to pooled states, the generating server stops its work."""

import asyncio
import base64
from types import SimpleNamespace as Bag

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from detector.states import Taps
from service.backends import open_backend
from service.dialects import COMPLETIONS, parse_call
from service.errors import UnavailableError
from service.settings import Limits, load_settings

CALL = parse_call(COMPLETIONS, b'{"model": "m",  "prompt": "Hi"}', Limits())


def embeddings(*rows):
    encoded = (base64.b64encode(np.array(row, "<f4").tobytes()).decode() for row in rows)
    return {"data": [{"index": n, "embedding": text} for n, text in enumerate(encoded)]}


@pytest.fixture
async def rig():
    rig = Bag(generating=asyncio.Event(), stopped=asyncio.Event(), seen={})
    rig.pooled = 200, embeddings([1, 2])

    async def handle(request):
        rig.seen[request.path] = request.headers.get("authorization"), await request.read()
        if request.path.endswith("/render"):
            await rig.generating.wait()
            return web.json_response([{"token_ids": [5, 6], "cache_salt": "salt"}])
        if request.path == "/v1/embeddings" and rig.pooled:
            return web.json_response(rig.pooled[1], status=rig.pooled[0])
        rig.generating.set()
        try:
            return await asyncio.Event().wait()
        finally:
            if request.path == COMPLETIONS.path:
                rig.stopped.set()

    def start(deadline=30):
        url = str(server.make_url(""))
        settings = load_settings(
            upstream=url, pooling_url=url, upstream_key="ours", deadlines={"states": deadline}
        )
        rig.backend = open_backend(settings, "pooling")
        return rig.backend.open(CALL, [(b"authorization", b"Bearer theirs")], Taps((1,)), "id")

    rig.start = start
    app = web.Application()
    app.router.add_post("/{path:.*}", handle)
    async with TestServer(app) as server:
        yield rig
        await rig.backend.close()


async def test_states_come_while_the_reply_is_being_written_and_a_refusal_stops_it(rig):
    exchange = await rig.start()
    assert exchange.states.pick([1]).tolist() == [[[1, 2]]]
    assert rig.seen["/v1/completions"] == ("Bearer theirs", CALL.raw)
    assert rig.seen["/v1/completions/render"] == ("Bearer theirs", CALL.raw)
    key, body = rig.seen["/v1/embeddings"]
    assert key == "Bearer ours"
    assert b'"input":[[5,6]],"cache_salt":"salt"' in body
    exchange.reply.close()
    exchange.reply.close()
    await asyncio.wait_for(rig.stopped.wait(), 10)


@pytest.mark.parametrize(
    ("pooled", "reason"),
    [
        ((500, {}), "HTTP 500"),
        ((404, {}), "--runner pooling"),
        ((200, {"data": [{}]}), "unknown form"),
        ((200, embeddings([1, np.nan])), "finite"),
        ((200, embeddings([1, 2], [3, 4])), "finite"),
        (None, "No hidden states came"),
    ],
)
async def test_a_fault_of_the_pooling_server_fails_the_request(rig, pooled, reason):
    rig.pooled = pooled
    with pytest.raises(UnavailableError, match=reason):
        await rig.start(30 if pooled else 0.5)
    await asyncio.wait_for(rig.stopped.wait(), 10)


async def test_a_client_that_leaves_stops_generation(rig):
    rig.pooled = None
    opening = asyncio.create_task(rig.start())
    await rig.generating.wait()
    opening.cancel()
    await asyncio.wait_for(rig.stopped.wait(), 10)
