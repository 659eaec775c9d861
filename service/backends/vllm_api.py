"""What both vLLM back ends need of vLLM's own API."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from detector.states import States
from guards.conversation import Conversation
from service.dialects import CHAT, COMPLETIONS
from service.errors import BadRequestError, SetupError, UnavailableError
from service.http.upstream import Upstream

READS_AT_ONCE = 16
_KEY_REFUSED = "The server at {} refuses our key. Set PERSIST3_UPSTREAM_KEY to its API key."


async def list_models(server: Upstream) -> dict[str, dict[str, Any]]:
    """The entries of /v1/models, by name."""
    status, answer = await server.json("/v1/models")
    if status in (401, 403):
        raise SetupError(_KEY_REFUSED.format(server.root))
    try:
        return {str(entry["id"]): entry for entry in answer["data"]}
    except KeyError, TypeError:
        raise UnavailableError(
            "upstream", f"{server.root}/v1/models gave no list of models (HTTP {status})."
        ) from None


async def find_model(server: Upstream, name: str | None) -> dict[str, Any]:
    models = await list_models(server)
    if name is None and len(models) == 1:
        (name,) = models
    if name not in models:
        advice = f"{name} is not among them." if name else "Choose one with --model."
        raise SetupError(f"The server at {server.root} has {', '.join(models)}. {advice}")
    return models[name]


def one_token_request(model: str, conversation: Conversation) -> tuple[str, dict[str, Any]]:
    """The path and body of the cheapest request that has this conversation as its prompt."""
    body: dict[str, Any] = {"model": model, "max_tokens": 1, "temperature": 0}
    if conversation.shape == "completion":
        return COMPLETIONS.path, body | {"prompt": conversation.messages[0].text}
    if conversation.shape == "prefill":
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    if conversation.tools:
        body["tool_choice"] = "none"  # the model still sees them, and vLLM needs no tool parser
    return CHAT.path, body | conversation.as_chat()


def turned_down(server: Upstream, status: int, answer: Any) -> Exception:
    """Why a request of our own failed. vLLM's words are left out: they can quote the prompt."""
    if status in (401, 403):
        return UnavailableError("upstream", _KEY_REFUSED.format(server.root))
    if status not in (400, 413, 422):
        return UnavailableError("upstream", f"The server at {server.root} answered HTTP {status}.")
    if "maximum context length" in str(answer):
        return BadRequestError(
            "The prompt is longer than the model's context.", "context_length_exceeded"
        )
    return BadRequestError(f"The model server turned the prompt down (HTTP {status}).")


async def read_each(
    read: Callable[[Conversation], Awaitable[States]], conversations: Sequence[Conversation]
) -> States:
    turns = asyncio.Semaphore(READS_AT_ONCE)

    async def in_turn(conversation: Conversation) -> States:
        async with turns:
            return await read(conversation)

    tasks = [asyncio.create_task(in_turn(conversation)) for conversation in conversations]
    try:
        rows = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    states = States(rows[0].layers, np.concatenate([row.bits[:] for row in rows]))
    return states if rows[0].tokens is None else states.with_tokens([r.tokens_of(0) for r in rows])


async def states_within[T](seconds: float, waiting: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(seconds):
            return await waiting
    except TimeoutError:
        raise UnavailableError("states", f"No hidden states came in {seconds:g} s.") from None
