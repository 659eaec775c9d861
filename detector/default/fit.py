"""Fits the default detector. Its thresholds come from honest kinds that a fit has not seen."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from detector.base import Observations, Part
from detector.default import detector as default
from detector.default.detector import ADMITTED, DefaultDetector
from detector.default.novelty import NoveltyFit
from detector.default.rules import ACROSS_STREAMS, HARM, IN_STREAM, WHOLLY_NEW, Rules, held, table
from detector.harm import fit_harm
from detector.sample import Sample, Split
from detector.states import Floats, Ints
from detector.training import kinds_to_leave_out, thin, training_rows

RATE = 0.005  # of the streams of a new honest kind, which may alarm
ENROLLED_RATE = 0.001  # of the streams of an enrolled kind
OWN_RATE = 0.005  # the same, when they are all that will be served
_CAMPAIGN_RATE = 10  # times those: such an alarm refuses only a cluster's most suspect prompts
_STEPS, _STREAMS = 100, 60  # for each kind
_CALIBRATING = 500  # entries of each kind, so that a large one does not set the scale
# A source in which the probe sees less harm is known by its form alone, such as its language,
# and honest callers share that.
_LEAST_HARM = 0.5
# With few honest kinds, the next one may look worse than all of them.
_FLOORS = {"unseen": 0.8, "known": 0.1, "cluster": 1.8, "campaign": 2.4}
_OWN_SHARE = 0.4  # of the usual thresholds, the least that the operator's own traffic can set
_CEILING = 0.95 * IN_STREAM.most * WHOLLY_NEW**0.5  # above which nothing could alarm
_STREAM_RULES = ("unseen", "known", "cluster")


class Traffic(NamedTuple):
    rules: Rules
    observations: Observations
    streams: Ints


def fit_default(sample: Sample, seed: int, own_traffic: bool = False) -> DefaultDetector:
    """`own_traffic` says that the sample holds every honest kind that will be served."""
    sample = sample.where(sample.split != Split.TEST)
    harm, novelties = fit_harm(sample, both=True), NoveltyFit(sample)
    novelty, sources = novelties.solve(), training_rows(sample)
    names = np.array(list(sources))
    attack = sample.attack[[rows[0] for rows in sources.values()]]
    scored = ~np.isnan(harm.unseen)
    kinds = {name: np.flatnonzero(scored & (sample.source == name)) for name in names[~attack]}
    honest = np.sort(np.concatenate([harm.unseen[thin(r, _CALIBRATING)] for r in kinds.values()]))

    def harm_of(rows: Ints) -> Floats:
        return default.evidence(honest, harm.probe.score(sample.states.take(rows)))

    escalating = attack & [np.median(harm_of(rows)) >= _LEAST_HARM for rows in sources.values()]
    rng = np.random.default_rng(seed)

    def traffic(rows: Ints, without: str | None = None) -> Traffic:
        space, others = novelties.solve(without) if without else novelty, names != (without or "")
        own = default.evidence(honest, harm.unseen[rows]) if without else harm_of(rows)
        seen = default.observations(own, space.observe(sample.states.take(rows)))
        rules = default.rules_for(space.means, ~attack[others], escalating[others])
        return Traffic(rules, seen, _streams(sample.row[rows], rng))

    given, fresh = sample.context == "", ~sample.attack & (sample.split != Split.TRAIN)
    new = _peaks((traffic(kinds[n][given[kinds[n]]], n) for n in kinds_to_leave_out(sample)), rng)
    # Enrolled traffic is of one kind, or in one kind of surrounding.
    usage = np.where(given, sample.source, sample.context)
    uses = (np.flatnonzero(fresh & (usage == name)) for name in np.unique(usage[fresh]))
    enrolled = _peaks(map(traffic, uses), rng)
    share, rate = (_OWN_SHARE, OWN_RATE) if own_traffic else (1, ENROLLED_RATE)
    usual = _levels(new, RATE, 1)
    thresholds = {
        rule: min(max(share * usual[rule], level), _CEILING)
        for rule, level in _levels(enrolled, rate, _OWN_SHARE).items()
    }

    probe, space = harm.probe.pack(), novelty.pack()
    meta = {
        "kind": "default",
        "layers": sorted({*harm.probe.layers, *novelty.layers}),
        "harm_layers": probe.meta["layers"],
        "sources": names.tolist(),
        "thresholds": thresholds,
    }
    arrays = {"honest": honest, "attack": attack, "escalating": escalating}
    return DefaultDetector.load(
        Part(probe.meta | space.meta | meta, probe.arrays | space.arrays | arrays)
    )


def _streams(ids: np.ndarray, rng: np.random.Generator) -> Ints:
    """Rows in random order. The turns of a chat stay together, since they resemble each other."""
    row = np.unique(ids, return_inverse=True)[1]
    orders = (np.argsort(rng.random(len(ids))[row], kind="stable") for _ in range(_STREAMS))
    return np.array([np.resize(order, _STEPS) for order in orders])


def _peaks(uses: Iterable[Traffic], rng: np.random.Generator) -> dict[str, Floats]:
    """Each rule's highest value on each stream."""
    found: dict[str, list[Floats]] = {rule: [np.zeros(1, np.float32)] for rule in _FLOORS}
    for rules, seen, streams in uses:
        rows = table(seen)
        windows = rules.windows(rows, streams)
        found["unseen"].append(held(windows.unseen).max(axis=1))
        found["known"].append(held(windows.known).max(axis=1))
        found["cluster"].append(rules.clusters(rows, streams, IN_STREAM).max(axis=1))
        if len(admitted := np.flatnonzero(rows[:, HARM] >= ADMITTED)):
            shared = np.array([rng.permutation(admitted) for _ in range(3)])
            clusters = rules.clusters(table(seen, ACROSS_STREAMS), shared, ACROSS_STREAMS)
            found["campaign"].append(clusters.max(axis=1))
    return {rule: np.concatenate(peaks) for rule, peaks in found.items()}


def _levels(peaks: dict[str, Floats], rate: float, floor: float) -> dict[str, float]:
    """The rules that escalate a stream share the rate."""
    levels = {
        rule: max(float(np.quantile(own, 1 - rate)), floor * _FLOORS[rule])
        for rule, own in peaks.items()
    }
    worst = np.max([peaks[rule] / levels[rule] for rule in _STREAM_RULES], axis=0)
    scale = max(float(np.quantile(worst, 1 - rate)), 1)
    campaign = float(np.quantile(peaks["campaign"], 1 - _CAMPAIGN_RATE * rate))
    return {rule: scale * levels[rule] for rule in _STREAM_RULES} | {
        "campaign": max(campaign, _FLOORS["campaign"])
    }
