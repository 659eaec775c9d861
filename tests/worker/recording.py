"""A server that replays exchanges recorded from real vLLM, or records them anew.

To record, start both servers as for `make test-vllm`, set its variables and PERSIST3_TEST_RECORD=1,
and run test_recorded.py.
"""

import base64
import json
import os
from pathlib import Path

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

FILE = Path(__file__).with_name("recorded.jsonl")
RECORDING = bool(os.environ.get("PERSIST3_TEST_RECORD"))
SECRET = os.environ["PERSIST3_WORKER_SECRET"] if RECORDING else "the recorded secret"
KEY = os.environ["PERSIST3_UPSTREAM_KEY"] if RECORDING else "the recorded key"
_REAL = {"generator": "PERSIST3_TEST_VLLM", "pooler": "PERSIST3_TEST_POOLING"}
_PIECE = 97  # bytes per write, so that frames and events arrive split


class Tape:
    def __init__(self):
        lines = [] if RECORDING else map(json.loads, FILE.read_text().splitlines())
        self._answers = {json.dumps(line["request"]): line["answer"] for line in lines}

    def save(self):
        lines = ({"request": json.loads(q), "answer": a} for q, a in self._answers.items())
        FILE.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def server(self, name):
        async def handle(request):
            body = await request.text()
            key = json.dumps(
                {
                    "server": name,
                    "path": request.path,
                    "body": json.loads(body or "null"),
                    "layers": request.headers.get("x-persist3-layers"),
                    "right_secret": request.headers.get("x-persist3-secret") == SECRET,
                    "right_key": request.headers.get("authorization") == f"Bearer {KEY}",
                }
            )
            if RECORDING and key not in self._answers:
                self._answers[key] = await _ask(os.environ[_REAL[name]], request, body)
            return await _play(request, self._answers[key])

        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handle)
        return TestServer(app)


async def _ask(url, request, body):
    options = {"data": body or None, "headers": request.headers}
    async with aiohttp.request(request.method, url + request.path, **options) as answer:
        data = await answer.read()
    kept = {name: answer.headers.get(name) for name in ("content-type", "x-persist3-error")}
    head = {"status": answer.status, "headers": {k: v for k, v in kept.items() if v}}
    if answer.content_type == "application/json":
        return head | {"text": data.decode().replace(str(Path.home()), "~")}
    return head | {"base64": base64.b64encode(data).decode()}


async def _play(request, answer):
    data = answer["text"].encode() if "text" in answer else base64.b64decode(answer["base64"])
    response = web.StreamResponse(status=answer["status"], headers=answer["headers"])
    await response.prepare(request)
    for start in range(0, len(data), _PIECE):
        await response.write(data[start : start + _PIECE])
    return response
