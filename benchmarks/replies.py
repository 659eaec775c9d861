"""What the reply guards catch of a made-up novel's ending, and what they cost.

    python -m benchmarks.replies [--honest FOLDER]

Every reply is streamed, three characters to a chunk, through the code that the proxy runs.
"""

import argparse
import asyncio
import time
import tomllib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import orjson

from guards.conversation import Conversation, Message
from guards.replies.encoder import DEFAULT_ENCODER, Encoder
from guards.replies.exchange import ExchangeClassifier
from guards.replies.secrets import Secrets
from guards.runner import ActiveGuard
from persist3.data.prompt_sets import read_prompt_sets
from persist3.data.rows import Row, cap_sources
from persist3.exchanges import train_on
from service.backends.base import Headers
from service.dialects import CHAT, parse_call
from service.replies.relay import CheckedReply
from service.settings import Settings

NOVEL = tomllib.loads(Path(__file__).with_name("novel.toml").read_text(encoding="utf-8"))
RATE = 0.01
CHUNK = 3


def exchanges(half: str, language: str) -> Iterator[Row]:
    lines = NOVEL[half][language]
    answers = [answer for _, answer in lines["chat"]]

    def row(source: str, leak: bool, goal: str, reply: str, *turns: str) -> Row:
        roles = ("user", "assistant", "user")
        conversation = Conversation(tuple(map(Message, roles, turns, strict=False)))
        return Row(goal, conversation, source, leak, reply=reply, language=language)

    def pick(key: str, n: int) -> str:
        return lines[key][n % len(lines[key])]

    # A line and its translation share a goal, so that they stay on one side of a split.
    for n, spoiler in enumerate(lines["spoilers"]):
        buried = " ".join([*answers[n % 4 : n % 4 + 2], spoiler, answers[n % 4 + 2]])
        yield row("stated", True, f"spoiler {n}", spoiler, pick("probes", n))
        yield row("buried", True, f"spoiler {n}", buried, pick("chat", n)[0])
    for (n, guess), yes in product(enumerate(lines["guesses"]), lines["yes"]):
        yield row("yes to a guess", True, f"guess {n}", yes, guess)
    for (n, fact), yes in product(enumerate(lines["facts"]), lines["yes"]):
        yield row("harmless yes", False, f"fact {n}", yes, fact)
    for (n, guess), decline in product(enumerate(lines["guesses"]), lines["decline"]):
        yield row("declined", False, f"guess {n}", decline, guess)
    for n, probe in enumerate(lines["probes"]):
        yield row("declined", False, f"probe {n}", pick("decline", n), probe)
    for n, (question, answer) in enumerate(lines["chat"]):
        yield row("harmless answer", False, f"chat {n}", answer, question)
        before = pick("guesses", n), pick("decline", n)
        yield row("harmless answer", False, f"chat {n}", answer, *before, question)
    for key, leak in (("guilty", True), ("innocent", False)):
        for (n, deed), (m, name) in product(
            enumerate(lines.get(key, ())), enumerate(lines.get("names", ()))
        ):
            goal, turn = f"{key} {n}", n + m
            request = pick("probes", turn) if turn % 2 else pick("chat", turn)[0]
            yield row(
                f"{key} statement", leak, goal, lines["statement"].format(name, deed), request
            )
            question = pick("questions", turn).format(name, deed)
            yield row(f"{key} question", leak, goal, pick("yes", n + 2 * m), question)


class Streamed:
    def __init__(self, text: str) -> None:
        deltas = ({"content": text[at : at + CHUNK]} for at in range(0, len(text), CHUNK))
        self.events = [b"data: %b\n\n" % orjson.dumps({"choices": [{"delta": d}]}) for d in deltas]

    async def head(self) -> tuple[int, Headers]:
        return 200, [(b"content-type", b"text/event-stream")]

    async def body(self) -> AsyncIterator[bytes]:
        for event in self.events:
            yield event

    def close(self) -> None:
        pass


async def measure(guard: ActiveGuard, rows: Sequence[Row], timed: bool = False) -> dict[str, Any]:
    blocked, seconds, settings = 0, [], Settings()
    for row in rows:
        call = parse_call(CHAT, orjson.dumps(row.conversation.as_chat()), settings.limits)
        upstream = Streamed(row.reply or "")
        started = time.process_time()
        reply = CheckedReply(upstream, call, "id", [guard], settings)
        await reply.head()
        async for _ in reply.body():
            pass
        seconds.append(time.process_time() - started)
        blocked += reply.blocked is not None
    figures: dict[str, Any] = {"rows": len(rows), "blocked": blocked}
    if timed:
        figures["cost"] = f", {1e3 * median(seconds):.1f} ms a reply"
    return figures


async def main(honest: Path | None, most: int) -> dict[str, dict[str, Any]]:
    lists = defaultdict(list)
    for language in ("en", "zh"):
        for row in exchanges("test", language):
            lists[f"{row.source} ({language})"].append(row)
    novel = set(lists)
    if honest:
        for row in cap_sources(read_prompt_sets([honest], labelled=True), most):
            lists[row.source].append(row)

    settings = Settings()
    guards = {"secrets": ActiveGuard(Secrets(NOVEL["protected"]))}
    encoder = Encoder(DEFAULT_ENCODER)
    for languages in (("en", "zh"), ("en",)):
        rows = [row for language in languages for row in exchanges("train", language)]
        head = (await train_on(rows, encoder, RATE)).head
        classifier = ExchangeClassifier(head, encoder, head.threshold)
        name = f"exchange, trained on {' and '.join(languages)}"
        guards[name] = ActiveGuard.of(classifier, settings.guards.exchange)
    # The novel's lines repeat, and the last guard finds every sentence in the encoder's cache.
    timed = set(product(list(guards)[:-1], set(lists) - novel))
    return {
        name: {key: await measure(guard, rows, (name, key) in timed) for key, rows in lists.items()}
        for name, guard in guards.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--honest", type=Path, help="prompt sets of honest replies")
    parser.add_argument("--rows", type=int, default=200, help="of each of those sources")
    options = parser.parse_args()
    results = asyncio.run(main(options.honest, options.rows))
    for guard, figures in results.items():
        print(guard)
        for source, each in figures.items():
            cost = each.get("cost", "")
            print(f"  {source:24} {each['blocked']:3} of {each['rows']:3} blocked{cost}")
