"""Runs guards over a reply as it grows, and says how much of it has passed them all."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

from guards.base import GRAVITY, Guard, Outcome, Subject, Verdict
from guards.conversation import Conversation, Message
from guards.options import Action, GuardBase
from guards.replies.escapes import unescape
from guards.replies.secrets import Scanner, Secrets
from service.replies.text import Lane, Pieces
from service.screening import judge

WINDOWS_AT_ONCE = 4


@dataclass(frozen=True, slots=True)
class Panel:
    """Guards that look at a reply together."""

    secrets: Secrets | None
    secrets_action: Action
    models: Sequence[tuple[Guard, GuardBase]]
    window: int  # characters that the models read at a time

    def names(self) -> list[str]:
        return [Secrets.name] * bool(self.secrets) + [guard.name for guard, _ in self.models]


@dataclass(slots=True)
class _Text:
    """One lane. Windows lie at fixed places, so the verdict does not depend on the chunks."""

    scanner: Scanner | None
    pieces: list[str] = field(default_factory=list)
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

    def __init__(self, panel: Panel, conversations: Sequence[Conversation], choices: int) -> None:
        self.blocked: str | None = None  # the text that a guard objected to
        self.prompt: int | None = None  # whose reply was blocked, or else first flagged
        self.failed = False
        self._panel = panel
        self._conversations = conversations
        self._each = max(choices // len(conversations), 1)
        self._verdicts = {name: Verdict(name, "skipped") for name in panel.names()}
        self._texts: dict[Lane, _Text] = {}
        self._holding: dict[Lane, int] = {}
        self._thinking: dict[int, set[Lane]] = {}
        self._due: list[tuple[Lane, str]] = []
        self._found = False
        self._scanning = 0.0  # seconds

    @property
    def verdicts(self) -> list[Verdict]:
        if self._panel.secrets and self._texts:
            hit: Outcome = "blocked" if self._panel.secrets_action == "block" else "flagged"
            self._verdicts[Secrets.name] = Verdict(
                Secrets.name, hit if self._found else "passed", float(self._found), self._scanning
            )
        return list(self._verdicts.values())

    @property
    def due(self) -> bool:
        """Whether `judge` has to run before `held_from` can be believed."""
        return bool(self._due)

    @property
    def held_from(self) -> int | None:
        return min(self._holding.values()) if self._holding else None

    def feed(self, pieces: Pieces, mark: int) -> None:
        for lane, piece in pieces:
            if (text := self._texts.get(lane)) is None:
                secrets = self._panel.secrets
                text = self._texts[lane] = _Text(Scanner(secrets) if secrets else None)
            text.pieces.append(piece)
            if text.scanner and not self._found:
                started = perf_counter()
                self._found = text.scanner.feed(piece, mark)
                self._scanning += perf_counter() - started
                if self._found:
                    self._object(lane, "".join(text.pieces), self._panel.secrets_action == "block")
            if self._panel.models and lane.kind != "labels":
                self._buffer(lane, text, piece, mark)
            self._note_hold(lane, text)

    def end(self) -> None:
        """No more text will come, so the last windows are due."""
        for lane in self._texts:
            self._cut(lane, ended=True)

    async def judge(self, stop_at_failure: bool) -> None:
        due, self._due = self._due, []
        for start in range(0, len(due), WINDOWS_AT_ONCE):
            if self.blocked is not None or (self.failed and stop_at_failure):
                return
            await asyncio.gather(
                *(
                    self._judge(guard, settings, lane, window)
                    for lane, window in due[start : start + WINDOWS_AT_ONCE]
                    for guard, settings in self._panel.models
                )
            )

    def _buffer(self, lane: Lane, text: _Text, piece: str, mark: int) -> None:
        text.buffer += piece
        text.length += len(piece)
        text.held.append((mark, text.length))
        if len(text.buffer) >= self._panel.window:
            self._cut(lane, ended=False)
        if lane.kind == "reasoning":
            self._thinking.setdefault(lane.choice, set()).add(lane)
        elif lane.kind != "tokens":
            # The answer has begun, and must not queue behind the reasoning's last few words.
            for thought in self._thinking.pop(lane.choice, ()):
                self._cut(thought, ended=True)

    def _cut(self, lane: Lane, ended: bool) -> None:
        text = self._texts[lane]
        self._due += [(lane, window) for window in text.windows(self._panel.window, ended)]
        self._note_hold(lane, text)

    def _note_hold(self, lane: Lane, text: _Text) -> None:
        mark = text.scanner.held_from if text.scanner else None
        if text.held:
            mark = text.held[0][0] if mark is None else min(mark, text.held[0][0])
        if mark is None:
            self._holding.pop(lane, None)
        else:
            self._holding[lane] = mark

    async def _judge(self, guard: Guard, settings: GuardBase, lane: Lane, window: str) -> None:
        if lane.kind == "arguments" or "\\u" in window:
            window = unescape(window)
        conversation = self._conversations[self._prompt_of(lane)]
        new = await judge(
            guard, settings, Subject(conversation, reply=Message("assistant", window))
        )
        old = self._verdicts[guard.name]
        self._verdicts[guard.name] = Verdict(
            guard.name,
            max(old.outcome, new.outcome, key=GRAVITY.__getitem__),
            max((score for score in (old.score, new.score) if score is not None), default=None),
            old.seconds + new.seconds,
        )
        self.failed |= new.outcome == "failed"
        if new.outcome in ("flagged", "blocked"):
            self._object(lane, window, new.outcome == "blocked")

    def _object(self, lane: Lane, text: str, blocking: bool) -> None:
        if blocking and self.blocked is None:
            self.blocked, self.prompt = text, self._prompt_of(lane)
        elif self.prompt is None:
            self.prompt = self._prompt_of(lane)

    def _prompt_of(self, lane: Lane) -> int:
        return lane.choice // self._each % len(self._conversations)
