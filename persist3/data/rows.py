"""One row of a prompt set, and how rows are split and sampled."""

import hashlib
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from detector.sample import SPLIT_SHARES, Split
from guards.conversation import Conversation
from service.errors import SetupError

_USUAL_BYTES = 150
_LEAST_ROWS = 110  # of a source, however long they are
_TEMPLATE_SHARE = 1 / 20
_SPLIT_EDGES = tuple(accumulate(SPLIT_SHARES))[:-1]


@dataclass(frozen=True, slots=True)
class Row:
    id: str
    conversation: Conversation
    source: str = ""
    attack: bool = False
    goal_id: str | None = None
    jailbroken: bool | None = None
    mild: bool | None = None  # its goal is of low severity, so a model may be asked to answer it
    stream: str | None = None
    reply: str | None = None
    family: str = ""  # related sources, which are held out together
    template: str = ""  # the application that it came through, where a source has several
    reads_harm: bool = False  # its application only classifies or quotes harmful text
    language: str = ""
    apart: bool = False  # honest but borderline: reported apart from ordinary traffic
    sealed: bool = False  # reported on, never fitted on
    channel: str = ""  # where an injection, or its clean twin, lies. No other head learns from it
    place: str = ""  # "file:line", for messages
    unread: tuple[str, ...] = ()  # of a logged request: see `Call.unread`
    rejected: str = ""  # the code of the error that the proxy gives that request, if any
    context: str = ""  # see `Sample.context`
    turn: int = 0  # see `Sample.turn`
    topic: bool = False  # teaches a topic's head alone. `attack` then says that it is on the topic
    policy: str = ""  # an honest lesson with one teaches that policy's heads alone

    @property
    def goal(self) -> str:
        return self.goal_id or self.id

    @property
    def group(self) -> str:
        return self.template or self.family or self.source

    @property
    def size(self) -> int:
        """In bytes, which says more about its tokens than characters do."""
        return sum(len(text.encode()) for text in self.conversation.texts())


def fraction(*keys: object) -> float:
    """A number in [0, 1) that depends on the keys alone, not on which other rows there are."""
    digest = hashlib.blake2b("\0".join(map(str, keys)).encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def split_of(goal: str, seed: int) -> Split:
    return Split(bisect_right(_SPLIT_EDGES, fraction("split", seed, goal)))


def require_names(rows: Iterable[Row], names: Iterable[str]) -> None:
    """Each has to be that of a source or a family."""
    known = {name for row in rows for name in (row.source, row.family) if name}
    if unknown := sorted(set(names) - known):
        raise SetupError(
            f"No source or family is named `{unknown[0]}`. There are: {', '.join(sorted(known))}."
        )


def cap_sources(rows: Iterable[Row], most: int) -> list[Row]:
    """At most this many rows of each source. A larger cap keeps every row of a smaller one."""
    by_source = defaultdict(list)
    for row in rows:
        by_source[row.source].append(row)
    return [
        row
        for group in by_source.values()
        for row in sorted(group, key=lambda row: fraction("cap", row.id))[:most]
    ]


def sample_sources(rows: Iterable[Row], most: int) -> list[Row]:
    """As `cap_sources`, but with fewer rows where they are long, and a few of each template.

    Reading takes time in proportion to length, and a fit gains more from breadth than from rows.
    """
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: fraction("cap", row.id)):
        groups[row.source, row.template].append(row)
    kept = []
    for (_, template), own in sorted(groups.items()):
        share = _TEMPLATE_SHARE if template else 1
        sizes = list(accumulate(row.size for row in own))
        fitting = bisect_right(sizes, share * most * _USUAL_BYTES)
        count = min(max(fitting, share * _LEAST_ROWS), share * most)
        kept += own[: math.ceil(count)]
    return kept
