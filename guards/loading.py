"""What a guard's `load` function is given, and what it returns."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import SecretStr

from detector.base import Part
from guards.base import Guard


class Endpoint(Protocol):
    """A model server."""

    async def post(self, path: str, body: dict[str, Any]) -> Any:
        """The answer's JSON. Raises `GuardError`."""


class Resources(Protocol):
    @property
    def closing(self) -> AsyncExitStack:
        """Unwound when the guards are closed."""

    def connect(self, root: str, key: SecretStr | None) -> Endpoint: ...


@dataclass(frozen=True, slots=True)
class GuardModel:
    """The part of a guard that is slow to load, and so outlives any one bundle."""

    # Raises `GuardError`. For a model that may recover, so readiness waits for it.
    self_test: Callable[[], Awaitable[None]] | None = None
    # Makes the guard from what a bundle has calibrated for it, if anything.
    for_prompts: Callable[[Part | None], Guard] | None = None
    for_replies: Sequence[Guard] = ()
    scorer: object = None  # what calibration sets the thresholds of
