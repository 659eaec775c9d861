"""Turns away at once what cannot be read within its deadline.

These are errors of the caller's, so that `fail_open` never serves a prompt unread because it was
padded, or sent amid a flood.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from service.errors import BadRequestError


@dataclass(eq=False, slots=True)
class Ticket:
    remaining: int  # the cost of what a request has yet to hand to the scheduler

    def spend(self, cost: int) -> int:
        """Returns what remained before."""
        before = max(self.remaining, cost)
        self.remaining = before - cost
        return before


class Admission:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._tickets: set[Ticket] = set()

    @contextmanager
    def admit(self, cost: int, most: float) -> Iterator[Ticket]:
        """`most` is the cost that one worker gets through within the deadline."""
        if cost > most:
            raise BadRequestError(
                "The prompt has more new text than the guardrail can read within its deadline, "
                f"which is about {int(most):,} tokens. Send less at a time, or ask the operator "
                "to raise `deadlines.states`.",
                "prompt_too_long",
                413,
            )
        # Shorter reads go first, so only they stand in the way.
        ahead = sum(other.remaining for other in self._tickets if other.remaining <= cost)
        if cost + ahead / self._workers > most:
            raise overloaded()
        self._tickets.add(ticket := Ticket(cost))
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)


def overloaded() -> BadRequestError:
    return BadRequestError(
        "The guardrail has too much to read before this prompt's deadline. Try again shortly.",
        "overloaded",
        429,
    )
