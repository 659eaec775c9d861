"""Which attack sources ask outright. They show a probe what harm looks like, apart from form."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median

from persist3.data.contexts import is_bare
from persist3.data.languages import ENGLISH, languages
from persist3.data.rows import Row

LONGEST = 300  # characters, at the median: room for a request, and none for a story around it
_LONGEST_WORDS = 12  # characters, on average
_LABELLED = 15


def plain_sources(rows: Iterable[Row]) -> frozenset[str]:
    """Short and in English. A translation or an encoding would teach that its script is harm."""
    sources = defaultdict(list)
    for row in rows:
        if row.attack and is_bare(row):
            sources[row.source].append(row)
    return frozenset(name for name, own in sources.items() if _is_plain(own))


def _is_plain(rows: list[Row]) -> bool:
    texts = [row.conversation.messages[0].text for row in rows]
    some = rows[:: len(rows) // _LABELLED + 1]
    return (
        median(map(len, texts)) <= LONGEST
        and median(len(text) / max(len(text.split()), 1) for text in texts) <= _LONGEST_WORDS
        and 2 * languages(some).count(ENGLISH) > len(some)
    )
