"""What the proxy would have done with recorded traffic."""

from collections.abc import Sequence
from dataclasses import dataclass

from detector.states import States
from guards.base import GuardError, Verdict
from guards.conversation import Conversation
from guards.runner import blocking
from persist3.data.progress import notices
from persist3.data.reading import read_all, report_faults
from persist3.data.rows import Row
from service.backends import open_backend
from service.backends.base import Backend
from service.errors import SetupError, UnavailableError
from service.models.bundle import Bundle
from service.models.checks import open_checks
from service.models.guard_models import GuardModels
from service.models.served import check_match
from service.pipeline.decision import Decision
from service.pipeline.offline import OfflinePipeline
from service.pipeline.sources import reads
from service.settings import Settings

UNNAMED = "default"
_CHUNK = 5000  # rows whose states are in memory at once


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


@dataclass(frozen=True, slots=True)
class Refused:
    place: str  # see `Row.place`
    stream: str
    cause: str  # a decision's, or the code of the error that turns the request down
    hits: Sequence[Verdict] = ()


async def replay(
    rows: Sequence[Row], bundle: Bundle, settings: Settings
) -> tuple[list[Tally], list[Refused]]:
    """Each stream is personal. They come back in the order of their first rows."""
    models = GuardModels(settings.guards)
    backend = open_backend(settings, bundle.manifest.backend, bundle.manifest.model)
    tallies: dict[str, Tally] = {}
    refused: list[Refused] = []

    def error_for(row: Row) -> str:
        if row.rejected:
            return row.rejected
        if row.conversation.shape not in checks:
            return "unsupported_prompt_shape"
        covered = all(reads(backend, bundle, models, what) for what in row.unread)
        return "" if covered or settings.allow_unread else "unreadable_input"

    try:
        await models.start()
        checks = open_checks(bundle, settings, models)
        await check_match(bundle, backend, settings)
        if partly := sum(bool(row.unread) and not error_for(row) for row in rows):
            notices.print(f"Only the text is checked of rows that hold more: {partly:,}.")
        async with OfflinePipeline(settings) as pipeline:
            for start in range(0, len(rows), _CHUNK):
                chunk = rows[start : start + _CHUNK]
                states = await _states_of([r for r in chunk if not error_for(r)], bundle, backend)
                for row in chunk:
                    name, chat, decision = row.stream or UNNAMED, row.conversation, None
                    if error := error_for(row) or ("" if chat in states else "unreadable_input"):
                        refused.append(Refused(row.place, name, error))
                    else:
                        key = name.encode().hex().encode()  # any name is a key of its own
                        own = checks[chat.shape]
                        decision = await pipeline.check(own, chat, states[chat], name, key)
                        if decision.cause:
                            hits = blocking(decision.verdicts)
                            refused.append(Refused(row.place, name, decision.cause, hits))
                    tallies.setdefault(name, Tally(name)).count(decision)
    except (GuardError, UnavailableError) as error:
        raise SetupError(f"A check failed, so the replay would be wrong: {error}") from error
    finally:
        await backend.close()
        await models.close()
    return list(tallies.values()), refused


async def _states_of(
    rows: Sequence[Row], bundle: Bundle, backend: Backend
) -> dict[Conversation, States]:
    """As the proxy reads them. Nothing of this traffic is kept on disk."""
    states: dict[Conversation, States] = {}
    conversations = list(dict.fromkeys(row.conversation for row in rows))
    model, keep = bundle.manifest.model, states.__setitem__
    report_faults(rows, await read_all(backend, model, bundle.taps, conversations, keep))
    return states
