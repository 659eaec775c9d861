"""Every detector that a bundle holds, under the names of the setting `monitor`."""

from detector.base import Detector, Part
from detector.default.detector import DefaultDetector
from detector.default.fit import fit_default
from detector.paper.detector import fit_paper, load_paper
from detector.sample import Sample


def fit_detectors(sample: Sample, seed: int, own_traffic: bool = False) -> dict[str, Part]:
    # The paper's monitors go first: they need more rows, so their message names the larger count.
    detectors: dict[str, Detector] = {**fit_paper(sample, seed)}
    detectors["default"] = fit_default(sample, seed, own_traffic)
    return {name: detector.pack() for name, detector in detectors.items()}


def load_detector(part: Part) -> Detector:
    return load_paper(part) if part.meta["kind"] == "paper" else DefaultDetector.load(part)
