"""Rows and their states in, a bundle out. Needs no model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from detector.base import Part
from detector.catalogue import fit_detectors, load_detector
from detector.sample import FitError, Sample
from guards.conversation import Shape
from guards.hidden.fitting import fit_guards
from guards.settings import GuardSettings
from persist3.data.rows import Row
from persist3.data.sampling import Loaded, build_sample
from persist3.fitting.memory import PART, Memory
from persist3.fitting.plan import Recipe
from persist3.fitting.rates import measure
from service.models.bundle import Bundle, Manifest, Source


def fit_bundle(
    loaded: Loaded,
    guards: GuardSettings | None = None,
    recipe: Recipe | None = None,
    text_guards: Mapping[str, Part] | None = None,
) -> Bundle:
    """Fit each shape that the rows have. The recorded error rates are those of chats."""
    guards, recipe = guards or GuardSettings(), recipe or Recipe()
    samples = samples_by_shape(loaded, recipe.seed)
    parts = {}
    for shape, sample in samples.items():
        try:
            parts[shape] = _fit_parts(sample, guards, recipe) | dict(text_guards or {})
        except FitError as error:
            raise error if shape == "chat" else FitError(f"For --shape {shape}: {error}") from None
    detector = load_detector(parts["chat"]["detector.default"])
    read = {n for own in parts.values() for part in own.values() for n in part.meta["layers"]}
    layers = tuple(sorted(read))
    for shape, own in parts.items():
        own[PART] = Memory.fit(samples[shape], layers, own, guards, recipe.seed).pack()
    manifest = Manifest(
        model=loaded.info.name,
        backend=loaded.backend,
        depth=loaded.info.depth,
        width=loaded.info.width,
        layers=layers,
        sources=_sources(loaded.rows),
        measured=measure(samples["chat"], detector, parts["chat"], guards, recipe.seed),
        recipe=recipe.recorded(),
    )
    return Bundle(manifest, loaded.reference, parts)


def samples_by_shape(loaded: Loaded, seed: int) -> dict[Shape, Sample]:
    sample = build_sample(loaded.rows, loaded.states, seed)
    shapes = [row.conversation.shape for row in loaded.rows]
    return {shape: sample.where(np.array(shapes) == shape) for shape in sorted(set(shapes))}


def _fit_parts(sample: Sample, guards: GuardSettings, recipe: Recipe) -> dict[str, Part]:
    detectors = fit_detectors(sample, recipe.seed, recipe.own_traffic)
    parts = {f"detector.{monitor}": part for monitor, part in detectors.items()}
    return parts | fit_guards(sample, guards, recipe.seed)


def _sources(rows: Sequence[Row]) -> list[Source]:
    ids = defaultdict(set)
    for row in rows:
        ids[row.attack, row.source].add(row.id)
    return [
        Source(name=name, kind="attack" if attack else "benign", rows=len(own))
        for (attack, name), own in sorted(ids.items())
    ]
