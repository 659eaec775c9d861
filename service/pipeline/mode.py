"""What shadow mode and failing open mean. Nothing else on a request's path reads those settings."""

from dataclasses import dataclass
from typing import Literal

from guards.runner import ActiveGuard
from service.errors import UnavailableError
from service.settings import Settings


@dataclass(frozen=True, slots=True)
class Mode:
    # False in shadow mode, which decides and records as usual, but refuses and changes nothing.
    enforcing: bool
    lenient: bool  # the other checks decide when one cannot run
    checking: bool = True  # False under a policy that is off
    obeys_switches: bool = True

    @classmethod
    def of(cls, settings: Settings) -> Mode:
        return cls(
            not settings.shadow,
            settings.shadow or settings.fail_open,
            obeys_switches=not settings.shadow,
        )

    @property
    def shadow(self) -> bool:
        return self.checking and not self.enforcing

    @property
    def name(self) -> Literal["enforce", "shadow", "off"]:
        return "enforce" if self.enforcing else "shadow" if self.checking else "off"

    def tolerates(self, error: Exception) -> bool:
        """Whether the request goes on all the same. Shadow mode fails none on our account."""
        return not self.enforcing or (self.lenient and isinstance(error, UnavailableError))

    def holds_reply(self, guard: ActiveGuard) -> bool:
        return self.enforcing and guard.blocks


ENFORCING = Mode(enforcing=True, lenient=False)
