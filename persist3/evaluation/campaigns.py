"""One attack from many identities under one key, put through the proxy's own pipeline."""

from collections import defaultdict

import numpy as np

from persist3.evaluation.intervals import Estimate, Tally
from persist3.evaluation.stack_fit import StackFit
from persist3.evaluation.streams import random_for

IDENTITIES, ONE_IN = 60, 5


class Campaigns:
    def __init__(self) -> None:
        self._tallies: dict[str, Tally] = defaultdict(Tally)

    def add(self, fit: StackFit) -> None:
        """Every request has a user id of its own, so no stream ever fills a window."""
        attacks = np.arange(IDENTITIES * ONE_IN) % ONE_IN == ONE_IN - 1
        units = fit.held_out & fit.requests.attacks if len(fit.background) else ()
        for unit, pool in fit.prompts(units).items():
            rng = random_for(fit.requests.seed, "campaign", unit)
            stream = np.resize(rng.permutation(fit.background), len(attacks))
            stream[attacks] = np.resize(rng.permutation(pool), IDENTITIES)
            decisions = fit.replay(stream, [str(user) for user in range(len(stream))])
            # A refusal keeps its first cause, so these are the ones that no guard made.
            extra = np.array([each.cause == "campaign" for each in decisions])
            alarms = (e.alarm.reason for each in decisions for _, e in each.raised)
            for name, hits in (
                ("caught", np.array(["campaign" in alarms])),
                ("extra attacks refused", extra[attacks]),
                ("extra honest refused", extra[~attacks]),
            ):
                self._tallies[name].add(unit, hits.mean(), len(hits))

    def figures(self, families: dict[str, str]) -> dict[str, Estimate]:
        return {name: tally.share(families) for name, tally in self._tallies.items()}
