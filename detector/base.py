"""What the proxy, `replay` and `evaluate` need of a stream detector."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from detector.states import Bools, Ints, States

Observations = NDArray[Any]  # [prompts, size], in a float type of the detector's choosing
Reason = Literal["unseen", "known", "repeated", "campaign", "operator"]


@dataclass(frozen=True, slots=True)
class Part:
    """Something fitted, as a bundle stores it."""

    meta: dict[str, Any]
    arrays: dict[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Alarm:
    reason: Reason
    nearest: str  # the known source that explains the window best
    margin: float  # evidence less the threshold
    evidence: list[float]  # over the window, oldest first
    threshold: float
    # Opaque to all but `Detector.belongs`: where the alarming prompts lie.
    cluster: list[float] = field(default_factory=list)
    # The few known sources that explain the window best, and how well, from 0 to 1.
    sources: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Reading:
    """A detector's view of one window."""

    evidence: float
    threshold: float
    alarm: Alarm | None = None
    unfamiliar: bool = False  # fits no known source but shows no harm: for review, never refused
    suspect: bool = False  # the newest prompt counts as evidence towards an alarm


class Campaigns(Protocol):
    """Watches many callers at once for one new, harmful cluster."""

    @property
    def span(self) -> int: ...

    def admits(self, observation: Observations) -> bool:
        """Whether a prompt enters the shared windows. Few do, which keeps the watch cheap."""

    def decide(self, window: Observations) -> Alarm | None: ...


class Detector(Protocol):
    """Holds no stream state: a decision is a pure function of the window."""

    @property
    def layers(self) -> tuple[int, ...]: ...

    @property
    def span(self) -> int:
        """How many of a stream's newest observations a decision depends on."""

    @property
    def campaigns(self) -> Campaigns | None: ...

    def observe(self, states: States) -> Observations:
        """What a window keeps of each prompt: [prompts, size]."""

    def decide(self, window: Observations) -> Reading:
        """Judge the newest of up to `span` observations, oldest first."""

    def scan(self, observations: Observations, streams: Ints) -> Bools:
        """Whether `decide` alarms at each step of many streams, given as [streams, steps] rows."""

    def sources(self, window: Observations) -> dict[str, float]:
        """As `Alarm.sources`, best first, for an alarm that something else raised."""

    def harmful(self, observations: Observations) -> Bools:
        """Which prompts show harm by themselves. `strict` refuses these."""

    def belongs(self, observations: Observations, cluster: list[float]) -> Bools:
        """Which prompts lie in an alarm's cluster."""

    def pack(self) -> Part: ...
