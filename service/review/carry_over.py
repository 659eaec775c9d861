"""Teaches a new start-up bundle the enrolled prompts, so that a change of bundle loses none."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from service.errors import BadRequestError
from service.review.bundles import Bundles
from service.review.enrolment import Enrolment, Run
from service.review.examples import Examples
from service.settings import Settings
from service.store import Store

log = logging.getLogger(__name__)

ACTOR = "start-up"
# Until the next try. Prompts that failed the checks will fail them again, unless they are changed.
PAUSE_SECONDS = {"failed": 120, "refused": 6 * 3600}


class CarryOver:
    """Every worker runs this, and `Enrolment` lets one of them do the work."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._bundles = Bundles(store)
        self._examples = Examples(store)
        self._enrolment = Enrolment(settings, store)
        self._since = time.time()  # a restart tries again at once
        self._reported = 0.0

    async def advance(self, models: Sequence[str]) -> None:
        """For about once a second, with the served models that have a bundle waiting."""
        if not models:
            return
        last = await self._enrolment.latest()
        if last and (last.state == "running" or self._pauses_after(last)):
            return
        # In turn, so that one which keeps failing holds up no other.
        model = min(models, key=lambda each: last is not None and each == last.model)
        if not (waiting := await self._bundles.waiting(model)):  # done since the caller looked
            return
        if await self._examples.count():
            with suppress(BadRequestError):  # another worker came first
                await self._enrolment.start(model, ACTOR)
        else:
            await self._bundles.activate(waiting, ACTOR)

    def _pauses_after(self, run: Run) -> bool:
        pause = PAUSE_SECONDS.get(run.state, 0)
        if run.at < self._since or time.time() > run.at + pause or not pause:
            return False
        if self._reported != run.at:
            self._reported = run.at
            log.error(
                "The new bundle for %s could not be taught the enrolled prompts, and the active "
                "one still serves. `persist3 enrol --activate` shows why. Trying again in %d s.",
                run.model,
                pause,
            )
        return True
