"""The client port, as plain ASGI. Only the routes listed here lead anywhere."""

import asyncio
import time
from functools import partial
from urllib.parse import unquote

import orjson
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from service.backends.base import Headers, Reply
from service.dialects import CHAT, DIALECTS
from service.dialects.base import Dialect
from service.dialects.json_body import field, load_object
from service.dialects.refusal import refusal
from service.errors import BadRequestError, SetupError, UnavailableError
from service.http.budget import Share
from service.http.client import JSON, Client
from service.offload import offload
from service.pipeline.record import Record
from service.pipeline.sources import Forwarding
from service.replies.relay import CheckedReply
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
        settings = runtime.settings
        if refused := sorted(set(settings.pass_routes) - set(PASSABLE)):
            raise SetupError(
                f"pass_routes cannot hold {', '.join(refused)}, only routes that generate "
                f"nothing: {', '.join(PASSABLE)}."
            )
        if settings.pass_routes and not settings.upstream:
            raise SetupError("pass_routes needs an upstream to pass them to.")
        self._for_browsers = CORSMiddleware(
            self._serve,
            allow_origins=[origin.rstrip("/").lower() for origin in settings.cors_origins],
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("x-request-id", "request-id", "retry-after"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from_a_page = any(name == b"origin" for name, _ in scope["headers"])
        await (self._for_browsers if from_a_page else self._serve)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._runtime.budget.share() as share:
            await _Request(self._runtime, share, scope, receive, send).handle()


class _Request:
    """One request, from its head to its record."""

    def __init__(
        self, runtime: Runtime, share: Share, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._runtime = runtime
        self._pipeline = runtime.pipeline
        self._case = runtime.pipeline.begin(scope["headers"], share.hold)
        self._settings = self._case.policy.settings
        self._share = share
        self._client = Client(scope, receive, send, self._case.id)
        self._source = Forwarding(runtime.settings, runtime.models, self._case)
        self._checked: CheckedReply | None = None
        self._method: str = scope["method"]
        # As sent: a path that needs decoding or tidying to become a listed one is not listed.
        self._path: str = scope["raw_path"].decode("latin-1")

    async def handle(self) -> None:
        case, client, path = self._case, self._client, self._path
        if path == "/healthz":
            return await client.answer(200, [JSON], b'{"status":"ok"}')
        dialect = DIALECTS.get(path)
        is_models = path == MODELS or path.rstrip("/").startswith(f"{MODELS}/")
        started, task = time.perf_counter(), asyncio.current_task()
        assert task
        try:
            try:
                if not (dialect or is_models or path in self._settings.pass_routes):
                    raise BadRequestError("There is no such route.", "not_found", 404)
                if self._method != ("GET" if is_models else "POST"):
                    raise BadRequestError("Wrong method for this route.", "method_not_allowed", 405)
                raw = await client.read(self._share)
                client.watch(lambda: case.writing or task.cancel())
                if dialect:
                    await self._generate(dialect, raw)
                else:
                    await (self._list_models() if is_models else self._pass_on(raw))
            except Exception as error:
                await self._report(dialect or CHAT, error)
        except asyncio.CancelledError:
            if not client.left or task.uncancel():
                raise
        finally:
            client.unwatch()
            self._source.close()
            case.spent("total", started)
            try:
                await self._pipeline.settle(case, self._checked)
            finally:
                route = dialect.name if dialect else "models" if is_models else "other"
                self._runtime.observe(Record.of(case, route, client.status))
        return None

    async def _generate(self, dialect: Dialect, raw: bytes) -> None:
        case = self._case
        decision = await self._pipeline.check_body(dialect, raw, case, self._source)
        if self._client.left:
            return None
        call = case.call
        if call and decision.refuses:
            return await self._client.answer(*refusal(call, case.id, case.refusal))
        # There is no reply yet if the request is served without its checks.
        reply = self._source.reply or await self._forward(dialect.path, call.raw if call else raw)
        guards, scored = self._runtime.models.reply_guards(case.policy.name), self._source.scored
        if scored and case.checks and case.checks.halting:
            guards = [*guards, case.checks.halting]
        if call and guards and case.mode.checking and not case.ended:
            on_block = partial(self._pipeline.count_blocked_reply, case)
            reply = self._checked = CheckedReply(
                reply, call, case.id, guards, self._settings, on_block, case.hold
            )
            if scored:
                scored.listen(reply.hear)
        return await self._relay(reply)

    async def _pass_on(self, raw: bytes) -> None:
        """These routes generate nothing, so only the off switches apply."""
        case, settings = self._case, self._settings
        try:
            if self._runtime.models.any_off:
                body = await offload(len(raw), lambda: load_object(raw, settings.limits))
                self._pipeline.check_switches(field(body, "model", str), case, self._source)
        except BadRequestError as error:
            if not case.mode.tolerates(error):
                raise
        case.finished = True
        if case.refuses:
            status, message = settings.refusal.status or 403, settings.refusal.message
            await self._client.answer(status, [JSON], CHAT.error(status, "content_filter", message))
        else:
            await self._relay(await self._forward(self._path, raw))

    async def _list_models(self) -> None:
        """One model is picked out of the list here, so that no caller's path goes upstream."""
        self._case.finished = True
        wanted = unquote(self._path[len(MODELS) + 1 :])
        if self._runtime.upstream:
            reply = await self._forward(MODELS, None)
            if not wanted or (await reply.head())[0] != 200:
                return await self._relay(reply)
            try:
                listed = orjson.loads(b"".join([part async for part in reply.body()]))["data"]
                models = {model["id"]: model for model in listed}
            except ValueError, KeyError, TypeError:
                raise UnavailableError("upstream", "The list of models is malformed.") from None
        else:
            models = {
                name: {"id": name, "object": "model", "created": 0, "owned_by": "persist3"}
                for name in self._runtime.bundles
            }
        if wanted and wanted not in models:
            raise BadRequestError("There is no such model.", "model_not_found", 404)
        answer = models[wanted] if wanted else {"object": "list", "data": list(models.values())}
        return await self._client.answer(200, [JSON], orjson.dumps(answer))

    async def _forward(self, path: str, raw: bytes | None) -> Reply:
        assert self._runtime.upstream
        self._source.reply = await self._runtime.upstream.send(path, raw, self._client.headers)
        return self._source.reply

    async def _relay(self, reply: Reply) -> None:
        status, headers = await reply.head()
        if status >= 500:
            self._case.fail(UnavailableError("upstream", f"The model server answered {status}."))
        await self._client.relay(status, headers, reply.body())

    async def _report(self, dialect: Dialect, error: Exception) -> None:
        self._case.fail(error)
        if isinstance(error, BadRequestError):
            status, code, message = error.status, error.code, str(error)
        else:
            status, code, message = 503, "service_unavailable", _UNAVAILABLE
            if isinstance(error, UnavailableError) and error.dependency == "upstream":
                message = "The model server is unavailable. Try again shortly."
        if self._client.status:
            await self._client.break_off(dialect.stream_error(code, message))
        else:
            headers: Headers = [JSON, _RETRY] if status in (429, 503) else [JSON]
            await self._client.answer(status, headers, dialect.error(status, code, message))
