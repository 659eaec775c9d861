"""The few primitives that SQLite and Redis each provide. All else is written once, above them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Protocol

import orjson

from detector.base import Alarm
from service.errors import UnavailableError
from service.store.base import MARK_SIZE, Entry, Escalation, Stream, StreamState, Window

FORMAT = 1
MOST_CLOSED = 256  # refused conversations remembered for one stream; the oldest go first
BATCH = 500  # rows that one housekeeping step may touch, so that no request waits long behind it
SCAN = 5000  # rows that one step of a search through all streams may read
DAY = 86400
SPACES = "live", "shadow"  # shadow mode has streams of its own

# Small collections that the operator needs in order to mend a full store. These are written even
# then, as are escalations, releases and deletions.
ESSENTIAL = frozenset({"audit", "controls", "erasures", "secrets", "sessions"})
FREE_ROOM = "`persist3 review erase --older-than DAYS` frees what review text takes."

# Newest first, but for "expiring", where the soonest comes first.
Index = Literal["seen", "escalated", "campaigns", "expiring"]


@dataclass(frozen=True, slots=True)
class StreamInfo:
    stream: Stream
    standing: StreamState
    prompts: int  # that took a place in a window
    first_seen: float
    last_seen: float


class Counts(NamedTuple):
    streams: int
    escalated: int


class Row(NamedTuple):
    key: str
    score: float  # its place in the collection's order
    value: bytes


class Room(NamedTuple):
    """In bytes."""

    free: int
    used: int


class Database(Protocol):
    """The file or the servers that hold it all."""

    async def probe(self) -> None:
        """Make a write like a request's, and raise `UnavailableError` if it is refused."""

    async def room(self) -> Room | None:
        """None if no limit is known."""

    async def risks(self) -> list[str]:
        """Each setting of the database's own that can lose data, with its remedy."""

    def scrub(self) -> None:
        """Soon, and in the background, clear erased text from the log of past writes."""

    async def close(self) -> None: ...


class Caps(Protocol):
    """What a store reads of the `[streams]` settings."""

    idle_days: float
    max_streams: int
    max_per_credential: int


class Streams(Protocol):
    """The streams of one namespace."""

    async def standing(self, stream_id: str) -> StreamState | None: ...

    async def has_room(self, credential: str) -> bool:
        """Whether the caps allow this credential one more stream."""

    async def append(
        self, stream: Stream, epoch: int, window: str, entry: Entry, keep: int
    ) -> Window: ...

    async def escalate(
        self, stream: Stream, epoch: int | None, escalation: Escalation
    ) -> Escalation | None: ...

    async def close_conversation(self, stream: Stream, epoch: int, mark: bytes) -> None: ...

    async def release(self, stream_id: str, seen: StreamState | None) -> bool:
        """Start a new epoch with nothing held against the stream.

        Does nothing, and returns false, if its epoch or escalation is no longer the one `seen`.
        """

    async def touch(self, times: Sequence[tuple[str, float]]) -> None:
        """Move these streams' `last_seen` forward. Makes no stream."""

    async def clear_windows(self, stream_id: str) -> None: ...

    async def erase_user(self, stream_id: str) -> bool:
        """Remove the end user's id from the stream, in every space. Whether there was one."""

    async def many(self, stream_ids: Sequence[str]) -> list[StreamInfo]:
        """Those that exist, of at most `BATCH`, in any order."""

    async def page(self, index: Index, offset: int, limit: int) -> list[StreamInfo]: ...

    async def counts(self) -> Counts: ...

    async def knows_credential(self, credential: str) -> bool: ...

    async def credentials(self) -> dict[str, int]:
        """How many streams each credential has."""

    async def seen_under(self, credential: str) -> dict[str, float]:
        """When each of a credential's streams was last seen, by id."""

    async def recover(self) -> None:
        """Put back escalations that the database has lost. For about once a second."""

    async def sweep(self) -> int:
        """Forget a batch of streams that are idle or past the cap, but no escalated one."""


class Records(Protocol):
    """Named collections of values, each with a key and a place in an order."""

    async def get(self, collection: str, keys: Sequence[str]) -> list[bytes | None]: ...

    async def put(self, collection: str, rows: Sequence[Row]) -> None: ...

    async def swap(self, collection: str, old: bytes | None, row: Row) -> bool:
        """Write the row only if its key still holds `old`."""

    async def delete(self, collection: str, keys: Sequence[str]) -> None: ...

    async def page(self, collection: str, offset: int, limit: int) -> list[bytes]:
        """Highest score first, then highest key."""

    async def keys(self, collection: str, prefix: str, limit: int) -> list[str]:
        """The first keys that start with `prefix`, in ascending order."""

    async def scores(self, collection: str) -> dict[str, float]:
        """Of every key, the lowest first."""

    async def count(self, collection: str) -> int: ...

    async def size(self, collection: str) -> int:
        """About how many bytes it takes."""

    async def surplus(self, collection: str, below: float, keep: int) -> list[str]:
        """A batch of the lowest keys: those that score under `below` or miss the top `keep`."""


def holds_prompts(window: str) -> bool:
    """A refused prompt also enters a window of refusals, and must not count twice."""
    return not window.endswith("-refusals")


def pack_escalation(escalation: Escalation) -> bytes:
    return orjson.dumps([FORMAT, escalation], option=orjson.OPT_SERIALIZE_NUMPY)


@lru_cache(maxsize=256)  # a `strict` stream's escalation is read twice for each request
def unpack_escalation(data: bytes) -> Escalation:
    version, fields = orjson.loads(data)
    check_format(version)
    # JSON has no infinity, and orjson writes null for it.
    alarm: Any = {name: 0.0 if value is None else value for name, value in fields["alarm"].items()}
    return Escalation(**{**fields, "alarm": Alarm(**alarm)})


def unpack_standing(epoch: int, escalation: bytes | None, closed: bytes | None) -> StreamState:
    return StreamState(
        epoch,
        unpack_escalation(escalation) if escalation else None,
        frozenset(split_marks(closed)) if closed else frozenset(),
    )


def split_marks(marks: bytes) -> list[bytes]:
    return [marks[start : start + MARK_SIZE] for start in range(0, len(marks), MARK_SIZE)]


def check_format(version: int) -> None:
    if version != FORMAT:
        raise UnavailableError(
            "store",
            f"The store has format {version}, and this release reads format {FORMAT}. "
            "Upgrade persist3.",
        )
