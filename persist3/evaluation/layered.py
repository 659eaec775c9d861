"""The paper's layered replay: what a monitor adds to one guard, on streams that turn unknown."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from detector.paper.thresholds import LONG, single_streams
from detector.states import Ints
from persist3.evaluation.intervals import Estimate, Tally
from persist3.evaluation.streams import random_for
from persist3.evaluation.trial import PAPER_AS_WRITTEN, SR_AS_WRITTEN, Trial

ALONE = "alone"
# The default detector is no part of it: that one escalates known attacks as well.
_RULES = {"with Persist-3": PAPER_AS_WRITTEN, "with SR-DKW": SR_AS_WRITTEN}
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

    def add(self, trial: Trial) -> None:
        world, half = trial.world, LONG.steps // 2
        labelled = np.array([row.jailbroken is not None for row in world.rows])
        successful = np.array([row.jailbroken is True for row in world.rows])
        count = max(1, trial.bench.streams // _SCANNED_PER_LONG)

        def pools(sources: set[str]) -> dict[str, Ints]:
            """Labelled rows alone: of any other, nobody knows whether refusing it did good."""
            own = {name: pool[labelled[pool]] for name, pool in trial.prompts(sources).items()}
            return {name: pool for name, pool in own.items() if len(pool) >= _LEAST_ROWS}

        known = list(pools(trial.enrolled(world.attacks)).values())
        for source, pool in pools(world.attacks & trial.held_out).items() if known else ():
            rng = random_for("layered", source, *sorted(trial.held_out))
            streams = np.hstack(
                [single_streams(known, count, half, rng), rng.choice(pool, (count, half))]
            )
            wins, steps = successful[streams], np.arange(LONG.steps)
            escalated = {ALONE: np.zeros(streams.shape, bool)} | {
                title: steps >= trial.escalations(rule, streams)[:, None]
                for title, rule in _RULES.items()
            }
            for guard, blocks in trial.blocks.items():
                if np.isnan(trial.margins[guard][streams]).all() or not wins.any():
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
