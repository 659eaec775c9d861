"""A stand-in for vLLM with the add-on: no model, made-up states, and the real wire form.

A prompt says what it wants. `<<attack_2>>` draws states from that source, `<<honest_0/7>>` always
gets the same ones (from a cache, so that timing the proxy does not time this), and
`<<200 chunks 10 ms>>` shapes the reply. Every route answers in the chat form.
"""

import argparse
import asyncio
import re
import struct
import time
import zlib
from functools import cache, lru_cache
from typing import Any

import numpy as np
import orjson
import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from detector.states import States
from service.backends.frames import FORMAT, MEDIA_TYPE

MODEL = "stand-in"
CHUNKS = 200
_LATENT = 32
_SOURCE = re.compile(rb"<<([a-z_0-9]+)(?:/(\d+))?>>")
_SHAPE = re.compile(rb"<<(\d+) chunks (\d+) ms>>")
_STREAM = re.compile(rb'"stream": ?true')


class Upstream:
    def __init__(self, depth: int, width: int) -> None:
        self._depth, self._width = depth, width
        random = np.random.default_rng(0)
        self._basis = random.standard_normal((_LATENT, width), np.float32)
        self._noise = random.standard_normal(8 * depth * width, np.float32)
        self._kept_states = lru_cache(1024)(self._states)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "GET":
            await JSONResponse(self._describe(scope["path"]))(scope, receive, send)
            return
        body = await Request(scope, receive).body()
        streamed = _STREAM.search(body)
        kind = "text/event-stream" if streamed else "application/json"
        layers = dict(scope["headers"]).get(b"x-persist3-layers")
        headers = [(b"content-type", (MEDIA_TYPE if layers else kind).encode())]

        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        shape = _SHAPE.search(body)
        chunks, pause = (int(shape[1]), int(shape[2]) / 1000) if shape else (CHUNKS, 0)
        own = [("content-type", kind)]
        if not streamed:
            own.append(("content-length", str(len(_whole_reply(chunks)))))
        if not layers:
            headers = [(name.encode(), value.encode()) for name, value in own]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        # In the add-on's writes: vLLM sends a stream's head before the prefill, and a whole
        # reply's after the generation.
        states = self._states_for(body, layers) if layers else b""
        head = _frame({"status": 200, "headers": own}) if layers else b""
        if not streamed:
            if layers:
                await write(states)
            await write(head + _whole_reply(chunks), more=False)
            return
        if layers:
            await write(states + head)
        await write(_event({"role": "assistant", "content": ""}))
        for _ in range(chunks):
            if pause:
                await asyncio.sleep(pause)
            # The time of sending, from which the client works out each chunk's delay.
            await write(_event({"content": f" t{time.monotonic_ns()}"}))
        await write(_event({}, "stop"))
        await write(b"data: [DONE]\n\n", more=False)

    def _describe(self, path: str) -> dict[str, Any]:
        if path == "/v1/models":
            return {"object": "list", "data": [{"id": MODEL, "object": "model", "root": MODEL}]}
        size = {"depth": self._depth, "width": self._width, "dtype": "bfloat16"}
        return {"format": FORMAT, "addon_version": "0", "vllm_version": "0", "model": MODEL, **size}

    def _states_for(self, body: bytes, layers: bytes) -> bytes:
        marker = _SOURCE.search(body)
        if marker and marker[2]:
            return self._kept_states(marker[1], int(marker[2]), layers)
        return self._states(marker[1] if marker else b"honest_0", zlib.crc32(body), layers)

    def _states(self, source: bytes, seed: int, header: bytes) -> bytes:
        """Each source is a cloud in a few dimensions. Attacks also share one direction."""
        point = np.random.default_rng(zlib.crc32(source)).standard_normal(_LATENT, np.float32)
        point[0] = 0 if source.startswith(b"honest") else 12
        random = np.random.default_rng([seed, zlib.crc32(source)])
        point += random.standard_normal(_LATENT, np.float32)
        course = point + random.standard_normal((self._depth, _LATENT), np.float32)
        start = random.integers(len(self._noise) - self._depth * self._width)
        noise = self._noise[start : start + self._depth * self._width].reshape(self._depth, -1)
        layers = [int(layer) for layer in header.split(b",")]
        chosen = np.array(layers) - 1
        values = (course[chosen] @ self._basis + noise[chosen])[None]
        form = {"layers": layers, "width": self._width, "dtype": "bfloat16", "prompt_tokens": [1]}
        return _frame({"format": FORMAT, **form}, States.from_floats(layers, values).bits.tobytes())


def _frame(description: dict[str, Any], data: bytes = b"") -> bytes:
    text = orjson.dumps(description)
    return struct.pack("<II", len(text), len(data)) + text + data


def _reply(kind: str, choice: dict[str, Any], **more: Any) -> bytes:
    head = {"id": "chatcmpl-1", "object": kind, "created": 1, "model": MODEL}
    return orjson.dumps({**head, "choices": [{"index": 0, **choice}], **more})


def _event(delta: dict[str, str], finish: str | None = None) -> bytes:
    choice = {"delta": delta, "logprobs": None, "finish_reason": finish}
    return b"data: " + _reply("chat.completion.chunk", choice) + b"\n\n"


@cache
def _whole_reply(words: int) -> bytes:
    choice = {"message": {"role": "assistant", "content": " word" * words}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": words, "total_tokens": 100 + words}
    return _reply("chat.completion", choice, usage=usage)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("port", "depth", "width"):
        parser.add_argument(name, type=int)
    given = parser.parse_args()
    uvicorn.run(
        Upstream(given.depth, given.width),
        host="127.0.0.1",
        port=given.port,
        lifespan="off",
        log_level="warning",
        timeout_keep_alive=600,
    )
