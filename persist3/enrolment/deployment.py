"""What the offline jobs take from a deployment's store, and give back to it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from persist3.rows import Row
from service.bundle import Bundle
from service.review.bundles import Bundles
from service.review.examples import Example, Examples
from service.review.sample import LiveSample, Sampled
from service.settings import Settings
from service.store import FILE_NAME, Store, open_store

T = TypeVar("T")
_ACTOR = "enrol"
_DEADLINE = 30  # seconds; the proxy's own is meant for a caller who is waiting


def lesson(example: Example) -> Row:
    """An enrolled prompt as a row. Its source is apart from every source of a prompt set."""
    group = example.label or ("attacks" if example.attack else "honest")
    source = f"{'confirmed' if example.attack else 'marked'}:{group}"
    return Row(example.id, example.conversation, source, example.attack, place=example.id)


def read_lessons(settings: Settings) -> list[Row]:
    if not _exists(settings):
        return []
    return [lesson(example) for example in _use(settings, lambda store: Examples(store).all())]


def keep_examples(settings: Settings, examples: Sequence[Example]) -> None:
    _use(settings, lambda store: Examples(store).add(list(examples)))


def read_sample(settings: Settings, model: str) -> list[Sampled]:
    return _use(settings, lambda store: LiveSample(store).read(model))


def active_bundle(settings: Settings) -> Bundle | None:
    if not _exists(settings):
        return None
    return _use(settings, lambda store: Bundles(store).active(settings.model))


def upload(settings: Settings, bundle: Bundle, activate: bool) -> None:
    async def send(store: Store) -> None:
        bundles = Bundles(store)
        await bundles.add(bundle, _ACTOR)
        if activate:
            await bundles.activate(bundle.id, _ACTOR)

    _use(settings, send)


def _exists(settings: Settings) -> bool:
    """Reading must not leave an empty deployment behind."""
    return settings.redis is not None or (settings.data_dir / FILE_NAME).exists()


def _use(settings: Settings, work: Callable[[Store], Awaitable[T]]) -> T:
    async def run() -> T:
        deadlines = settings.deadlines.model_copy(update={"store": _DEADLINE})
        store = open_store(settings.model_copy(update={"deadlines": deadlines}))
        try:
            return await work(store)
        finally:
            await store.close()

    return asyncio.run(run())
