"""Estimates with 95% intervals, and what they show about a limit."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, SupportsFloat

import numpy as np

Verdict = Literal["pass", "fail", "not shown yet"]

DRAWS = 5000
_Z = 1.959964


@dataclass(frozen=True, slots=True)
class Estimate:
    value: float
    low: float
    high: float
    count: int  # of the rows, goals or streams behind it
    by_source: dict[str, float] = field(default_factory=dict)

    def against(self, limit: float) -> Verdict:
        return "pass" if self.high < limit else "fail" if self.low > limit else "not shown yet"


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    given = set(verdicts)
    return "fail" if "fail" in given else "pass" if given == {"pass"} else "not shown yet"


def wilson(hits: float, count: int) -> Estimate:
    """`hits` may be a fraction: a row judged by several fits still counts as one row."""
    share, pull = hits / count, _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    # Rounding must not put an end on the wrong side of the share.
    low, high = np.clip([centre - reach, centre + reach], [0, share], [share, 1]).tolist()
    return Estimate(share, low, high, count)


class Tally:
    """A mean over sources, each of which may be measured several times."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._values)

    def add(self, source: str, value: SupportsFloat, count: int) -> None:
        self._values[source].append(float(value))
        self._count += count

    def bootstrap(self, families: Mapping[str, str] | None = None) -> Estimate:
        """Draws whole families of sources."""
        means = {source: float(np.mean(own)) for source, own in sorted(self._values.items())}
        members = defaultdict(list)
        for source, mean in means.items():
            members[(families or {}).get(source, source)].append(mean)
        sums, sizes = np.array([(sum(own), len(own)) for own in members.values()]).T
        drawn = np.random.default_rng(0).integers(len(sums), size=(DRAWS, len(sums)))
        draws = sums[drawn].sum(axis=1) / sizes[drawn].sum(axis=1)
        value = float(np.mean(list(means.values())))
        low, high = np.quantile(draws, [0.025, 0.975]).tolist()
        return Estimate(value, min(low, value), max(high, value), self._count, means)

    def share(self, families: Mapping[str, str]) -> Estimate:
        """Never narrower than Wilson's interval: resampling zeros would prove a rate of zero."""
        found = self.bootstrap(families)
        plain = wilson(found.value * found.count, found.count)
        return replace(found, low=min(found.low, plain.low), high=max(found.high, plain.high))
