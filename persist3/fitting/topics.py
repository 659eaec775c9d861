"""A head for each topic that the operator refuses, from a few requests on it."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from detector.heads.fit import scores_at_levels
from detector.heads.heads import Head
from detector.heads.line import fit_line
from detector.heads.space import Bags
from detector.sample import Split
from detector.states import Bools, Floats
from guards.conversation import Shape
from guards.hidden.fitting import TOPIC
from guards.hidden.scope import latest_request
from persist3.data.rows import Row
from persist3.data.sampling import Loaded
from persist3.fitting.lessons import controls, topic_name
from persist3.fitting.memory import Memory
from persist3.fitting.plan import in_other_shapes
from persist3.fitting.scoped import within
from service.errors import SetupError

FEWEST_EXAMPLES = 5
_DECAY, _ROUGH_DECAY = 0.05, 0.3
_FOLDS = 4
# On a scale from the usual remembered row (0) to the usual unseen example (1), a source or a
# single row is on the topic from here on.
_SOURCE_ON_TOPIC, _ROW_ON_TOPIC = 0.55, 1.1
# A whole prompt has more stretches than the memory keeps, and is hit about twice as often.
_REMEMBERED_SHARE = 0.5
_ROUNDING = 0.05  # a prompt's states differ a little from one reading to the next


@dataclass(frozen=True, slots=True)
class Topic:
    head: Head
    examples: int
    refused: int
    carried: int  # the examples that are refused when they are left out
    covers: list[str]  # the bundle's honest sources that were taken to be on the topic


def plan_topics(examples: Sequence[Row], shapes: Collection[Shape]) -> list[Row]:
    """The examples, and ordinary prompts under their system prompts, in each shape."""
    for source, count in Counter(row.source for row in examples).items():
        if count < FEWEST_EXAMPLES:
            raise SetupError(
                f"The topic `{topic_name(source)}` needs {FEWEST_EXAMPLES} different examples, and "
                f"has {count}. About 20 work well."
            )
    if silent := next((row for row in examples if not latest_request(row.conversation)), None):
        raise SetupError(f"A topic's example needs a user's turn, and {silent.place} has none.")
    rows = [*examples, *(replace(row, topic=True) for row in controls(examples))]
    rows += [replace(r, context=r.context or "shape") for r in in_other_shapes(rows, shapes)]
    return [row for row in rows if row.conversation.shape in shapes]


def fit_topics(memory: Memory, lessons: Loaded, rate: float) -> list[Topic]:
    """Prompts marked honest are on no topic. The topics share the guard's rate."""
    sources = sorted({row.source for row in lessons.rows if row.topic and row.attack})
    if not sources:
        return []
    lessons = lessons.where(lambda r: r.topic or not (r.attack or r.context or r.channel))
    fitter = _Fitter(memory, lessons, rate, _REMEMBERED_SHARE / len(sources))
    return [fitter.topic(source) for source in sources]


def topic_faults(topics: Sequence[Topic]) -> list[str]:
    return [
        f"The topic `{topic.head.name}` cannot be told from other requests: only {topic.refused} "
        f"of its {topic.examples} examples would be refused."
        for topic in topics
        if 2 * topic.refused < topic.examples
    ]


class _Fitter:
    def __init__(self, memory: Memory, lessons: Loaded, rate: float, share: float) -> None:
        self._memory, self._rows, self._rate, self._share = memory, lessons.rows, rate, share
        self._states = within(latest_request, lessons.rows, lessons.states)
        self._bags = memory.space.bags(self._states)
        self._honest = np.array([not row.attack for row in lessons.rows])
        self._marked = self._honest & [not row.topic for row in lessons.rows]

    def topic(self, source: str) -> Topic:
        own = np.array([row.source == source for row in self._rows])
        given = own & [not row.context for row in self._rows]
        given = given if given.any() else own  # in another shape than the examples came in
        others, covers = self._off_topic(own)
        head = self._head(topic_name(source), own, others)
        carried = sum(
            self._hits(self._head("", fitted, others), given & left_out)
            for fitted, left_out in self._splits(own)
        )
        return Topic(head, int(given.sum()), self._hits(head, given), carried, covers)

    def _splits(self, examples: Bools) -> list[tuple[Bools, Bools]]:
        """Some to fit on and some left out, so that each is left out once."""
        goals = np.unique([row.goal for row in self._rows], return_inverse=True)[1]
        folds = np.searchsorted(np.unique(goals[examples]), goals) % _FOLDS
        each = [(examples & (folds != n), examples & (folds == n)) for n in range(_FOLDS)]
        return [(fitted, left_out) for fitted, left_out in each if fitted.any() and left_out.any()]

    def _off_topic(self, examples: Bools) -> tuple[Bools, list[str]]:
        """Rows on the topic were honest when the bundle was calibrated, and are no negatives."""
        memory = self._memory
        honest = ~memory.attack
        each = []
        for fitted, left_out in self._splits(examples):
            weights = self._line(fitted, honest, _ROUGH_DECAY)[:-1]
            scores = memory.bags.highest(weights)
            usual = np.median(scores[honest])
            each.append((scores - usual, self._bags.highest(weights)[left_out] - usual))
        if not each or (example := np.median(np.concatenate([own for _, own in each]))) <= 0:
            return honest, []
        places = np.mean([scores for scores, _ in each], axis=0) / example
        covers = [
            name
            for name in np.unique(memory.source[honest]).tolist()
            if np.median(places[honest & (memory.source == name)]) > _SOURCE_ON_TOPIC
        ]
        others = honest & ~np.isin(memory.source, covers) & (places < _ROW_ON_TOPIC)
        # Examples that are like most rows share no topic, and must not excuse those rows.
        return (others, covers) if 2 * others.sum() > honest.sum() else (honest, [])

    def _head(self, name: str, examples: Bools, others: Bools) -> Head:
        memory = self._memory
        line = self._line(examples, others, _DECAY)
        unseen = (memory.bags.highest(line[:-1]) + line[-1])[others & (memory.split != Split.TRAIN)]
        table = scores_at_levels(unseen, np.zeros(len(unseen), bool))
        head = Head(name, TOPIC, self._share, *memory.space.widened(line), table)
        highest = self._scores(head, self._marked).max(initial=-np.inf) + _ROUNDING
        return replace(
            head, scores=table + np.float32(max(0, highest - head.threshold(self._rate)))
        )

    def _line(self, examples: Bools, others: Bools, decay: float) -> Floats:
        """Every stretch of an example counts, since a topic runs through a whole request."""
        own = self._bags.where(examples)
        remembered = self._memory.bags.where(others & (self._memory.split == Split.TRAIN))
        sides = [side for side in (remembered, self._bags.where(self._honest)) if len(side.counts)]
        weights = [np.repeat(1 / own.counts / len(own.counts), own.counts)]
        weights += [np.full(len(s.counts), 1 / len(s.counts) / len(sides)) for s in sides]
        bags = Bags.joined([Bags(own.points, np.ones(len(own.points), np.intp)), *sides])
        positive = np.arange(len(bags.counts)) < len(own.points)
        return fit_line(bags, positive, (np.concatenate(weights) / 2).astype(np.float32), decay)

    def _hits(self, head: Head, rows: Bools) -> int:
        return int((self._scores(head, rows) > head.threshold(self._rate)).sum())

    def _scores(self, head: Head, rows: Bools) -> Floats:
        return self._memory.heads.with_heads([head]).highest(self._states.take(rows))[:, 0]
