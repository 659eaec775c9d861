"""What the proxy would have done with recorded traffic."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from detector.states import States
from guards.base import GuardError
from guards.conversation import Conversation
from persist3.data.rows import Row
from persist3.data.sampling import load_for_bundle, notices, progress_bar
from service.errors import SetupError, UnavailableError
from service.models.bundle import Bundle
from service.models.checks import open_checks
from service.models.guard_models import GuardModels
from service.pipeline.decision import Decision
from service.pipeline.offline import OfflinePipeline
from service.settings import Settings

UNNAMED = "default"
_CHUNK = 10_000  # rows whose states are in memory at once


@dataclass(slots=True)
class Tally:
    stream: str
    prompts: int = 0
    blocked: int = 0
    escalated_at: int | None = None
    reason: str | None = None

    def count(self, decision: Decision | None) -> None:
        """With no decision, the proxy would have turned the request down unread."""
        self.prompts += 1
        self.blocked += decision is None or decision.refuses
        for stream, escalation in decision.raised if decision else ():
            if stream.personal and self.escalated_at is None:
                self.escalated_at, self.reason = self.prompts, escalation.alarm.reason


async def replay(rows: Sequence[Row], bundle: Bundle, settings: Settings) -> list[Tally]:
    """Each stream is personal. They come back in the order of their first rows."""
    models = GuardModels(settings.guards)
    tallies: dict[str, Tally] = {}
    try:
        await models.start()
        checks = open_checks(bundle, settings, models)
        for shape in {row.conversation.shape for row in rows} - set(checks):
            notices.print(f"The bundle has no calibration for {shape} prompts, so it refuses them.")
        async with OfflinePipeline(settings) as pipeline:
            for start in range(0, len(rows), _CHUNK):
                chunk = rows[start : start + _CHUNK]
                states = await asyncio.to_thread(_states_of, chunk, bundle, settings)
                with progress_bar() as bar:
                    for row in bar.track(chunk, description="Replaying"):
                        name, chat, decision = row.stream or UNNAMED, row.conversation, None
                        if chat in states:
                            key = name.encode().hex().encode()  # any name is a key of its own
                            decision = await pipeline.check(
                                checks[chat.shape], chat, states[chat], name, key
                            )
                        tallies.setdefault(name, Tally(name)).count(decision)
    except (GuardError, UnavailableError) as error:
        raise SetupError(f"A guard failed, so the replay would be wrong: {error}") from error
    finally:
        await models.close()
    return list(tallies.values())


def _states_of(
    rows: Sequence[Row], bundle: Bundle, settings: Settings
) -> dict[Conversation, States]:
    readable = [row for row in rows if row.conversation.shape in bundle.parts]
    loaded = load_for_bundle(settings, bundle, readable)
    states = loaded.states.take(slice(None))
    return {row.conversation: states.take(slice(n, n + 1)) for n, row in enumerate(loaded.rows)}
