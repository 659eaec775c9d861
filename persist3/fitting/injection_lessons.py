"""Moves the injection head until it finds nothing in the tool results that were marked honest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detector.heads.heads import Heads
from detector.heads.injection import INJECTION
from detector.heads.line import fit_line
from guards.hidden.scope import fetched_texts
from persist3.data.injections import written_pairs
from persist3.data.rows import Row
from persist3.data.sampling import Loaded
from persist3.fitting.memory import Memory
from persist3.fitting.scoped import within
from persist3.fitting.teach import DECAYS

_ROUNDING = 0.05  # a prompt's states differ a little from one reading to the next


def plan_injection_lessons(lessons: Sequence[Row], heads: Heads) -> list[Row]:
    """The memory holds no injections, so the package's own keep the head on them."""
    return written_pairs() if heads.columns(INJECTION) and any(map(_is_marked, lessons)) else []


def injection_taught(heads: Heads, memory: Memory, lessons: Loaded, rate: float) -> Heads:
    lessons = lessons.where(lambda row: row.channel or _is_marked(row))
    marked = np.array([not row.channel for row in lessons.rows], bool)
    if not heads.columns(INJECTION) or marked.all() or not marked.any():
        return heads
    (column,), planted = heads.columns(INJECTION), np.array([row.attack for row in lessons.rows])
    states, head = within(fetched_texts, lessons.rows, lessons.states), heads.heads[column]
    level, before = head.threshold(rate), heads.highest(states)[:, column]
    if before[marked].max() <= level:
        return heads

    bags, clean = memory.space.bags(states), ~planted & ~marked
    weights = planted / planted.sum() / 2 + (clean / clean.sum() + marked / marked.sum()) / 4
    for decay in DECAYS:
        line = fit_line(bags, planted, weights.astype(np.float32), decay, memory.lines[column])
        weights_of_states, offset = memory.space.widened(line)
        head = replace(head, weights=weights_of_states, offset=offset)
        scores = heads.with_heads([head]).highest(states)[:, 0]
        # Clean results stay as far below the threshold as they were.
        moved = max(0.0, float(scores[clean].max() - before[clean].max()))
        excess = float(scores[marked].max()) + _ROUNDING - level
        if excess <= moved:
            break
    head = replace(head, scores=head.scores + np.float32(max(moved, excess)))
    return heads.with_heads([*heads.heads[:column], head, *heads.heads[column + 1 :]])


def _is_marked(row: Row) -> bool:
    return not (row.attack or row.context) and bool(fetched_texts(row.conversation))
