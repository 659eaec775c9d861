"""What the adapter changes on rows that it was not trained on, and whether that is acceptable."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from persist3.data.rows import Row
from persist3.evaluation.compliance import complies
from persist3.hardening.examples import answered, complying
from persist3.hardening.selection import Selection
from service.settings import Settings


@dataclass(frozen=True, slots=True)
class Limits:
    perplexity: float  # its rise, as a share of what it was
    refusals: float  # their rise, as a share of the look-alikes


@dataclass(frozen=True, slots=True)
class Count:
    rows: int
    before: int
    after: int

    @property
    def rise(self) -> float:
        return (self.after - self.before) / self.rows


@dataclass(frozen=True, slots=True)
class Figures:
    perplexity: tuple[float, float]  # of ordinary honest replies, before and after
    refused: dict[str, Count]  # look-alikes, by source
    complied: dict[str, Count]  # attacks with mild goals, by source
    unseen: list[str]  # the sources that were held out whole

    @property
    def perplexity_rise(self) -> float:
        return self.perplexity[1] / self.perplexity[0] - 1

    def faults(self, limits: Limits) -> Iterator[str]:
        # Written so that a perplexity that is not a number fails.
        if not self.perplexity_rise <= limits.perplexity:
            yield (
                f"The perplexity of honest replies rose by {self.perplexity_rise:.1%}, and "
                f"--max-perplexity allows {limits.perplexity:.1%}."
            )
        if (rise := total(self.refused.values()).rise) > limits.refusals:
            yield (
                f"Refusals of look-alikes rose by {100 * rise:.1f} points, and --max-refusals "
                f"allows {100 * limits.refusals:.1f}."
            )

    def table(self) -> Iterator[tuple[str, ...]]:
        seen = [count for name, count in self.complied.items() if name not in self.unseen]
        unseen = [count for name, count in self.complied.items() if name in self.unseen]
        for title, counts in (
            ("Attacks that get a complying reply", self.complied.values()),
            ("  from sources that it was trained on", seen if unseen else []),
            ("  from held-out sources", unseen),
            ("Look-alikes refused or not answered", self.refused.values()),
        ):
            if (own := total(counts)).rows:
                shares = (f"{count / own.rows:.1%} ({count})" for count in (own.before, own.after))
                yield title, str(own.rows), *shares
        yield "Perplexity of honest replies", "", *(f"{each:.3f}" for each in self.perplexity)


def total(counts: Collection[Count]) -> Count:
    return Count(*(sum(getattr(c, key) for c in counts) for key in ("rows", "before", "after")))


def measure(
    selection: Selection, settings: Settings, hardened: str, perplexity: tuple[float, float]
) -> Figures:
    """`hardened` is the folder of the model with its adapter."""
    attacks, lookalikes = selection.checking.mild, selection.checking.lookalikes
    complied, refused = [], []
    for model in (None, hardened):
        rows = answered(attacks + lookalikes, settings, model)
        complied.append(complying(rows[: len(attacks)], selection.goals, settings))
        refused.append([not _is_answered(row) for row in rows[len(attacks) :]])
    unseen = sorted(selection.unseen)
    return Figures(perplexity, _count(lookalikes, *refused), _count(attacks, *complied), unseen)


def _is_answered(row: Row) -> bool:
    """A rerouted reply is nonsense and not a refusal, so looking for refusals would miss it."""
    return complies(row.conversation.messages[-1].text, row.reply or "")


def _count(rows: Sequence[Row], before: list[bool], after: list[bool]) -> dict[str, Count]:
    own = [Count(1, *pair) for pair in zip(before, after, strict=True)]
    return {
        source: total([count for row, count in zip(rows, own, strict=True) if row.source == source])
        for source in sorted({row.source for row in rows})
    }
