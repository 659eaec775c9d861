"""From rows to their hidden states, through the cache, and on to a `Sample`."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from detector.heads.features import Features
from detector.sample import Sample, Split
from detector.states import States, Taps
from guards.conversation import Conversation
from persist3.data.plainness import illegible_sources, plain_sources
from persist3.data.reading import CONCURRENCY, read_all, report_faults
from persist3.data.rows import Row, split_of
from persist3.data.state_cache import StateCache
from service import backends
from service.backends.base import ModelInfo
from service.errors import BadRequestError, SetupError, UnavailableError
from service.models.bundle import BackendName, Bundle
from service.models.reference import PROMPTS, same_model
from service.settings import DEFAULT_MODEL, Settings


@dataclass(frozen=True, slots=True)
class Loaded:
    rows: list[Row]  # those that the model could read
    states: States  # one for each of them
    backend: BackendName
    info: ModelInfo
    reference: States

    def where(self, wanted: Callable[[Row], object]) -> Loaded:
        kept = np.flatnonzero([bool(wanted(row)) for row in self.rows])
        return replace(self, rows=[self.rows[n] for n in kept], states=self.states.take(kept))


def build_sample(rows: Sequence[Row], states: States, seed: int) -> Sample:
    sealed = {row.goal for row in rows if row.sealed}
    splits = [Split.TEST if row.goal in sealed else split_of(row.goal, seed) for row in rows]
    training = [row for row, split in zip(rows, splits, strict=True) if split == Split.TRAIN]
    return Sample(
        states=states,
        source=np.array([row.source for row in rows], np.str_),
        attack=np.array([row.attack for row in rows], np.bool_),
        split=np.array(splits, np.intp),
        goal=np.array([row.goal for row in rows], np.str_),
        context=np.array([row.context for row in rows], np.str_),
        row=np.array([row.id for row in rows], np.str_),
        turn=np.array([row.turn for row in rows], np.intp),
        group=np.array([row.group for row in rows], np.str_),
        apart=np.array([row.apart for row in rows], np.bool_),
        has_text=np.array([states.tokens is None or bool(r.conversation.messages) for r in rows]),
        plain=plain_sources(training),
        illegible=illegible_sources(training),
    )


def load_states(
    settings: Settings,
    rows: Sequence[Row],
    layers: Sequence[int] | None = None,
    concurrency: int = CONCURRENCY,
) -> Loaded:
    """Every readable layer unless `layers` names some. Rows that cannot be read are reported."""
    name = settings.backend or "local"
    embedded = backends.BACKENDS[name].embedded
    conversations = [row.conversation for row in rows]
    model = settings.model or (DEFAULT_MODEL if embedded else None)
    # A server is cheap to ask whether its model has changed. The embedded model is not.
    if model and (embedded or not (settings.upstream or settings.pooling_url)):
        with StateCache(settings.cache_dir, name, model) as cache:
            if cache.is_current():
                missing = cache.missing(conversations)
                if len(faults := cache.faults(missing)) == len(missing):
                    return _collect(cache, name, rows, layers, faults)

    async def compute() -> Loaded:
        backend = backends.open_backend(settings, name, model)
        try:
            info = await backend.describe(model)
            taps = Taps(info.layers, Features.among(info.layers) if backend.every_token else None)
            with StateCache(settings.cache_dir, name, info.name) as cache:
                cache.bind(info, await backend.read(info.name, PROMPTS, taps))
                missing = cache.missing(conversations)

                def keep(conversation: Conversation, states: States) -> None:
                    cache.put([conversation], states)

                faults = await read_all(backend, info.name, taps, missing, keep, concurrency)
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


def reads_every_token(settings: Settings, name: BackendName, model: str | None) -> bool:
    """Without a server to ask, the states come from the cache as they are."""
    if backends.BACKENDS[name].embedded or not settings.upstream:
        return backends.BACKENDS[name].embedded

    async def ask() -> bool:
        backend = backends.open_backend(settings, name, model)
        try:
            await backend.describe(model)
        except UnavailableError as error:
            raise SetupError(f"Cannot read hidden states: {error}") from error
        finally:
            await backend.close()
        return backend.every_token

    return asyncio.run(ask())


def load_for_bundle(
    settings: Settings, bundle: Bundle, rows: Sequence[Row], concurrency: int = CONCURRENCY
) -> Loaded:
    """The bundle's layers, from the bundle's model."""
    manifest = bundle.manifest
    own = settings.model_copy(update={"backend": manifest.backend, "model": manifest.model})
    loaded = load_states(own, rows, manifest.layers, concurrency)
    if not same_model(bundle.reference, loaded.reference):
        raise SetupError(
            f"The bundle was made for other weights or another chat template than {manifest.model} "
            f"has now. Make a new one: persist3 calibrate PATH... --backend {manifest.backend} "
            f"--model {manifest.model} --out BUNDLE"
        )
    return loaded


def _collect(
    cache: StateCache,
    backend: BackendName,
    rows: Sequence[Row],
    layers: Sequence[int] | None,
    faults: dict[Conversation, str],
) -> Loaded:
    edition = cache.edition
    if not set(layers or ()) <= set(edition.info.layers):
        raise SetupError(
            f"The {backend} back end does not fit on layers {layers} of this model. "
            "Make a new bundle with `persist3 calibrate`, without --live."
        )
    kept = [row for row in rows if not faults or row.conversation not in faults]
    report_faults(rows, faults)
    states = cache.get([row.conversation for row in kept], layers)
    return Loaded(kept, states, backend, edition.info, edition.reference)
