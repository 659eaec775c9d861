"""Every detector that a bundle holds, under the names of the setting `monitor`."""

from collections.abc import Mapping

from detector import format1
from detector.base import Detector, Part
from detector.default.detector import DefaultDetector
from detector.default.fit import fit_default
from detector.default.harm import HarmOfHeads
from detector.heads.fit import HeadsFit
from detector.heads.heads import PART, Heads
from detector.paper.detector import fit_paper, load_paper
from detector.sample import Sample

BUDGET = 0.004  # of honest requests that the guards may refuse, by default
STREAM_RATE = 0.008  # of honest streams of 100 requests that may alarm, by default


def detector_part(monitor: str) -> str:
    return f"detector.{monitor}"


def fit_detectors(sample: Sample, heads: HeadsFit, seed: int) -> dict[str, Part]:
    parts = {name: detector.pack() for name, detector in fit_paper(sample, seed).items()}
    parts["default"] = fit_default(sample, heads, seed)
    return {detector_part(name): part for name, part in parts.items()}


def load_detector(
    parts: Mapping[str, Part],
    monitor: str = "default",
    rate: float = STREAM_RATE,
    budget: float = BUDGET,
) -> Detector:
    part = parts[detector_part(monitor)]
    if part.meta["kind"] == "paper":
        return load_paper(part)
    harm = HarmOfHeads(Heads.load(parts[PART])) if PART in parts else format1.Probe.load(part)
    return DefaultDetector.load(part, harm, rate, budget)
