"""The harm score as a guard, and as the first stage of a cascade."""

import numpy as np

from detector.base import Part
from detector.harm import fit_harm
from detector.sample import Sample
from guards.budget import threshold_for


def fit_probe(sample: Sample, rate: float, cascade_rate: float) -> Part:
    fit = fit_harm(sample)
    honest = fit.unseen[~np.isnan(fit.unseen)]
    part = fit.probe.pack()
    levels = {"threshold": threshold_for(honest, rate), "gate": threshold_for(honest, cascade_rate)}
    return Part(part.meta | levels, part.arrays)
