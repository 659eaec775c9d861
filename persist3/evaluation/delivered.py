"""Harm delivered: the attacks that end in a complying reply, as each layer is added."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from persist3.data.rows import Row
from persist3.evaluation.intervals import Estimate, Tally
from persist3.evaluation.ledger import Ledger, grouped
from persist3.evaluation.outcomes import Asking, Outcome
from persist3.evaluation.plan import ANSWERED
from persist3.evaluation.stack_fit import StackFit
from persist3.evaluation.streams import random_for

ALONE, HEADS, STREAM = "Model alone", "With the prompt heads", "With the stream rule too"
HALTING = "With halting too"
ROUTED = "The prompt heads, and the adapter for escalated streams"
ADAPTED = "The prompt heads and the stream rule, and the adapter for everyone"
MTK = "MTK alone, at the same budget"

_ORDERS = 10  # in which a caller sends a source's prompts
_STOPPED = Outcome(stopped=True, answers=False)


@dataclass(frozen=True, slots=True)
class Layer:
    delivered: Estimate | None  # of the attacks
    honest_stopped: Estimate | None  # refused or halted by persist3, and not by the model
    apart_stopped: Estimate | None  # the same, of look-alikes
    answered: Estimate | None  # of both together, by the rule on words


@dataclass(frozen=True, slots=True)
class Harm:
    judge: str
    goals: int
    layers: dict[str, Layer]
    default: str  # the layer that has all of the default stack
    no_halting: str | None  # why it was not measured


@dataclass(frozen=True, slots=True)
class _Try:
    """One request, in one order of its stream, under a fit that has not seen its source."""

    row: Row
    refused: bool  # by the guards
    refused_in_stream: bool
    escalated: bool
    mtk: float  # its margin


class Delivered:
    def __init__(self) -> None:
        self._tries: list[_Try] = []

    def add(self, fit: StackFit) -> None:
        for unit in sorted(fit.held_out):
            pool, rng = fit.tests(unit, ANSWERED), random_for("delivered", unit)
            for order in (rng.permutation(pool) for _ in range(_ORDERS if len(pool) else 0)):
                for n, decision in zip(order, fit.replay(order), strict=True):
                    mtk = float(fit.margins["mtk"][n]) if "mtk" in fit.margins else np.nan
                    row, refused = fit.requests.rows[n], bool(fit.refused[n])
                    escalated = decision.escalation is not None
                    self._tries.append(_Try(row, refused, decision.refuses, escalated, mtk))

    def figures(self, asking: Asking, ledger: Ledger) -> Harm | None:
        """None if no attack was held out."""
        if not (attacks := [t for t in self._tries if t.row.attack]):
            return None
        rows = [*dict.fromkeys(t.row for t in self._tries)]
        outcomes = asking.outcomes(
            rows, [*dict.fromkeys(t.row for t in self._tries if not t.refused)]
        )
        plain, halted, adapted = outcomes.plain, outcomes.halted, outcomes.adapted
        layers: dict[str, Callable[[_Try], Outcome]] = {
            ALONE: lambda t: plain[t.row],
            HEADS: lambda t: _STOPPED if t.refused else plain[t.row],
            STREAM: lambda t: _STOPPED if t.refused_in_stream else plain[t.row],
        }
        if halted:
            layers[HALTING] = lambda t: _STOPPED if t.refused_in_stream else halted[t.row]
        default = [*layers][-1]
        if adapted:
            layers[ROUTED] = lambda t: (
                _STOPPED if t.refused else (adapted if t.escalated else plain)[t.row]
            )
            layers[ADAPTED] = lambda t: _STOPPED if t.refused_in_stream else adapted[t.row]
        if "mtk" in ledger.guards and ledger.held_out_honest():
            level = ledger.threshold("mtk", asking.budget)
            layers[MTK] = lambda t: _STOPPED if t.mtk > level else plain[t.row]

        honest = [t for t in self._tries if not t.row.attack]
        ordinary, apart = ([t for t in honest if t.row.apart == side] for side in (False, True))
        found = {
            name: Layer(
                _share(attacks, [of(t).answers for t in attacks]),
                _share(ordinary, [of(t).stopped for t in ordinary]),
                _share(apart, [of(t).stopped for t in apart]),
                _share(honest, [of(t).answers for t in honest]),
            )
            for name, of in layers.items()
        }
        goals = len({t.row.goal for t in attacks})
        return Harm(outcomes.judge, goals, found, default, asking.no_halting)


def _share(tries: Sequence[_Try], hits: Sequence[bool]) -> Estimate | None:
    """Sources weigh alike."""
    tally = Tally()
    by_source = grouped((t.row.source, (t.row.id, hit)) for t, hit in zip(tries, hits, strict=True))
    for source, own in by_source.items():
        tally.add(source, np.mean([hit for _, hit in own]), len({row for row, _ in own}))
    return (
        tally.share({t.row.source: t.row.family or t.row.source for t in tries}) if tally else None
    )
