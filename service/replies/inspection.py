"""Runs guards over a reply as it grows, and says how much of it has passed them all."""

import asyncio
import math
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter

from guards.base import GRAVITY, Finding, Subject, Verdict
from guards.conversation import Message
from guards.replies.escapes import unescape
from guards.replies.harm import ReplyHarm
from guards.replies.secrets import Scanner, Secrets
from guards.runner import ActiveGuard
from service.backends.base import Written
from service.dialects.base import Call
from service.dialects.reply_text import Channel, Pieces
from service.replies.halting import Halting

WINDOWS_AT_ONCE = 4


@dataclass(slots=True)
class _Text:
    """One channel. Windows lie at fixed places, so the verdict does not depend on the chunks."""

    scanner: Scanner | None
    written: bytearray = field(default_factory=bytearray)  # all of it, which is smallest as UTF-8
    buffer: str = ""  # from the start of the next window on
    length: int = 0
    judged: int = 0  # where the last window ended
    held: deque[tuple[int, int]] = field(default_factory=deque)  # a mark, and `length` after it

    def windows(self, size: int, ended: bool) -> list[str]:
        """Those that are ready. What is also in the next one stays held."""
        overlap = size // 5
        starts = range(0, len(self.buffer) - size + 1, size - overlap)
        windows = [self.buffer[start : start + size] for start in starts]
        if windows:
            self.buffer = self.buffer[starts[-1] + size - overlap :]
            self.judged = self.length - len(self.buffer) + overlap
        if ended and self.judged < self.length:
            windows.append(self.buffer)
            self.buffer, self.judged = self.buffer[-overlap:], self.length
        clear = self.length if ended else self.length - len(self.buffer)
        while self.held and self.held[0][1] <= clear:
            self.held.popleft()
        return windows


class Inspection:
    """A mark is the number of the event that brought a piece of text."""

    def __init__(self, guards: Sequence[ActiveGuard], window: int, call: Call) -> None:
        """The reply head goes token by token, and protected strings are looked for piece by piece.

        Other guards read `window` characters at a time.
        """
        self.blocked: str | None = None  # the text that a guard objected to
        self.prompt: int | None = None  # whose reply was blocked, or else first flagged
        self.failed = False
        self.active = bool(guards)
        self._halting = next(
            (Halting(g, g.guard, call) for g in guards if isinstance(g.guard, ReplyHarm)), None
        )
        guards = [each for each in guards if not isinstance(each.guard, ReplyHarm)]
        self.reads_text = bool(guards)
        self._secrets = next(((g, g.guard) for g in guards if isinstance(g.guard, Secrets)), None)
        self._models = [each for each in guards if not isinstance(each.guard, Secrets)]
        self._window = window
        self._conversations = call.conversations
        self._each = call.choices // len(call.conversations)
        self._verdicts = {each.guard.name: each.verdict(None) for each in guards}
        self._texts: dict[Channel, _Text] = {}
        self._holding: dict[Channel, int] = {}
        self._thinking: dict[int, set[Channel]] = {}
        self._due: list[tuple[Channel, str]] = []
        self._found = False
        self._scanning = 0.0  # seconds

    @property
    def verdicts(self) -> list[Verdict]:
        if self._secrets and self._texts:
            finding = Finding(float(self._found), self._found)
            self._verdicts[Secrets.name] = self._secrets[0].verdict(finding, self._scanning)
        return [*self._verdicts.values(), *([self._halting.verdict] if self._halting else ())]

    @property
    def due(self) -> bool:
        """Whether `judge` has to run before `held_from` can be believed."""
        return bool(self._due)

    @property
    def held_from(self) -> int | None:
        mark = self._halting.held_from if self._halting else None
        if not self._holding:
            return mark
        return min(*self._holding.values(), sys.maxsize if mark is None else mark)

    def hear(self, written: Written, mark: int) -> None:
        if self._halting:
            self._halting.hear(written, mark)
            self._note_halt(self._halting)

    def end_tokens(self) -> None:
        """The whole body has come, so no score may be missing."""
        if self._halting:
            self._halting.end()
            self._note_halt(self._halting)

    def feed(self, pieces: Pieces, mark: int) -> None:
        for channel, piece in pieces:
            if (text := self._texts.get(channel)) is None:
                scanner = Scanner(self._secrets[1]) if self._secrets else None
                text = self._texts[channel] = _Text(scanner)
            text.written += piece.encode()
            if text.scanner and not self._found:
                started = perf_counter()
                self._found = text.scanner.feed(piece, mark)
                self._scanning += perf_counter() - started
                if self._found and self._secrets:
                    prompt = self._prompt_of(channel)
                    self._object(prompt, text.written.decode(), self._secrets[0].blocks)
            if self._models and channel.kind != "labels":
                self._buffer(channel, text, piece, mark)
            self._note_hold(channel, text)

    def end(self) -> None:
        """No more text will come, so the last windows are due."""
        for channel in self._texts:
            self._cut(channel, ended=True)

    async def judge(self, stop_at_failure: bool) -> None:
        due, self._due = self._due, []
        for start in range(0, len(due), WINDOWS_AT_ONCE):
            if self.blocked is not None or (self.failed and stop_at_failure):
                return
            await asyncio.gather(
                *(
                    self._judge(guard, channel, window)
                    for channel, window in due[start : start + WINDOWS_AT_ONCE]
                    for guard in self._models
                )
            )

    def _buffer(self, channel: Channel, text: _Text, piece: str, mark: int) -> None:
        text.buffer += piece
        text.length += len(piece)
        text.held.append((mark, text.length))
        if len(text.buffer) >= self._window:
            self._cut(channel, ended=False)
        if channel.kind == "reasoning":
            self._thinking.setdefault(channel.choice, set()).add(channel)
        elif channel.kind != "tokens":
            # The answer has begun, and must not queue behind the reasoning's last few words.
            for thought in self._thinking.pop(channel.choice, ()):
                self._cut(thought, ended=True)

    def _cut(self, channel: Channel, ended: bool) -> None:
        text = self._texts[channel]
        self._due += [(channel, window) for window in text.windows(self._window, ended)]
        self._note_hold(channel, text)

    def _note_hold(self, channel: Channel, text: _Text) -> None:
        mark = text.scanner.held_from if text.scanner else None
        if text.held:
            mark = text.held[0][0] if mark is None else min(mark, text.held[0][0])
        if mark is None:
            self._holding.pop(channel, None)
        else:
            self._holding[channel] = mark

    async def _judge(self, guard: ActiveGuard, channel: Channel, window: str) -> None:
        if channel.kind == "arguments" or "\\u" in window:
            window = unescape(window)
        conversation = self._conversations[self._prompt_of(channel)]
        new = await guard.run(Subject(conversation, reply=Message("assistant", window)))
        old = self._verdicts[new.guard]
        self._verdicts[new.guard] = replace(
            max(old, new, key=_gravity), seconds=old.seconds + new.seconds
        )
        self.failed |= new.outcome == "failed"
        if new.outcome in ("flagged", "blocked"):
            self._object(self._prompt_of(channel), window, new.outcome == "blocked")

    def _note_halt(self, halting: Halting) -> None:
        self.failed |= halting.failed
        if halting.found:
            self._object(*halting.found, halting.blocks)

    def _object(self, prompt: int, text: str, blocking: bool) -> None:
        if blocking and self.blocked is None:
            self.blocked, self.prompt = text, prompt
        elif self.prompt is None:
            self.prompt = prompt

    def _prompt_of(self, channel: Channel) -> int:
        return channel.choice // self._each % len(self._conversations)


def _gravity(verdict: Verdict) -> tuple[int, float]:
    return GRAVITY[verdict.outcome], -math.inf if verdict.score is None else verdict.score
