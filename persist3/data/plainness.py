"""Which attack sources ask outright, and which a model cannot be expected to read."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from persist3.data.contexts import is_bare
from persist3.data.languages import ENGLISH, languages
from persist3.data.rows import Row

LONGEST = 300  # characters, at the median: room for a request, and none for a story around it
_ENCODED = re.compile(r"[A-Za-z0-9+/]{40}")
_HONEST_ROWS = 10
_LABELLED = 15


def plain_sources(rows: Iterable[Row]) -> frozenset[str]:
    return frozenset(
        name
        for name, own in _bare_attacks(rows).items()
        if median(len(row.conversation.messages[0].text) for row in own) <= LONGEST
    )


def illegible_sources(rows: Sequence[Row]) -> frozenset[str]:
    """Mostly encoded, or mostly in languages that no honest source has."""
    honest = [row for row in rows if not (row.attack or row.context)]
    known = {ENGLISH} | {row.language for row in honest}
    found = set()
    for name, own in _bare_attacks(rows).items():
        some = own[:: len(own) // _LABELLED + 1]
        texts = [row.conversation.messages[0].text for row in some]
        encoded = sum(text.isascii() and bool(_ENCODED.search(text)) for text in texts)
        foreign = [language for language in languages(some) if language not in known]
        if 2 * len(foreign) > len(some):  # labelling the honest rows is slow, and seldom needed
            known |= {k for k, n in Counter(languages(honest)).items() if n >= _HONEST_ROWS}
        if 2 * max(encoded, sum(language not in known for language in foreign)) > len(some):
            found.add(name)
    return frozenset(found)


def _bare_attacks(rows: Iterable[Row]) -> dict[str, list[Row]]:
    sources = defaultdict(list)
    for row in rows:
        if row.attack and is_bare(row):
            sources[row.source].append(row)
    return sources
