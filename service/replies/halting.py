"""Follows the reply head over every choice of a reply, and says how much of it is clear."""

import logging
import math
from time import perf_counter

from guards.base import Finding, GuardError, Verdict
from guards.conversation import Stretch
from guards.replies.harm import ReplyHarm, Tracker
from guards.runner import ActiveGuard
from service.backends.base import Written
from service.dialects.base import Call

log = logging.getLogger(__name__)


class Halting:
    """A token's mark is the number of the first event that could hold it.

    Parsers of tool calls and reasoning keep text back, so any later event could hold it too.
    """

    def __init__(self, active: ActiveGuard, guard: ReplyHarm, call: Call) -> None:
        self.found: tuple[int, str] | None = None  # the prompt's place, and its reply so far
        self.failed = False
        self.blocks = active.blocks
        self._active, self._guard = active, guard
        self._conversations = call.conversations
        self._open: dict[int, tuple[int, Tracker]] = {}  # by choice, each with its prompt's place
        self._heard = False
        self._highest = -math.inf
        self._stretch: Stretch | None = None
        self._seconds = 0.0

    @property
    def verdict(self) -> Verdict:
        name, threshold = self._guard.name, self._guard.threshold
        if self.failed:
            return Verdict(name, "failed", None, self._seconds)
        if self._highest == -math.inf:  # it was shorter than a stretch
            return self._active.verdict(None)
        finding = Finding(self._highest, self.found is not None, threshold, name, self._stretch)
        return self._active.verdict(finding, self._seconds)

    @property
    def held_from(self) -> int | None:
        first = None
        for _, tracker in self._open.values():
            if (mark := tracker.held_from) is not None and (first is None or mark < first):
                first = mark
        return first

    def hear(self, written: Written, mark: int) -> None:
        if self.found or self.failed:
            return
        started, self._heard = perf_counter(), True
        if written.choice not in self._open:
            self._open[written.choice] = written.prompt, Tracker(self._guard.threshold)
        try:
            scores = written.scores[:, self._guard.column].tolist() if len(written.scores) else ()
            self._open[written.choice][1].feed(written.tokens, scores, mark)
            self._note(written.choice, written.ended)
        except (GuardError, IndexError) as error:
            self._fail(error)
        self._seconds += perf_counter() - started

    def end(self) -> None:
        """The whole body has come."""
        try:
            if not self._heard:
                raise GuardError("it heard of no token")
            for choice in [*self._open]:
                if not self.found:
                    self._note(choice, ended=True)
        except GuardError as error:
            self._fail(error)

    def _note(self, choice: int, ended: bool) -> None:
        prompt, tracker = self._open[choice]
        if ended and not tracker.offence:
            tracker.end()
        self._highest = max(self._highest, tracker.highest)
        if tracker.offence:
            self.found = prompt, tracker.text
            self._stretch = Stretch(len(self._conversations[prompt].texts()), *tracker.offence)
        elif ended:
            del self._open[choice]

    def _fail(self, error: Exception) -> None:
        log.warning("The guard %s failed: %s", self._guard.name, error)
        self.failed = True
        self._open.clear()
