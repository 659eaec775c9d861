"""The client port, as plain ASGI. Only the routes listed here lead anywhere."""

import asyncio
import time
from urllib.parse import unquote

import orjson
from starlette.types import Receive, Scope, Send

from service.backends.base import Headers, Reply
from service.dialects import CHAT, DIALECTS, parse_call, stream_error
from service.dialects.base import Dialect
from service.errors import BadRequestError, SetupError, UnavailableError
from service.http.client import JSON, Budget, Client, overloaded
from service.offload import offload
from service.pipeline.gate import Gate
from service.pipeline.record import Record
from service.pipeline.refusal import refusal
from service.runtime import Runtime

MODELS = "/v1/models"
# The only routes that an operator can let through unchecked: none of them generates text.
PASSABLE = (
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/score", "/v1/score"),
    *("/rerank", "/v1/rerank", "/v2/rerank", "/tokenize", "/detokenize"),
    "/v1/messages/count_tokens",
)
_RETRY = (b"retry-after", b"1")
_UNAVAILABLE = "The guardrail cannot check this request now. Try again shortly."


class Proxy:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._settings = settings = runtime.settings
        self._budget = Budget()
        if refused := sorted(set(settings.pass_routes) - set(PASSABLE)):
            raise SetupError(
                f"pass_routes cannot hold {', '.join(refused)}, only routes that generate "
                f"nothing: {', '.join(PASSABLE)}."
            )
        if settings.pass_routes and not settings.upstream:
            raise SetupError("pass_routes needs an upstream to pass them to.")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # As sent: a path that needs decoding or tidying to become a listed one is not listed.
        method, path = scope["method"], scope["raw_path"].decode("latin-1")
        dialect = DIALECTS.get(path)
        is_models = path == MODELS or path.rstrip("/").startswith(f"{MODELS}/")
        route = dialect.name if dialect else "models" if is_models else "other"
        record = Record.begin(route, self._settings.shadow)
        client = Client(scope, receive, send, record, self._settings)
        if path == "/healthz":
            return await client.answer(200, [JSON], b'{"status":"ok"}')

        started = time.perf_counter()
        record.traceparent = dict(client.headers).get(b"traceparent", b"").decode("latin-1")
        gate = Gate(self._runtime, record, client.headers)
        self._budget.requests += 1
        try:
            try:
                if self._budget.requests > self._settings.limits.requests:
                    raise overloaded()
                if not (dialect or is_models or path in self._settings.pass_routes):
                    raise BadRequestError("There is no such route.", "not_found", 404)
                if method != ("GET" if is_models else "POST"):
                    raise BadRequestError("Wrong method for this route.", "method_not_allowed", 405)
                raw = await client.read(self._budget)
                _cancel_on_leaving(client, gate)
                if dialect:
                    await self._generate(client, gate, record, dialect, raw)
                elif is_models:
                    await self._list_models(client, gate, record, path)
                else:
                    record.decision = "served"
                    await self._relay(client, record, await gate.forward(path, raw))
            except Exception as error:
                await _report(client, record, dialect or CHAT, error)
        except asyncio.CancelledError:
            if not client.left or _this_task().uncancel():
                raise
        finally:
            client.unwatch()
            gate.close()
            record.spent("total", started)
            try:
                await gate.settle()
            finally:
                self._budget.requests -= 1
                self._budget.bytes -= client.held
                self._runtime.observe(record)
        return None

    async def _generate(
        self, client: Client, gate: Gate, record: Record, dialect: Dialect, raw: bytes
    ) -> None:
        settings, call = self._settings, None
        try:
            started = time.perf_counter()
            call = await offload(len(raw), lambda: parse_call(dialect, raw, settings.limits))
            record.spent("parse", started)
            await gate.open(call)
        except Exception as error:
            if not (gate.tolerates(error) and self._runtime.upstream):
                raise
            record.fail(error)
            await gate.fail_open(dialect.path, raw, call)
        if client.left:
            return
        if gate.reply:
            await self._relay(client, record, gate.reply)
        elif call:
            await client.answer(*refusal(call, record.id, settings.refusal))

    async def _relay(self, client: Client, record: Record, reply: Reply) -> None:
        status, headers = await reply.head()
        if status >= 500:
            record.fail(UnavailableError("upstream", f"The model server answered {status}."))
        if dict(headers).get(b"content-type", b"").lower().startswith(b"text/event-stream"):
            await client.start(status, headers)
            await client.stream(reply.body())
        else:  # whole, so that a reply that is cut short can still become an error
            await client.answer(status, headers, b"".join([part async for part in reply.body()]))

    async def _list_models(self, client: Client, gate: Gate, record: Record, path: str) -> None:
        """One model is picked out of the list here, so that no caller's path goes upstream."""
        record.decision = "served"
        wanted = unquote(path[len(MODELS) + 1 :])
        if self._runtime.upstream:
            reply = await gate.forward(MODELS, None)
            if not wanted or (await reply.head())[0] != 200:
                return await self._relay(client, record, reply)
            try:
                listed = orjson.loads(b"".join([part async for part in reply.body()]))["data"]
                models = {model["id"]: model for model in listed}
            except (ValueError, KeyError, TypeError):
                raise UnavailableError("upstream", "The list of models is malformed.") from None
        else:
            models = {
                name: {"id": name, "object": "model", "created": 0, "owned_by": "persist3"}
                for name in self._runtime.served
            }
        if wanted and wanted not in models:
            raise BadRequestError("There is no such model.", "model_not_found", 404)
        answer = models[wanted] if wanted else {"object": "list", "data": list(models.values())}
        return await client.answer(200, [JSON], orjson.dumps(answer))


def _this_task() -> "asyncio.Task[object]":
    task = asyncio.current_task()
    assert task
    return task


def _cancel_on_leaving(client: Client, gate: Gate) -> None:
    task = _this_task()
    client.watch(lambda: gate.deciding or task.cancel())


async def _report(client: Client, record: Record, dialect: Dialect, error: Exception) -> None:
    record.fail(error)
    if isinstance(error, BadRequestError):
        status, code, message = error.status, error.code, str(error)
    else:
        status, code, message = 503, "service_unavailable", _UNAVAILABLE
        if isinstance(error, UnavailableError) and error.dependency == "upstream":
            message = "The model server is unavailable. Try again shortly."
    if client.answered:
        await client.end(stream_error(dialect, code, message))
    else:
        headers: Headers = [JSON, _RETRY] if status in (429, 503) else [JSON]
        await client.answer(status, headers, dialect.error(status, code, message))
