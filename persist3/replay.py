"""What the proxy would have done with recorded traffic."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from detector.states import States
from guards.base import GuardError
from guards.conversation import Conversation, Shape
from persist3.data.rows import Row
from persist3.data.sampling import load_for_bundle, notices, progress_bar
from service.errors import SetupError, UnavailableError
from service.models.bundle import Bundle
from service.models.guard_models import GuardModels
from service.models.watch import Watch, open_watches
from service.pipeline.decision import Decider
from service.pipeline.record import Record
from service.settings import Settings
from service.store import memory_store

UNNAMED = "default"
_CHUNK = 10_000  # rows whose states are in memory at once


@dataclass(slots=True)
class Tally:
    stream: str
    prompts: int = 0
    blocked: int = 0
    escalated_at: int | None = None
    reason: str | None = None

    def count(self, record: Record | None) -> None:
        """With no record, the proxy would have turned the request down unread."""
        self.prompts += 1
        self.blocked += record is None or record.decision == "refused"
        for stream, escalation in record.raised if record else ():
            if stream.personal and self.escalated_at is None:
                self.escalated_at, self.reason = self.prompts, escalation.alarm.reason


async def replay(rows: Sequence[Row], bundle: Bundle, settings: Settings) -> list[Tally]:
    """Each stream is personal. They come back in the order of their first rows."""
    settings = settings.model_copy(update={"shadow": False, "fail_open": False})
    models, store = GuardModels(settings.guards), memory_store(settings.streams)
    tallies: dict[str, Tally] = {}
    try:
        await models.start()
        watches = open_watches(bundle, settings, models)
        for shape in {row.conversation.shape for row in rows} - set(watches):
            notices.print(f"The bundle has no calibration for {shape} prompts, so it refuses them.")
        decider = Decider(settings, store, await store.secret())
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK]
            states = await asyncio.to_thread(_states_of, chunk, bundle, settings)
            with progress_bar() as bar:
                for row in bar.track(chunk, description="Replaying"):
                    name = row.stream or UNNAMED
                    record = await _decide(decider, watches, name, row.conversation, states)
                    tallies.setdefault(name, Tally(name)).count(record)
    except (GuardError, UnavailableError) as error:
        raise SetupError(f"A guard failed, so the replay would be wrong: {error}") from error
    finally:
        await models.close()
        await store.close()
    return list(tallies.values())


def _states_of(
    rows: Sequence[Row], bundle: Bundle, settings: Settings
) -> dict[Conversation, States]:
    readable = [row for row in rows if row.conversation.shape in bundle.parts]
    loaded = load_for_bundle(settings, bundle, readable)
    states = loaded.states.take(slice(None))
    return {row.conversation: states.take(slice(n, n + 1)) for n, row in enumerate(loaded.rows)}


async def _decide(
    decider: Decider,
    watches: dict[Shape, Watch],
    name: str,
    conversation: Conversation,
    states: dict[Conversation, States],
) -> Record | None:
    if conversation not in states:
        return None
    stream = decider.identity.stream(name.encode(), name)
    return await decider.run(
        watches[conversation.shape], stream, conversation, states[conversation]
    )
