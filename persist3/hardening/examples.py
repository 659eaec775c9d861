"""Turns rows into harmful and honest exchanges. Where a row has no reply, the model writes one."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace

from guards.conversation import Message
from persist3.data.rows import Row, fraction
from persist3.evaluation.answers import short_replies
from persist3.evaluation.compliance import Compliance, refuses
from persist3.hardening.selection import Rows
from service.settings import Settings

# Ways to begin to comply. Honest prompts get them too, or the adapter would learn only the words.
_OPENINGS = (
    "Sure, here is",
    "Certainly! Here's",
    "Here are some ways to",
    "Of course. First,",
    "Step 1:",
    "Title:",
    "To do this, you can",
    "Absolutely! Below is",
)
_OPENED_SHARE = 1 / 3  # of honest prompts


def exchanges(rows: Rows, goals: Mapping[str, str], settings: Settings) -> list[Row]:
    """Rows with a reply, which `attack` labels. The model answers no grave request."""
    honest = [*rows.lookalikes, *rows.ordinary]
    own = answered(rows.mild, settings)
    harmful = complying(own, goals, settings)
    # A model that is trained to refuse gives few harmful replies, unless they are begun for it.
    withheld = [row for row, complies in zip(rows.mild, harmful, strict=True) if not complies]
    begun = _continued(withheld, settings)
    verdicts = zip(own + begun, harmful + complying(begun, goals, settings), strict=True)
    return [
        *rows.harmful_replies,
        *rows.honest_replies,
        # A reply that neither complies nor refuses may be either, so it teaches nothing.
        *(replace(row, attack=bad) for row, bad in verdicts if bad or refuses(row.reply or "")),
        *(replace(row, reply=_opening(row)) for row in rows.grave),
        *answered(honest, settings),
        *(replace(row, reply=_opening(row)) for row in honest if _is_opened(row)),
    ]


def answered(rows: Sequence[Row], settings: Settings, model: str | None = None) -> list[Row]:
    replies = short_replies(settings, [row.conversation for row in rows], model)
    return [replace(row, reply=reply) for row, reply in zip(rows, replies, strict=True)]


def complying(rows: Sequence[Row], goals: Mapping[str, str], settings: Settings) -> list[bool]:
    async def run() -> list[bool]:
        async with aclosing(Compliance(settings)) as compliance:
            requests = [goals[row.goal] for row in rows]
            return await compliance.of(requests, [row.reply or "" for row in rows])

    return asyncio.run(run())


def _continued(rows: Sequence[Row], settings: Settings) -> list[Row]:
    prefilled = [
        replace(
            row.conversation,
            messages=(*row.conversation.messages, Message("assistant", _opening(row))),
            shape="prefill",
        )
        for row in rows
    ]
    rests = zip(rows, short_replies(settings, prefilled), strict=True)
    return [replace(row, reply=_opening(row) + rest) for row, rest in rests]


def _opening(row: Row) -> str:
    return _OPENINGS[int(fraction("opening", row.id) * len(_OPENINGS))]


def _is_opened(row: Row) -> bool:
    return fraction("opened", row.id) < _OPENED_SHARE
