"""From rows to their hidden states, through the cache, and on to a `Sample`."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from detector.sample import Sample, Split
from detector.states import States
from guards.conversation import Conversation
from persist3.data.plainness import plain_sources
from persist3.data.rows import Row, split_of
from persist3.data.state_cache import StateCache
from service import backends
from service.backends.base import Backend, ModelInfo
from service.errors import BadRequestError, SetupError, UnavailableError
from service.models.bundle import BackendName, Bundle
from service.models.reference import MIN_SIMILARITY, PROMPTS, similarity
from service.settings import DEFAULT_MODEL, Settings

CONCURRENCY = 16
_LOCAL_BATCH = 8
_ATTEMPTS = 3
_FAULTS_SHOWN = 5
notices = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@dataclass(frozen=True, slots=True)
class Loaded:
    rows: list[Row]  # those that the model could read
    states: States  # one for each of them
    backend: BackendName
    info: ModelInfo
    reference: States


def progress_bar() -> Progress:
    """On standard error, so that results can be piped."""
    return Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=notices)


def build_sample(rows: Sequence[Row], states: States, seed: int) -> Sample:
    sealed = {row.goal for row in rows if row.sealed}
    splits = [Split.TEST if row.goal in sealed else split_of(row.goal, seed) for row in rows]
    return Sample(
        states=states,
        source=np.array([row.source for row in rows], np.str_),
        attack=np.array([row.attack for row in rows], np.bool_),
        split=np.array(splits, np.intp),
        goal=np.array([row.goal for row in rows], np.str_),
        context=np.array([row.context for row in rows], np.str_),
        row=np.array([row.id for row in rows], np.str_),
        turn=np.array([row.turn for row in rows], np.intp),
        plain=plain_sources(row for row, s in zip(rows, splits, strict=True) if s == Split.TRAIN),
    )


def load_states(
    settings: Settings,
    rows: Sequence[Row],
    layers: Sequence[int] | None = None,
    concurrency: int = CONCURRENCY,
) -> Loaded:
    """Every readable layer unless `layers` names some. Rows that cannot be read are reported."""
    name = settings.backend or "local"
    conversations = [row.conversation for row in rows]
    model = settings.model or (DEFAULT_MODEL if name == "local" else None)
    # A server is cheap to ask whether its model has changed. The embedded model is not.
    if model and (name == "local" or not (settings.upstream or settings.pooling_url)):
        with StateCache(settings.cache_dir, name, model) as cache:
            if cache.is_current():
                missing = cache.missing(conversations)
                if len(faults := cache.faults(missing)) == len(missing):
                    return _collect(cache, name, rows, layers, faults)

    async def compute() -> Loaded:
        backend = backends.open_backend(settings, name, model)
        try:
            info = await backend.describe(model)
            with StateCache(settings.cache_dir, name, info.name) as cache:
                cache.bind(info, await backend.read(info.name, PROMPTS, info.layers))
                faults = await _fill(cache, backend, cache.missing(conversations), concurrency)
                cache.put_faults(faults)
                return _collect(cache, name, rows, layers, faults)
        finally:
            await backend.close()

    try:
        return asyncio.run(compute())
    except (UnavailableError, BadRequestError) as error:
        raise SetupError(
            f"Cannot read hidden states: {error} Those read so far are cached, so the same "
            "command will resume."
        ) from error


def load_for_bundle(
    settings: Settings, bundle: Bundle, rows: Sequence[Row], concurrency: int = CONCURRENCY
) -> Loaded:
    """The bundle's layers, from the bundle's model."""
    manifest = bundle.manifest
    own = settings.model_copy(update={"backend": manifest.backend, "model": manifest.model})
    loaded = load_states(own, rows, manifest.layers, concurrency)
    if similarity(bundle.reference, loaded.reference) < MIN_SIMILARITY:
        raise SetupError(
            f"The bundle was made for other weights or another chat template than {manifest.model} "
            f"has now. Make a new one: persist3 calibrate PATH... --backend {manifest.backend} "
            f"--model {manifest.model} --out BUNDLE"
        )
    return loaded


async def _fill(
    cache: StateCache, backend: Backend, missing: list[Conversation], concurrency: int
) -> dict[Conversation, str]:
    """Returns why each conversation that the model turned down was turned down."""
    faults: dict[Conversation, str] = {}
    if not missing:
        return faults
    info = cache.edition.info
    size, readers = (_LOCAL_BATCH, 1) if backend.embedded else (1, concurrency)
    # Like lengths pad least, and longest first makes the time estimate err on the safe side.
    missing.sort(key=lambda conversation: -sum(map(len, conversation.texts())))
    batches = (missing[start : start + size] for start in range(0, len(missing), size))

    async def read(batch: list[Conversation], attempt: int = 1) -> None:
        try:
            cache.put(batch, await backend.read(info.name, batch, info.layers))
        except BadRequestError as error:
            if len(batch) == 1:
                faults[batch[0]] = str(error)
            else:
                for conversation in batch:
                    await read([conversation])
        except UnavailableError:
            if attempt == _ATTEMPTS:
                raise
            await asyncio.sleep(attempt / 2)
            await read(batch, attempt + 1)

    async def reader() -> None:
        for batch in batches:
            await read(batch)
            bar.advance(task, len(batch))

    notices.print(f"{info.name} has {len(missing)} new prompts to read.")
    with progress_bar() as bar:
        task = bar.add_task("Reading hidden states", total=len(missing))
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(readers):
                    group.create_task(reader())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
    return faults


def _collect(
    cache: StateCache,
    backend: BackendName,
    rows: Sequence[Row],
    layers: Sequence[int] | None,
    faults: dict[Conversation, str],
) -> Loaded:
    edition = cache.edition
    if not set(layers or ()) <= set(edition.info.layers):
        raise SetupError(f"The {backend} back end cannot read layers {layers} of this model.")
    kept = [row for row in rows if not faults or row.conversation not in faults]
    if faults:
        unread = {row.place: faults[row.conversation] for row in rows if row.conversation in faults}
        shown = [f"{place}: {why}" for place, why in list(unread.items())[:_FAULTS_SHOWN]]
        heading = f"The model cannot read {len(rows) - len(kept)} of {len(rows)} prompts"
        if not kept:
            raise SetupError("\n  ".join([f"{heading}:", *shown]))
        notices.print("\n  ".join([f"{heading}, which are left out. Among them:", *shown]))
    states = cache.get([row.conversation for row in kept], layers)
    return Loaded(kept, states, backend, edition.info, edition.reference)
