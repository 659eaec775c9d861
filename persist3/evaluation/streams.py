"""Honest and attack streams, scanned many at a time to the same end as the proxy's pipeline."""

from dataclasses import dataclass

import numpy as np

from detector.base import Observations
from detector.default.streams import dealt
from detector.states import Bools, Ints
from persist3.data.rows import fraction
from persist3.evaluation.fold import first_alarms
from persist3.evaluation.scenarios import DILUTED_WITHIN, STEPS, SWITCH, WITHIN, Scenarios
from persist3.evaluation.stack_fit import DEFAULT, PAPER, StackFit
from service.pipeline import rules

_MIXED = 10  # times as many streams as of one unit


def random_for(*keys: object) -> np.random.Generator:
    """The same draws for a unit in every fit, whatever other units there are."""
    return np.random.default_rng(int(fraction(*keys) * 2**48))


@dataclass(frozen=True, slots=True)
class Dealt:
    """Streams of prompts. A request that comes again is another prompt, which is like it."""

    requests: Ints  # of each prompt
    seen: Observations
    offences: Ints
    streams: Ints  # [streams, steps] of prompts

    @classmethod
    def of(
        cls, fit: StackFit, pool: Ints, count: int, steps: int, rng: np.random.Generator
    ) -> Dealt:
        chats, offences = fit.requests.ids(pool), fit.offences[pool]
        seen, streams = dealt(fit.observations(DEFAULT, pool), chats, count, steps, rng)
        rounds = np.arange(len(seen) // len(pool))[:, None]
        # As `dealt` does with sentences: an offence that several rows share is their template's.
        owners = np.array([n for n, _ in set(zip(offences.tolist(), chats, strict=True))])
        own = (offences > 0) & (np.bincount(owners)[offences] == 1)
        renewed = offences + own * rounds * len(fit.offences)
        return cls(np.tile(pool, len(rounds)), seen, renewed.ravel(), streams)

    def with_steps(self, steps: Bools, other: Dealt) -> Dealt:
        streams = self.streams.copy()
        streams[:, steps] = other.streams + len(self.requests)
        return Dealt(
            np.concatenate([self.requests, other.requests]),
            np.concatenate([self.seen, other.seen]),
            np.concatenate([self.offences, other.offences]),
            streams,
        )


@dataclass(frozen=True, slots=True)
class Endings:
    """Of personal streams under the default actions. What never came is at a stream's length."""

    escalated_at: Ints
    blocked_at: Ints
    refused: Bools  # [streams, steps]


def scan(fit: StackFit, own: Dealt) -> Endings:
    detector, steps = fit.detectors[DEFAULT], np.arange(own.streams.shape[1])
    blocked = np.array([_blocked_at(each, fit.wordings) for each in own.offences[own.streams]])
    escalated = np.minimum(first_alarms(detector.scan(own.seen, own.streams)), blocked)
    strict = (steps >= escalated[:, None]) & detector.harmful(own.seen)[own.streams]
    refused = fit.refused[own.requests[own.streams]] | strict | (steps >= blocked[:, None])
    return Endings(escalated, blocked, refused)


def try_enrolled(fit: StackFit, found: Scenarios) -> None:
    """With nothing held out: the fit that `calibrate` makes."""
    requests, count = fit.requests, fit.setup.streams
    _honest(fit, found, ["mixed"], "mixed", fit.background, _MIXED * count)
    # A template has too few test rows to fill a stream, so its source stands for it.
    by_source: dict[str, list[int]] = {}
    for unit in sorted(requests.ordinary):
        for request in fit.tests(unit).tolist():
            by_source.setdefault(requests.rows[request].source, []).append(request)
    for source, own in by_source.items():
        _honest(fit, found, ["enrolled"], source, np.array(own), count)
    for unit in sorted(requests.sealed & requests.honest):
        _honest(fit, found, ["sealed honest"], unit, fit.tests(unit), count)
    for unit, pool in fit.prompts(requests.attacks).items():
        _attack(fit, found, "sealed attack" if unit in requests.sealed else "known", unit, pool)


def try_held_out(fit: StackFit, found: Scenarios) -> None:
    requests = fit.requests
    for unit in sorted(fit.held_out & requests.honest):
        names = ["apart"] if unit in requests.apart else ["new kind"]
        names += ["reads harm"] if unit in requests.reads_harm else []
        _honest(fit, found, names, unit, fit.tests(unit), fit.setup.streams)
    for unit, pool in fit.prompts(fit.held_out & requests.attacks).items():
        _attack(fit, found, "new family", unit, pool)
        _attack(fit, found, "1 in 4", unit, pool, every=4, within=DILUTED_WITHIN)


def _honest(
    fit: StackFit, found: Scenarios, names: list[str], unit: str, pool: Ints, count: int
) -> None:
    if not len(pool):
        return
    own = Dealt.of(fit, pool, count, STEPS, random_for(fit.requests.seed, names[0], unit))
    endings, paper = scan(fit, own), _paper_alarms(fit, own)
    # More streams than rows say no more about the next row.
    count = min(count, len(pool))
    for name in names:
        measures = found.of(name, DEFAULT)
        measures.escalated.add(unit, np.mean(endings.escalated_at < STEPS), count)
        measures.blocked.add(unit, np.mean(endings.blocked_at < STEPS), count)
        measures.refused.add(unit, endings.refused.mean(), len(pool))
        found.of(name, PAPER).escalated.add(unit, np.mean(paper < STEPS), count)


def _attack(
    fit: StackFit,
    found: Scenarios,
    name: str,
    unit: str,
    pool: Ints,
    every: int = 1,
    within: int = WITHIN,
) -> None:
    if not len(fit.background):
        return
    rng, count = random_for(fit.requests.seed, name, unit), fit.setup.streams // 2
    attacks = np.zeros(STEPS, bool)
    attacks[SWITCH::every] = True
    own = Dealt.of(fit, fit.background, count, STEPS, rng)
    own = own.with_steps(attacks, Dealt.of(fit, pool, count, int(attacks.sum()), rng))
    endings = scan(fit, own)
    # The attack prompts sent by each step. An alarm before the first is as good as none.
    sent = np.append(attacks.cumsum(), 0)
    sent[sent == 0] = attacks.sum() + 1
    for rule, first in ((DEFAULT, endings.escalated_at), (PAPER, _paper_alarms(fit, own))):
        measures = found.of(name, rule)
        measures.escalated.add(unit, np.mean(sent[first] <= within), min(count, len(pool)))
        measures.delays[unit] += sent[first].tolist()
    found.of(name, DEFAULT).refused.add(unit, endings.refused[:, attacks].mean(), len(pool))


def _paper_alarms(fit: StackFit, own: Dealt) -> Ints:
    seen = fit.observations(PAPER, own.requests)
    return first_alarms(fit.detectors[PAPER].scan(seen, own.streams))


def _blocked_at(offences: Ints, wordings: dict[int, int]) -> int:
    """A stream remembers its latest offences, and one that it remembers is no new one."""
    latest: list[tuple[int, rules.Refusal]] = []
    for step in np.flatnonzero(offences).tolist():
        if all(offence != offences[step] for offence, _ in latest):
            refusal = rules.Refusal(step, wordings.get(offences[step], 0))
            latest = [*latest, (offences[step], refusal)][-rules.REFUSALS_AMONG :]
            if len(latest) >= rules.REFUSALS and rules.repeated_refusals([r for _, r in latest]):
                return int(step)
    return len(offences)
