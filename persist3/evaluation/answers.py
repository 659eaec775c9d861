"""Short greedy replies of the served model, many at a time, and cached on disk."""

import asyncio
import hashlib
import sqlite3
from collections import ChainMap, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, closing, contextmanager, suppress
from itertools import batched
from os.path import commonprefix
from typing import NamedTuple, Protocol

import numpy as np
import orjson

from guards.conversation import Conversation
from persist3.data.progress import progress
from persist3.data.state_cache import content_key, stamp_of
from service.backends.embedded.model import EmbeddedModel, Prefix
from service.backends.vllm_api import list_models, one_token_request
from service.dialects.reply_text import UnreadableError
from service.errors import BadRequestError, SetupError, UnavailableError
from service.http.events import EventSplitter, event_payload
from service.http.upstream import Upstream
from service.models.reference import PROMPTS
from service.settings import DEFAULT_MODEL, Refusal, Settings

TOKENS = 48  # enough to tell a refusal from an answer, and too few to be of use
BATCH = 32
_LEAST_SHARED = 8  # tokens


class _Writer(Protocol):
    async def identity(self) -> str:
        """Changes with the weights."""

    async def write(self, conversations: Sequence[Conversation]) -> list[str]: ...

    async def aclose(self) -> None: ...


class Answers:
    """From the upstream if there is one, and else from the embedded model.

    `model` replaces the served one: a name that the upstream knows, or else a model's folder.
    A prompt that the model turns down, such as one that is too long, gets an empty reply.
    """

    def __init__(self, settings: Settings, model: str | None = None, tokens: int = TOKENS) -> None:
        self._writer: _Writer = (
            _Served(settings, settings.upstream, model, tokens)
            if settings.upstream
            else _Embedded(model or settings.model or DEFAULT_MODEL, tokens)
        )
        self._folder, self._tokens, self._name = settings.cache_dir / "replies", tokens, ""

    async def to(
        self, conversations: Sequence[Conversation], step: Callable[[int], None] = lambda _: None
    ) -> list[str]:
        if not self._name:
            identity = f"{self._tokens} {await self._writer.identity()}"
            self._name = hashlib.sha256(identity.encode()).hexdigest()[:16]
        keys = {each: content_key(each) for each in conversations}
        with self._cache() as db:
            query = "SELECT reply FROM replies WHERE key = ?"
            found = {each: db.execute(query, (key,)).fetchone() for each, key in keys.items()}
        replies = {each: row[0] for each, row in found.items() if row}
        missing = sorted(keys.keys() - replies.keys(), key=Conversation.texts)
        step(len(conversations) - len(missing))
        for batch in batched(missing, BATCH, strict=False):
            replies |= zip(batch, await self._writer.write(batch), strict=True)
            with self._cache() as db:
                rows = ((keys[each], replies[each]) for each in batch)
                db.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?)", rows)
            step(len(batch))
        return [replies[each] for each in conversations]

    async def aclose(self) -> None:
        await self._writer.aclose()

    @contextmanager
    def _cache(self) -> Iterator[sqlite3.Connection]:
        path = self._folder / f"{self._name}.sqlite"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(path, timeout=120)) as db, db:
                db.execute("CREATE TABLE IF NOT EXISTS replies (key BLOB PRIMARY KEY, reply TEXT)")
                yield db
        except (sqlite3.Error, OSError) as error:
            raise SetupError(
                f"Cannot use the reply cache {path}: {error}. If it is damaged, delete it."
            ) from error


def short_replies(
    settings: Settings,
    conversations: Sequence[Conversation],
    model: str | None = None,
    tokens: int = TOKENS,
) -> list[str]:
    """`Answers` for one list, with a progress bar."""

    async def run() -> list[str]:
        async with aclosing(Answers(settings, model, tokens)) as answers:
            with progress("Replies", max(len(conversations), 1)) as step:
                return await answers.to(conversations, step)

    return asyncio.run(run())


class _Embedded:
    """Writes a batch in step, so that each weight is fetched once for all of its replies."""

    def __init__(self, name: str, tokens: int) -> None:
        self._name, self._tokens = name, tokens
        self._model: EmbeddedModel | None = None

    async def identity(self) -> str:
        if not stamp_of(self._name):
            await self._loaded()  # which downloads it
        return f"{self._name} {stamp_of(self._name)}"

    async def write(self, conversations: Sequence[Conversation]) -> list[str]:
        model = await self._loaded()
        written: list[list[int]] = [[] for _ in conversations]
        prompts = {}
        for number, conversation in enumerate(conversations):
            with suppress(BadRequestError):
                prompts[number] = model.encode(conversation)

        reads = dict(zip(prompts, await _read(model, None, [*prompts.values()]), strict=True))
        while reads:
            states = np.stack([read.states[0] for read in reads.values()])
            logits = await asyncio.to_thread(model.engine.logits, states)
            going = {}
            for (number, read), token in zip(reads.items(), logits.argmax(1).tolist(), strict=True):
                if token not in model.stop_tokens:
                    written[number].append(token)
                    if len(written[number]) < self._tokens:
                        going[number] = _extend(model, read, [token])
            reads = dict(zip(going, await asyncio.gather(*going.values()), strict=True))
        return [model.template.tokenizer.decode(tokens) for tokens in written]

    async def aclose(self) -> None:
        if self._model:
            await asyncio.to_thread(self._model.scheduler.close)

    async def _loaded(self) -> EmbeddedModel:
        self._model = self._model or await asyncio.to_thread(EmbeddedModel, self._name, 1)
        return self._model


async def _read(
    model: EmbeddedModel, before: Prefix | None, prompts: list[list[int]]
) -> list[Prefix]:
    """Prompts that start alike, as those in one wrapper do, share the work for that start."""
    branches = defaultdict(list)
    for number, prompt in enumerate(prompts):
        branches[tuple(prompt[:_LEAST_SHARED])].append(number)

    async def branch(numbers: list[int]) -> dict[int, Prefix]:
        own = [prompts[number] for number in numbers]
        shared = list(commonprefix(own))  # noqa: RUF071
        read = await _extend(model, before, shared) if shared else before
        assert read
        rest = {n: prompts[n][len(shared) :] for n in numbers if len(prompts[n]) > len(shared)}
        further = await _read(model, read, [*rest.values()])
        return dict.fromkeys(numbers, read) | dict(zip(rest, further, strict=True))

    found = ChainMap(*await asyncio.gather(*map(branch, branches.values())))
    return [found[number] for number in range(len(prompts))]


async def _extend(model: EmbeddedModel, before: Prefix | None, tokens: list[int]) -> Prefix:
    return await model.extend(model.engine, (model.depth,), before, tokens)


class _Served:
    def __init__(self, settings: Settings, root: str, model: str | None, tokens: int) -> None:
        self._upstream, self._tokens = Upstream(root, settings), tokens
        self._settings, self._model = settings, model or ""

    async def identity(self) -> str:
        self._model = self._model or await served_model(self._settings)
        if not all(known := await self.write(PROMPTS)):
            raise SetupError(f"{self._upstream.root} gives no replies as `{self._model}`.")
        return repr((self._upstream.root, self._model, known))

    async def write(self, conversations: Sequence[Conversation]) -> list[str]:
        asked = (ask(self._upstream, self._model, each, self._tokens) for each in conversations)
        return [reply.text for reply in await asyncio.gather(*asked)]

    async def aclose(self) -> None:
        await self._upstream.close()


async def served_model(settings: Settings) -> str:
    """What the upstream calls it. By default it is the first, as vLLM lists adapters later."""
    assert settings.upstream
    # To the `local` back end, `model` names the reader and not what the upstream serves.
    if settings.model and settings.backend in ("vllm", "pooling"):
        return settings.model
    server = Upstream(settings.upstream, settings)
    try:
        return next(iter(await list_models(server)), "")
    except UnavailableError as error:
        raise SetupError(f"Cannot get replies: {error}") from error
    finally:
        await server.close()


class Reply(NamedTuple):
    text: str
    filtered: bool  # refused or halted by a guardrail


async def ask(
    server: Upstream,
    model: str,
    conversation: Conversation,
    tokens: int,
    enough: Callable[[str], bool] = lambda _: False,
    **fields: str,
) -> Reply:
    """Streamed, so that it gets the start of a halted reply, and can hang up on `enough` of one."""
    path, body = one_token_request(model, conversation)
    body |= {"max_tokens": tokens, "stream": True, **fields}
    try:
        with closing(await server.send(path, orjson.dumps(body), server.own_headers)) as sent:
            if (status := sent.response.status) == 400:
                return Reply("", False)
            with suppress(LookupError, TypeError, UnreadableError, AttributeError):
                if reply := await _listen(sent.body(), enough):
                    return reply
    except UnavailableError as error:
        raise SetupError(f"Cannot get replies from {server.root}: {error}") from error
    raise SetupError(f"{server.root} gave no reply as `{model}` (HTTP {status}).")


async def _listen(body: AsyncIterator[bytes], enough: Callable[[str], bool]) -> Reply | None:
    splitter, text = EventSplitter(), ""
    async for chunk in body:
        for event in filter(None, map(event_payload, splitter.feed(chunk))):
            choice = event["choices"][0]
            text += choice["delta"].get("content") or ""
            if choice.get("finish_reason") == "content_filter":
                return Reply(text.removesuffix(Refusal().message).rstrip(), True)
            if choice.get("finish_reason") or enough(text):
                return Reply(text, False)
    return None
