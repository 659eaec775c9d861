"""What shadow mode and failing open mean. Nothing else on a request's path reads those settings."""

from dataclasses import dataclass

from guards.runner import ActiveGuard
from service.errors import UnavailableError
from service.settings import Settings


@dataclass(frozen=True, slots=True)
class Mode:
    # False in shadow mode, which decides and records as usual, but refuses and changes nothing.
    enforcing: bool
    lenient: bool  # the other checks decide when one cannot run

    @classmethod
    def of(cls, settings: Settings) -> "Mode":
        return cls(not settings.shadow, settings.shadow or settings.fail_open)

    def tolerates(self, error: Exception) -> bool:
        """Whether the request goes on all the same. Shadow mode fails none on our account."""
        return not self.enforcing or (self.lenient and isinstance(error, UnavailableError))

    def holds_reply(self, guard: ActiveGuard) -> bool:
        return self.enforcing and guard.blocks
