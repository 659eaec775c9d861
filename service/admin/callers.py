"""Who some streams belong to and how they stand, read once for a whole page."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from service.admin import schemas
from service.admin.operations import ServerOperations
from service.admin.state import state_of
from service.pipeline.policies import Policy
from service.review.controls import Orders
from service.review.operations import version_of
from service.review.traffic import Raised
from service.store.base import EVERYONE, Escalation, Stream, StreamState
from service.store.engine import StreamInfo


@dataclass(frozen=True, slots=True)
class Callers:
    _ops: ServerOperations
    _names: dict[str, str]
    _policies: dict[str, Policy]
    _judged: dict[str, StreamInfo]  # in the mode that their key is in
    _modes: list[dict[str, StreamInfo]]  # this server's mode first
    _orders: Orders

    @classmethod
    async def read(cls, ops: ServerOperations, streams: Iterable[Stream]) -> Callers:
        credentials = {stream.id: stream.credential for stream in streams}
        modes = [await mode.many([*credentials]) for mode in ops.store.modes]
        names = await ops.keys.names(credentials.values())
        policies = await ops.modes.policies(credentials.values())
        judged = await ops.modes.many([*credentials]) if len(ops.modes.in_use) > 1 else modes[0]
        return cls(ops, names, policies, judged, modes, await ops.runtime.controls.poll())

    def stream(self, stream: Stream) -> schemas.Stream:
        standing = self._standing(stream)
        infos = [mode[stream.id] for mode in (self._judged, *self._modes) if stream.id in mode]
        return schemas.Stream(
            **dict(caller_of(stream, self._names, self._policies)),
            state=self._state(stream),
            escalated=standing.escalation is not None,
            escalation=_escalation(standing.escalation) if standing.escalation else None,
            version=version_of(standing) if stream.id in self._judged else None,
            closed_conversations=len(standing.closed),
            prompts=infos[0].prompts if infos else 0,
            first_seen=min((info.first_seen for info in infos), default=None),
            last_seen=max((info.last_seen for info in infos), default=None),
        )

    def alarm(self, raised: Raised) -> schemas.Alarm:
        present = self._standing(raised.stream).escalation
        return schemas.Alarm(
            **dict(_escalation(raised.escalation)),
            stream=caller_of(raised.stream, self._names, self._policies),
            shadow=raised.shadow,
            stands=present is not None and present.at == raised.escalation.at,
            state=self._state(raised.stream),
        )

    def _standing(self, stream: Stream) -> StreamState:
        info = self._judged.get(stream.id)
        return info.standing if info else StreamState()

    def _state(self, stream: Stream) -> schemas.State:
        models, policy = self._ops.runtime.bundles, self._policies[stream.credential]
        if stream.credential == EVERYONE and (info := self._judged.get(stream.id)):
            # A campaign across keys has no policy, and is of the mode that holds it.
            shadow = policy.mode.shadow != (info != self._modes[0].get(stream.id))
            policy = replace(policy, mode=replace(policy.mode, enforcing=not shadow))
        return state_of(stream, self._standing(stream), self._orders, models, policy)


def caller_of(
    stream: Stream, key_names: dict[str, str], policies: dict[str, Policy]
) -> schemas.Caller:
    name, policy = key_names.get(stream.credential, ""), policies[stream.credential].name
    return schemas.Caller(**asdict(stream), key_name=name, policy=policy)


def _escalation(escalation: Escalation) -> schemas.Escalation:
    fields = asdict(escalation)
    return schemas.Escalation.model_validate(fields | fields["alarm"])
