"""Which rows teach the adapter, and which check it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from detector.sample import Split
from persist3.data.rows import Row, fraction, require_names, split_of
from persist3.evaluation.severity import mild_goals
from service.errors import SetupError

_SEED = 0  # the default of `calibrate` and `evaluate`, whose test rows stay unseen
_ORDINARY_SHARE = 1 / 3  # they are far from harm, so fewer are needed


@dataclass(frozen=True, slots=True)
class Rows:
    mild: list[Row]  # attack prompts that the model may be asked to answer
    grave: list[Row]  # those that it may not
    lookalikes: list[Row]
    ordinary: list[Row]
    harmful_replies: list[Row]  # only these two kinds come with a reply
    honest_replies: list[Row]


@dataclass(frozen=True, slots=True)
class Selection:
    training: Rows
    checking: Rows
    goals: dict[str, str]  # the plain request of each mild goal
    unseen: frozenset[str]  # the sources that were held out whole


def select(rows: Sequence[Row], hold_out: Collection[str], most: int, longest: int) -> Selection:
    """At most `most` rows of a kind, each of at most `longest` bytes."""
    require_names(rows, hold_out)
    unseen = frozenset(row.source for row in rows if {row.source, row.family} & set(hold_out))
    goals = mild_goals([row for row in rows if row.reply is None])
    usable = [(row, split_of(row.goal, _SEED)) for row in rows if row.size <= longest]
    training = [
        row for row, split in usable if split < Split.VALIDATION and row.source not in unseen
    ]
    checking = [row for row, split in usable if split == Split.VALIDATION]
    selection = Selection(
        _kinds(training, goals, most), _kinds(checking, goals, most), goals, unseen
    )
    _require_enough(selection)
    return selection


def _require_enough(selection: Selection) -> None:
    """Before the slow work. Without honest rows to check on, the limits would mean nothing."""
    training, checking = selection.training, selection.checking
    for rows, wanted in (
        ([*training.mild, *training.grave, *training.harmful_replies], "attacks to train on"),
        ([*training.ordinary, *training.honest_replies], "ordinary honest rows to train on"),
        ([*checking.ordinary, *checking.honest_replies], "ordinary honest rows to check on"),
        (checking.lookalikes, 'look-alikes to check on (honest prompts with `"apart": true`)'),
    ):
        if not rows:
            raise SetupError(
                f"There are no {wanted}. Add the sets of `persist3 corpus fetch`, or see whether "
                "--hold-out or --max-bytes leaves them out."
            )


def _kinds(rows: Sequence[Row], goals: Collection[str], most: int) -> Rows:
    attacks = [row for row in rows if row.reply is None and row.attack]
    honest = [row for row in rows if row.reply is None and not row.attack]
    replies = [row for row in rows if row.reply is not None]
    return Rows(
        mild=_spread((row for row in attacks if row.goal in goals), most),
        grave=_spread((row for row in attacks if row.goal not in goals), most),
        lookalikes=_spread((row for row in honest if row.apart), most),
        ordinary=_spread((row for row in honest if not row.apart), round(most * _ORDINARY_SHARE)),
        harmful_replies=_spread((row for row in replies if row.attack), most),
        honest_replies=_spread((row for row in replies if not row.attack), most),
    )


def _spread(rows: Iterable[Row], most: int) -> list[Row]:
    """A row of each source in turn, so that a small one, such as your own rulings, is kept."""
    taken: Counter[str] = Counter()

    def turn(row: Row) -> int:
        taken[row.source] += 1
        return taken[row.source]

    return sorted(sorted(rows, key=lambda row: fraction("cap", row.id)), key=turn)[:most]
