"""Stream state, as the decision needs it. A store appends atomically and holds no mathematics."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from detector.base import Alarm

Action = Literal["block", "strict", "route", "log"]
MARK_SIZE = 8
# Campaigns, and the windows that watch for them, are stored like streams. These are their names.
EVERYONE = "everyone"  # a campaign's scope, if that is not one credential
CAMPAIGN = "campaign-"
_OF_KEY = "key-"


@dataclass(frozen=True, slots=True)
class Stream:
    id: str  # a keyed hash: safe in logs, metrics and URLs
    credential: str  # the id of the credential's own stream
    personal: bool
    user: str | None = None  # the end user's id as sent, for the operator's eyes only


def shared_window(scope: str) -> Stream:
    name = EVERYONE if scope == EVERYONE else _OF_KEY + scope
    return Stream(name, name, False)


def window_name(purpose: str, version: str) -> str:
    """A stream's first entry under a new version drops its windows of the same purpose's others."""
    return f"{version}@{hashlib.sha256(purpose.encode()).hexdigest()[:8]}"


def supersedes(window: str, other: str) -> bool:
    (version, _, rest), (other_version, _, other_rest) = window.partition("@"), other.partition("@")
    return bool(rest) and version != other_version and rest[:8] == other_rest[:8]


def is_shared_window(stream_id: str) -> bool:
    """These are neither listed nor counted, and no operator can act on them."""
    return stream_id == EVERYONE or stream_id.startswith(_OF_KEY)


@dataclass(frozen=True, slots=True)
class Escalation:
    alarm: Alarm
    action: Action
    at: float  # seconds since 1970
    request_id: str
    model: str
    bundle: str  # `alarm.cluster` means something to this bundle alone
    expires: float | None = None

    def yields_to(self, action: Action) -> bool:
        return (self.action, action) == ("strict", "block")


def severity(escalation: Escalation | None) -> int:
    return ("log", "route", "strict", "block").index(escalation.action) if escalation else 0


@dataclass(frozen=True, slots=True)
class StreamState:
    epoch: int = 0  # goes up with each release, so that a request in flight cannot undo one
    escalation: Escalation | None = None
    closed: frozenset[bytes] = frozenset()  # marks of the stream's refused conversations

    def same_escalation(self, other: StreamState) -> bool:
        return (self.epoch, self.escalation) == (other.epoch, other.escalation)


@dataclass(frozen=True, slots=True)
class Entry:
    """One prompt, as a window keeps it."""

    mark: bytes  # MARK_SIZE bytes. An entry whose mark is in the window is a retry, and is dropped.
    data: bytes  # the same length for every entry of one window
    # If this mark is in the window, the entry continues that one: it only hands on its own mark.
    follows: bytes | None = None
    replaces: bool = False  # if its own mark is in the window, that entry goes and this is added


@dataclass(frozen=True, slots=True)
class Window:
    data: bytes  # the entries' data, joined, oldest first
    added: bool  # false for a retry, a continuation, or a request from before a release
    total: int  # entries ever added to this window
    standing: StreamState  # as of this append


class StreamStore(Protocol):
    """Every call ends within the store's deadline, or raises `UnavailableError`."""

    async def secret(self) -> bytes:
        """The hash key, made on first use and shared by all replicas."""

    async def standing(self, stream: Stream) -> tuple[Stream, StreamState]:
        """Read only. A new stream past the cap on streams comes back as its credential's."""

    async def append(
        self, stream: Stream, epoch: int, window: str, entry: Entry, keep: int
    ) -> Window:
        """Add to the named window, keep the newest `keep`, and return them, all in one step."""

    async def escalate(
        self, stream: Stream, epoch: int | None, escalation: Escalation
    ) -> Escalation | None:
        """Durably escalate, and return what stands.

        A stale epoch loses. The first escalation wins, except that `block` replaces `strict`.
        """

    async def close_conversation(self, stream: Stream, epoch: int, mark: bytes) -> None: ...

    async def campaigns(self) -> Sequence[tuple[Stream, Escalation]]:
        """Standing escalations with the reason `campaign`. Cheap enough to poll every second."""
