"""Every detector that a bundle holds, under the names of the setting `monitor`."""

from detector.base import Detector, Part
from detector.default import DefaultDetector, fit_default
from detector.paper import fit_paper, load_paper
from detector.sample import Sample


def fit_detectors(sample: Sample, seed: int) -> dict[str, Part]:
    return {"default": fit_default(sample, seed).pack(), **fit_paper(sample, seed)}


def load_detector(part: Part) -> Detector:
    return load_paper(part) if part.meta["kind"] == "paper" else DefaultDetector.load(part)
