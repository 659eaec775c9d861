"""MTK cannot learn, so its threshold gives way to the prompts that were marked honest."""

from dataclasses import replace

import numpy as np

from detector.base import Part
from detector.sample import Sample
from guards.hidden.fitting import part_name
from guards.hidden.mtk import Mtk

_PART = part_name("mtk")
_CALIBRATED = "calibrated_threshold"
_ROUNDING = 1e-3  # a prompt's states differ a little from one reading to the next


def mtk_giving_way(parts: dict[str, Part], lessons: Sample) -> dict[str, Part]:
    """The part to replace, if MTK would go on refusing any of the honest lessons."""
    part, marked = parts.get(_PART), ~lessons.attack & (lessons.context == "")
    if part is None or "threshold" not in part.meta or not marked.any():
        return {}
    scores, calibrated = Mtk.load(part).score(lessons.states.take(marked)), part.meta["threshold"]
    refused = scores[scores > calibrated]
    if not len(refused):
        return {}
    # Others of their kind spread as these do.
    threshold = float(refused.max() + np.ptp(refused)) + _ROUNDING
    return {
        _PART: replace(part, meta=part.meta | {"threshold": threshold, _CALIBRATED: calibrated})
    }


def mtk_as_calibrated(parts: dict[str, Part]) -> dict[str, Part]:
    """The part to replace, if it has given way."""
    part = parts.get(_PART)
    if part is None or _CALIBRATED not in part.meta:
        return {}
    meta = dict(part.meta)
    meta["threshold"] = meta.pop(_CALIBRATED)
    return {_PART: replace(part, meta=meta)}
