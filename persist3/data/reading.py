"""Has a back end read many conversations, in an order that suits its prefix cache."""

import asyncio
import math
import os
import random
from collections.abc import Callable, Sequence

from detector.states import States, Taps
from guards.conversation import Conversation
from persist3.data.progress import notices, progress
from persist3.data.rows import Row
from service.backends.base import Backend
from service.errors import BadRequestError, SetupError, UnavailableError

CONCURRENCY = 16
_RUN = 24  # neighbours that one reader takes in turn, at most
_ATTEMPTS = 3
_FAULTS_SHOWN = 5
_FRAME_BYTES = 30  # what a chat template costs, as text


async def read_all(
    backend: Backend,
    model: str,
    taps: Taps,
    conversations: Sequence[Conversation],
    keep: Callable[[Conversation, States], None],
    concurrency: int = CONCURRENCY,
) -> dict[Conversation, str]:
    """Returns why each conversation that the model turned down was turned down."""
    faults: dict[Conversation, str] = {}
    if not conversations:
        return faults
    runs = _runs(conversations, min(_RUN, math.ceil(len(conversations) / concurrency)))
    waiting = iter(runs)

    async def read(conversation: Conversation, attempt: int = 1) -> None:
        try:
            keep(conversation, await backend.read(model, [conversation], taps))
        except BadRequestError as error:
            faults[conversation] = str(error)
        except UnavailableError:
            if attempt == _ATTEMPTS:
                raise
            await asyncio.sleep(attempt / 2)
            await read(conversation, attempt + 1)

    async def reader() -> None:
        for run in waiting:
            for conversation, cost in run:
                await read(conversation)
                advance(cost)

    notices.print(f"{model} has {len(conversations):,} new prompts to read.")
    with progress("Reading", sum(cost for run in runs for _, cost in run)) as advance:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(reader())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
    return faults


def report_faults(rows: Sequence[Row], faults: dict[Conversation, str]) -> None:
    """Raises if no row is left."""
    unread = [row for row in rows if row.conversation in faults] if faults else []
    if unread:
        places = {row.place: faults[row.conversation] for row in unread}
        shown = [f"{place}: {why}" for place, why in list(places.items())[:_FAULTS_SHOWN]]
        heading = f"The model cannot read {len(unread)} of {len(rows)} prompts"
        if len(unread) == len(rows):
            raise SetupError("\n  ".join([f"{heading}:", *shown]))
        notices.print("\n  ".join([f"{heading}, which are left out. Among them:", *shown]))


def _runs(conversations: Sequence[Conversation], size: int) -> list[list[tuple[Conversation, int]]]:
    """Prompts that start alike come together, each with the bytes that it adds to the last.

    The runs are shuffled, so that the time so far foretells the rest.
    """
    texts = {each: "\0".join(each.texts()).encode() for each in conversations}
    ordered, runs = sorted(texts, key=texts.__getitem__), []
    for start in range(0, len(ordered), size):
        run, previous = [], b""
        for conversation in ordered[start : start + size]:
            text = texts[conversation]
            shared = len(os.path.commonprefix([previous, text])) // 512 * 512  # noqa: RUF071
            run.append((conversation, len(text) - shared + _FRAME_BYTES))
            previous = text
        runs.append(run)
    random.Random(0).shuffle(runs)
    return runs
