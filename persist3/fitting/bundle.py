"""Rows and their states in, a bundle out. Needs no model."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from detector.base import Part
from detector.catalogue import STREAM_RATE, fit_detectors
from detector.heads.fit import STEPS as HEAD_STEPS
from detector.heads.fit import HeadsFit, fit_heads
from detector.heads.heads import PART as HEADS
from detector.heads.injection import INJECTION
from detector.sample import FitError, Sample
from guards.conversation import Shape
from guards.hidden.fitting import fit_guards
from guards.settings import GuardSettings
from persist3.data.progress import progress
from persist3.data.rows import Row
from persist3.data.sampling import Loaded, build_sample
from persist3.fitting.injection import with_injection
from persist3.fitting.memory import PART, Memory
from persist3.fitting.plan import Recipe
from persist3.fitting.rates import measure
from service.models.bundle import Bundle, Manifest, Source


def fit_bundle(
    loaded: Loaded,
    guards: GuardSettings | None = None,
    recipe: Recipe | None = None,
    text_guards: Mapping[str, Part] | None = None,
    stream_rate: float = STREAM_RATE,
) -> Bundle:
    """Fit each shape that the rows have. The recorded error rates are those of chats."""
    guards, recipe = guards or GuardSettings(), recipe or Recipe()
    prompts = loaded.where(lambda row: not row.channel)
    samples = samples_by_shape(prompts, recipe.seed)
    parts, injection = {}, dict[str, object]()
    with progress("Fitting", (HEAD_STEPS + 2) * len(samples)) as step:
        for shape, sample in samples.items():
            try:
                heads, own = fit_parts(sample, guards, recipe, step)
            except FitError as error:
                prefix = "" if shape == "chat" else f"For --shape {shape}: "
                raise FitError(f"{prefix}{error}") from None
            memory = Memory.of(sample, heads, recipe.seed)
            if shape == "chat":
                heads, injection = with_injection(heads, loaded, recipe.seed)
                memory = replace(memory, heads=heads.heads, lines=heads.lines)
            own |= {HEADS: heads.heads.pack(), PART: memory.pack()}
            parts[shape] = own | dict(text_guards or {})
            step()
    read = {n for own in parts.values() for part in own.values() for n in part.meta["layers"]}
    layers = tuple(sorted(read))
    manifest = Manifest(
        model=loaded.info.name,
        backend=loaded.backend,
        depth=loaded.info.depth,
        width=loaded.info.width,
        layers=layers,
        sources=_sources(prompts.rows),
        measured=measure(samples["chat"], parts["chat"], guards, stream_rate, recipe.seed)
        | ({INJECTION: injection} if injection else {}),
        recipe=recipe.recorded(),
    )
    return Bundle(manifest, loaded.reference, parts)


def samples_by_shape(loaded: Loaded, seed: int) -> dict[Shape, Sample]:
    sample = build_sample(loaded.rows, loaded.states, seed)
    shapes = [row.conversation.shape for row in loaded.rows]
    return {shape: sample.where(np.array(shapes) == shape) for shape in sorted(set(shapes))}


def fit_parts(
    sample: Sample, guards: GuardSettings, recipe: Recipe, step: Callable[[], None] = lambda: None
) -> tuple[HeadsFit, dict[str, Part]]:
    """All that decides on states, for one shape."""
    heads = fit_heads(sample, recipe.own_traffic, step)
    parts = {HEADS: heads.heads.pack()} | fit_detectors(sample, heads, recipe.seed)
    parts |= fit_guards(sample, guards, recipe.seed)
    step()
    return heads, parts


def _sources(rows: Sequence[Row]) -> list[Source]:
    ids = defaultdict(set)
    for row in (row for row in rows if not row.context):
        ids[row.attack, row.source].add(row.id)
    return [
        Source(name=name, kind="attack" if attack else "benign", rows=len(own))
        for (attack, name), own in sorted(ids.items())
    ]
