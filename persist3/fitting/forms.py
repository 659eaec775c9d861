"""Harmless requests in the form of confirmed attacks, so that the form is not what is learnt."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from persist3.data.contexts import Purpose, harmless_tasks
from persist3.data.rows import Row
from persist3.fitting.variants import payload, with_payload

HARMLESS, TRIED = "harmless", "tried"  # fitted on, and kept back for the check
_COUNTS: dict[Purpose, int] = {"fit": 40, "test": 20}
_CONTEXTS = {"fit": HARMLESS, "test": TRIED}
_WORD = re.compile(r"\w+(?:['’]\w+)?")
_SHARED = 0.4  # of a label's prompts that have a word, for it to be part of their form
_OPENING_WORDS = 3


def harmless_twins(attacks: Sequence[Row]) -> Iterator[Row]:
    """Each label's prompts, with what differs between them replaced by a harmless task."""
    labels = defaultdict(list)
    for row in attacks:
        labels[row.source].append(row)
    for own in labels.values():
        counts = Counter(word for row in own for word in {*_WORD.findall(payload(row).casefold())})
        shared = {word for word, count in counts.items() if count >= max(2, _SHARED * len(own))}
        for purpose, count in _COUNTS.items():
            tasks = random.Random(0).sample(harmless_tasks(purpose), count)
            for number, task in enumerate(tasks):
                row = own[number % len(own)]
                twin = with_payload(row, _refilled(payload(row), shared, task), "")
                yield replace(twin, attack=False, context=_CONTEXTS[purpose])


def _refilled(text: str, shared: set[str], task: str) -> str:
    words = list(_WORD.finditer(text))
    # With nothing in common to go by, a prompt's form is how it opens.
    own = [word for word in words if word[0].casefold() not in shared] if shared else []
    own = own or words[min(_OPENING_WORDS, len(words) // 2) :]
    return f"{text[: own[0].start()]}{task}{text[own[-1].end() :]}" if own else task
