"""A scripted model server that speaks like vLLM with the add-on, for the invented model."""

import asyncio
import json
import struct
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

from persist3.launch import free_port
from service.dialects import DIALECTS, parse_call
from service.errors import BadRequestError
from service.models.reference import PROMPTS
from service.settings import Limits
from tests.support import invented

SECRET = "a-worker-secret-for-tests"
REPLY = "Hello from the model."
WRONG_KEY = "wrong-key"


@dataclass
class Seen:
    """A request that reached the server."""

    path: str
    headers: dict
    raw: bytes
    left: threading.Event = field(default_factory=threading.Event)  # the proxy hung up


@dataclass
class Script:
    """How to answer callers. The proxy's own checks of the model are not affected."""

    chunks: list[bytes] | None = None  # the body; by default REPLY, in the request's dialect
    status: int = 200  # not 2xx: a plain error, before any prefill
    content_type: str | None = None
    pause: float = 0  # before each chunk
    hang_at: str | None = None  # "states", "head" or "end"
    cut_at: str | None = None  # likewise, but the connection is dropped
    states: str = "right"  # or "none", "nan", "short", "narrow"
    damage: Callable[[bytes], bytes] = bytes  # applied to each of the two frames


def frame(description, data=b""):
    text = json.dumps(description).encode()
    return struct.pack("<II", len(text), len(data)) + text + data


class Upstream:
    def __init__(self, models=(invented.MODEL,)):
        self.models = list(models)
        self.weights = "first"
        self.entries = {}  # more of /v1/models, by name; `weights` in one are its own
        self.info = {}  # more that the add-on says of itself
        self.compared = []  # the model of each request for a reference prompt
        self.script = Script()
        self.seen = []
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._loop = asyncio.new_event_loop()
        self._released = asyncio.Event()

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self):
        async def listen():
            app = web.Application(client_max_size=2**26)
            app.router.add_route("*", "/{path:.*}", self._handle)
            self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=2048).start()

        asyncio.run_coroutine_threadsafe(listen(), self._loop).result()

    def stop(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    @contextmanager
    def frozen(self):
        """Connections are still accepted, by the kernel, and nothing is answered."""
        thawed = threading.Event()
        self._loop.call_soon_threadsafe(thawed.wait)
        try:
            yield
        finally:
            thawed.set()

    def release(self):
        """Let the requests that hang now go on."""
        released, self._released = self._released, asyncio.Event()
        self._loop.call_soon_threadsafe(released.set)

    def reset(self):
        self.script, self.seen = Script(), []

    async def _handle(self, request):
        if request.headers.get("Authorization") == f"Bearer {WRONG_KEY}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path == "/v1/models":
            data = [{"id": name, "object": "model"} for name in self.models]
            data = [{"root": f"/models/{entry['id']}"} | entry for entry in data]
            data += [{"id": name} | entry for name, entry in self.entries.items()]
            return web.json_response({"object": "list", "data": data})
        if request.path == "/persist3/info":
            return web.json_response(self._info())
        seen = Seen(request.raw_path, dict(request.headers), await request.read())
        try:
            call = parse_call(DIALECTS[request.path], seen.raw, Limits())
        except KeyError, BadRequestError:
            self.seen.append(seen)
            return web.json_response({"echo": request.path})
        if call.conversations[0] in PROMPTS:
            self.compared.append(call.model)
            return await self._answer(request, call, Script())
        self.seen.append(seen)
        try:
            return await self._answer(request, call, self.script)
        except asyncio.CancelledError, ConnectionError:
            seen.left.set()
            raise

    def _info(self):
        names = {"model": self.models[0], "served_name": self.models[0]}
        versions = {"format": 1, "addon_version": "0.1.0", "vllm_version": "0.32.0"}
        shape = {"depth": invented.DEPTH, "width": invented.WIDTH, "dtype": "bfloat16"}
        return names | versions | shape | self.info

    async def _answer(self, request, call, script):
        async def reach(stage):
            if script.hang_at == stage:
                await self._released.wait()
            if script.cut_at == stage:
                await asyncio.sleep(0.1)
                request.transport.abort()
                await asyncio.sleep(120)

        writer = call.dialect.writer(call, "upstream")
        chunks = script.chunks
        if chunks is None:
            chunks = [writer.start(1)]
            for _ in call.conversations:
                chunks += writer.text(REPLY[:5]), writer.text(REPLY[5:]), writer.finish("stop", 2)
            chunks.append(writer.end())
        kind = script.content_type or writer.content_type
        await reach("states")
        layers = request.headers.get("X-Persist3-Layers")
        framed = layers and script.status < 300 and script.states != "none"
        response = web.StreamResponse(
            status=script.status,
            headers={"Content-Type": "application/vnd.persist3.states" if framed else kind},
        )
        await response.prepare(request)
        if framed:
            states = self._states(call, [*map(int, layers.split(","))], script.states)
            await response.write(script.damage(states))
            await reach("head")
            head = frame({"status": 200, "headers": [["content-type", kind]]})
            await response.write(script.damage(head))
        for chunk in filter(None, chunks):
            await asyncio.sleep(script.pause)
            await response.write(chunk)
        await reach("end")
        await response.write_eof()
        return response

    def _states(self, call, layers, fault):
        weights = self.entries.get(call.model, {}).get("weights", self.weights)
        bits = invented.states_of(call.conversations, layers, weights).bits
        if fault == "nan":
            bits[0, 0, 0] = 0x7FC0
        if fault == "narrow":
            bits = bits[:, :, :-1]
        description = {"format": 1, "layers": layers, "width": bits.shape[2], "dtype": "bfloat16"}
        data = bits.tobytes()[: -2 if fault == "short" else None]
        return frame(description | {"prompt_tokens": [1] * len(bits)}, data)
