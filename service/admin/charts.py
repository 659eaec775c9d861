"""Coordinates for the console's two charts. The templates draw them as SVG."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from service.admin.schemas import Hour
from service.review.traffic import HOUR

Data = dict[str, Any]
# The plot's place in a view box of 640 by 220.
LEFT, RIGHT, TOP, BOTTOM = 48, 624, 16, 188


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    step: float

    @classmethod
    def around(cls, values: Sequence[float]) -> Scale:
        """From round number to round number, with zero on it."""
        low, high = min(0, *values), max(0, *values)
        rough = (high - low or 4) / 4
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough)
        return cls(math.floor(low / step) * step, (math.floor(high / step) + 1) * step, step)

    def y(self, value: float) -> float:
        return round(BOTTOM - (value - self.low) / (self.high - self.low) * (BOTTOM - TOP), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        steps = range(round(self.low / self.step), round(self.high / self.step) + 1)
        return [(self.y(n * self.step), f"{n * self.step:,.10g}") for n in steps]


def evidence_chart(evidence: Sequence[float | None], threshold: float) -> Data | None:
    """Prompts from before the monitor's first decision have no evidence, and no point."""
    known = {n: v for n, v in enumerate(evidence, 1) if v is not None and math.isfinite(v)}
    if not known:
        return None
    scale = Scale.around([*known.values(), threshold])
    width, every = (RIGHT - LEFT) / len(evidence), math.ceil(len(evidence) / 16)
    points = [
        {
            "x": round(LEFT + (number - 0.5) * width, 1),
            "y": scale.y(value),
            "number": number,
            "value": value,
            "over": value >= threshold,
            "labelled": number % every == 0,
        }
        for number, value in known.items()
    ]
    return {"points": points, "ticks": scale.ticks, "threshold": scale.y(threshold)}


def traffic_chart(hours: Sequence[Hour]) -> Data:
    """The last 24 hours, the present one last."""
    counts = {hour.at: hour.counts for hour in hours}
    starts = [(time.time() // HOUR - back) * HOUR for back in reversed(range(24))]
    totals = [sum(counts.get(start, {}).values()) for start in starts]
    refused = [counts.get(start, {}).get("refused", 0) for start in starts]
    scale, width = Scale.around([*totals, 4]), (RIGHT - LEFT) / 24
    bars = [
        {
            "x": round(LEFT + index * width + 3, 1),
            "hour": time.strftime("%H:%M", time.gmtime(start)),
            "total": totals[index],
            "refused": refused[index],
            "total_y": scale.y(totals[index]),
            "refused_y": scale.y(refused[index]),
        }
        for index, start in enumerate(starts)
    ]
    return {"bars": bars, "ticks": scale.ticks, "total": sum(totals), "refused": sum(refused)}
