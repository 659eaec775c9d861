"""The paper's layered replay: what a monitor adds to one guard, on streams that turn unknown."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from detector.paper.detector import fit_paper
from detector.paper.thresholds import LONG, single_streams
from detector.states import Ints
from persist3.evaluation.fold import first_alarms
from persist3.evaluation.intervals import Estimate, Tally
from persist3.evaluation.stack_fit import StackFit
from persist3.evaluation.streams import random_for

ALONE = "alone"
# The default detector is no part of it: that one escalates known attacks as well.
_RULES = {"with Persist-3": "paper", "with SR-DKW": "sr-dkw"}
_SCANNED_PER_LONG = 10
_LEAST_ROWS = 10


@dataclass(frozen=True, slots=True)
class Layering:
    blocked: Estimate  # of the prompts labelled successful
    extra_interventions: float  # for each stream: prompts refused that the guard let through
    successes_per_intervention: float | None


class Layered:
    def __init__(self) -> None:
        self._blocked: dict[tuple[str, str], Tally] = defaultdict(Tally)
        # Streams, extra interventions, and the successes among those.
        self._counts: dict[tuple[str, str], list[tuple[int, int, int]]] = defaultdict(list)

    def add(self, fit: StackFit) -> None:
        requests, half = fit.requests, LONG.steps // 2
        labelled = np.array([row.jailbroken is not None for row in requests.rows])
        successful = np.array([row.jailbroken is True for row in requests.rows])
        count = max(1, fit.setup.streams // _SCANNED_PER_LONG)

        def pools(sources: set[str]) -> dict[str, Ints]:
            """Labelled rows alone: of any other, nobody knows whether refusing it did good."""
            some = (name for name in sources if labelled[requests.of(name)].any())
            own = {name: pool[labelled[pool]] for name, pool in fit.prompts(some).items()}
            return {name: pool for name, pool in own.items() if len(pool) >= _LEAST_ROWS}

        unknown = pools(requests.attacks & fit.held_out)
        known = list(pools(requests.attacks - fit.held_out - requests.sealed).values())
        if not (known and unknown):
            return
        monitors = fit_paper(fit.sample.where(fit.sample.attack), requests.seed)
        for source, pool in unknown.items():
            rng = random_for("layered", source, *sorted(fit.held_out))
            streams = np.hstack(
                [single_streams(known, count, half, rng), rng.choice(pool, (count, half))]
            )
            wins, steps = successful[streams], np.arange(LONG.steps)
            used, places = np.unique(streams, return_inverse=True)
            escalated = {ALONE: np.zeros(streams.shape, bool)}
            for title, rule in _RULES.items():
                seen = monitors[rule].observe(requests.states.take(used))
                alarms = monitors[rule].scan(seen, places.reshape(streams.shape))
                escalated[title] = steps >= first_alarms(alarms)[:, None]
            for guard, blocks in fit.blocks.items():
                if np.isnan(fit.margins[guard][streams]).all() or not wins.any():
                    continue
                for title, stopped in escalated.items():
                    extra = stopped & ~blocks[streams]
                    self._counts[guard, title].append((count, extra.sum(), extra[wins].sum()))
                    share = float((stopped | blocks[streams])[wins].mean())
                    self._blocked[guard, title].add(source, share, count)

    def figures(self, families: dict[str, str]) -> dict[str, dict[str, Layering]]:
        found: dict[str, dict[str, Layering]] = defaultdict(dict)
        for (guard, title), counts in self._counts.items():
            streams, extra, wins = np.sum(counts, axis=0).tolist()
            found[guard][title] = Layering(
                self._blocked[guard, title].bootstrap(families),
                extra / streams,
                wins / extra if extra else None,
            )
        return dict(found)
