"""What the offline jobs take from a deployment's store, and give back to it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path

from persist3.data.prompt_sets import prompts_only, read_prompt_sets, without_injections
from persist3.fitting.lessons import distinct
from service.errors import SetupError
from service.models.bundle import Bundle
from service.review.bundles import ENROL, Bundles
from service.review.examples import Example, Examples
from service.review.sample import LiveSample, Sampled
from service.settings import Settings
from service.store import FILE_NAME, Store, open_store

_DEADLINE = 30  # seconds; the proxy's own is meant for a caller who is waiting


def read_examples(paths: Iterable[Path], policy: str = "") -> list[Example]:
    rows = distinct(without_injections(prompts_only(read_prompt_sets(paths, labelled=True))))
    if policy and (other := next((row for row in rows if row.attack), None)):
        raise SetupError(f"--policy takes only honest prompts, and {other.place} is not one.")
    return [Example.of(r.conversation, r.attack, r.source, r.topic, policy) for r in rows]


def all_examples(settings: Settings, added: Sequence[Example] = ()) -> list[Example]:
    """Those that the deployment keeps, and these. A file's ruling replaces an earlier file's."""
    kept = _use(settings, lambda store: Examples(store).all()) if _exists(settings) else []
    return sorted({each.id: each for each in (*kept, *added)}.values(), key=lambda each: each.id)


def read_sample(settings: Settings, model: str) -> list[Sampled]:
    return _use(settings, lambda store: LiveSample(store).read(model))


def active_bundle(settings: Settings) -> Bundle | None:
    if not _exists(settings):
        return None
    return _use(settings, lambda store: Bundles(store).active(settings.model))


def bundle_to_teach(settings: Settings) -> Bundle | None:
    """A new start-up bundle that waits to be taught, or else the active one."""

    async def load(store: Store) -> Bundle | None:
        bundles = Bundles(store)
        key = await bundles.to_teach(settings.model)
        return await bundles.load(key) if key else None

    return _use(settings, load) if _exists(settings) else None


def publish(
    settings: Settings, bundle: Bundle, added: list[Example], replacing: Bundle | None
) -> None:
    """Store the bundle and its new prompts. Activate it too, if it is to replace one."""

    async def send(store: Store) -> None:
        bundles = Bundles(store)
        await Examples(store).add(added)
        await bundles.add(bundle, ENROL)
        if replacing is None:
            return
        if await bundles.to_teach(bundle.manifest.model) != replacing.id:
            raise SetupError(
                f"Another bundle became active meanwhile, so {bundle.id} is stored but not "
                "activated. Run the enrolment again."
            )
        await bundles.activate(bundle.id, ENROL)

    _use(settings, send)


def _exists(settings: Settings) -> bool:
    """Reading must not leave an empty deployment behind."""
    return settings.redis is not None or (settings.data_dir / FILE_NAME).exists()


def _use[T](settings: Settings, work: Callable[[Store], Awaitable[T]]) -> T:
    async def run() -> T:
        deadlines = settings.deadlines.model_copy(update={"store": _DEADLINE})
        store = open_store(settings.model_copy(update={"deadlines": deadlines}))
        try:
            return await work(store)
        finally:
            await store.close()

    return asyncio.run(run())
