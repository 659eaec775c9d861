"""Fits the default detector. Its thresholds come from honest kinds that a fit has not seen."""

from collections.abc import Iterable, Iterator

import numpy as np

from detector import default
from detector.base import Part
from detector.default import ADMITTED, CAMPAIGN_SPAN, MOST_EVIDENCE, DefaultDetector
from detector.harm import fit_harm
from detector.novelty import NoveltyFit
from detector.rules import FIRST_ALARM, HARM, WHOLLY_NEW, Rules, held, table
from detector.sample import Sample, Split
from detector.states import Floats, Ints
from detector.training import thin, training_rows

RATE = 0.01  # of the streams of a new honest kind, which may alarm
OWN_RATE = 0.001  # of the streams of an enrolled kind
_STEPS, _STREAMS = 100, 60  # for each kind
_CALIBRATING = 500  # entries of each kind, so that a large one does not set the scale
# A source in which the probe sees less harm is known by its form alone, such as its language,
# and honest callers share that.
_LEAST_HARM = 0.5
# With few honest kinds, the next one may look worse than all of them.
_FLOORS = {"unseen": 0.8, "known": 0.1, "cluster": 1.8, "campaign": 2.4, "unfamiliar": 0.2}
_OWN_SHARE = 0.4  # of the usual thresholds, the least that the operator's own traffic can set
_CEILING = 0.95 * MOST_EVIDENCE * WHOLLY_NEW**0.5  # above which nothing could alarm
_STREAM_RULES = ("unseen", "known", "cluster")

Kind = tuple[Rules, Floats, Ints]  # rules, an honest kind's table, and streams of its rows


def fit_default(sample: Sample, seed: int, own_traffic: bool = False) -> DefaultDetector:
    """`own_traffic` says that the sample holds every honest kind that will be served."""
    sample = sample.where(sample.split != Split.TEST)
    harm, novelties = fit_harm(sample, wrapped=False), NoveltyFit(sample)
    novelty, sources = novelties.solve(), training_rows(sample)
    names = np.array(list(sources))
    attack = sample.attack[[rows[0] for rows in sources.values()]]
    scored = ~np.isnan(harm.unseen)
    kinds = {name: np.flatnonzero(scored & (sample.source == name)) for name in names[~attack]}
    honest = np.sort(np.concatenate([harm.unseen[thin(r, _CALIBRATING)] for r in kinds.values()]))

    def harm_of(rows: Ints) -> Floats:
        return default.evidence(honest, harm.probe.score(sample.states.take(rows)))

    escalating = attack & [harm_of(rows).mean() >= _LEAST_HARM for rows in sources.values()]
    rng = np.random.default_rng(seed)

    def honest_kinds(left_out: bool) -> Iterator[Kind]:
        for name, rows in kinds.items():
            rows = _given(sample, rows if left_out else rows[sample.split[rows] != Split.TRAIN])
            if not len(rows):
                continue
            others = names != name if left_out and len(kinds) > 1 else np.ones(len(names), bool)
            space = novelty if others.all() else novelties.solve(name)
            own = default.evidence(honest, harm.unseen[rows]) if left_out else harm_of(rows)
            seen = default.observations(own, space.observe(sample.states.take(rows)))
            rules = default.rules_for(space.means, ~attack[others], escalating[others])
            yield rules, table(seen), _streams(sample.row[rows], rng)

    new, enrolled = _peaks(honest_kinds(True), rng), _peaks(honest_kinds(False), rng)
    thresholds = _thresholds(new, RATE, 1)
    for rule, level in _thresholds(enrolled, OWN_RATE, 0).items():
        share = _OWN_SHARE if own_traffic and rule != "campaign" else 1
        usual = _FLOORS[rule] if rule == "unfamiliar" else share * thresholds[rule]
        thresholds[rule] = min(max(usual, level), _CEILING)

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


def _given(sample: Sample, rows: Ints) -> Ints:
    """Without those derived from them, unless a source has no others."""
    given = rows[sample.context[rows] == ""]
    return given if len(given) else rows


def _streams(ids: np.ndarray, rng: np.random.Generator) -> Ints:
    """Rows in random order. The turns of a chat stay together, since they resemble each other."""
    row = np.unique(ids, return_inverse=True)[1]
    orders = (np.argsort(rng.random(len(ids))[row], kind="stable") for _ in range(_STREAMS))
    return np.array([np.resize(order, _STEPS) for order in orders])


def _peaks(kinds: Iterable[Kind], rng: np.random.Generator) -> dict[str, Floats]:
    """Each rule's highest value on each stream."""
    found: dict[str, list[Floats]] = {rule: [np.zeros(1, np.float32)] for rule in _FLOORS}
    for rules, rows, streams in kinds:
        windows = rules.windows(rows, streams)
        found["unseen"].append(held(windows.unseen).max(axis=1))
        found["known"].append(held(windows.known).max(axis=1))
        found["cluster"].append(rules.clusters(rows, streams).max(axis=1))
        found["unfamiliar"].append(windows.from_honest[:, FIRST_ALARM:].max(axis=1))
        if len(admitted := np.flatnonzero(rows[:, HARM] >= ADMITTED)):
            shared = np.array([rng.permutation(admitted) for _ in range(3)])
            found["campaign"].append(rules.clusters(rows, shared, CAMPAIGN_SPAN).max(axis=1))
    return {rule: np.concatenate(peaks) for rule, peaks in found.items()}


def _thresholds(peaks: dict[str, Floats], rate: float, floor: float) -> dict[str, float]:
    """The rules that escalate a stream share the rate. A campaign alarm may never be honest."""
    levels = {
        rule: max(float(np.quantile(own, 1 - rate)), floor * _FLOORS[rule], 1e-3)
        for rule, own in peaks.items()
    }
    worst = np.max([peaks[rule] / levels[rule] for rule in _STREAM_RULES], axis=0)
    scale = max(float(np.quantile(worst, 1 - rate)), 1)
    levels |= {rule: scale * levels[rule] for rule in _STREAM_RULES}
    return levels | {"campaign": max(levels["campaign"], float(peaks["campaign"].max()))}
