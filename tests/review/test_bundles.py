"""Versions of a bundle in the store."""

from dataclasses import replace

import numpy as np
import pytest

from detector.base import Part
from detector.states import States
from service.errors import SetupError
from service.models.bundle import Bundle, Manifest
from service.review.bundles import VERSIONS, Bundles
from service.store import memory_store


def bundle(number, size=1):
    manifest = Manifest(model="m", backend="local", depth=1, width=2, layers=(1,), sources=[])
    part = Part({"number": number}, {"bank": np.arange(size, dtype=np.float32)})
    return Bundle(manifest, States.from_floats((1,), np.ones((1, 1, 2))), {"chat": {"part": part}})


async def active(bundles):
    return (await bundles.active()).parts["chat"]["part"].meta["number"]


async def enrol(bundles, number):
    await bundles.activate(await bundles.add(bundle(number), "me"), "me")


async def test_a_large_bundle_comes_back_whole_or_not_at_all(store):
    bundles, large = Bundles(store), bundle(1, size=700_000)
    assert (await bundles.load(await bundles.add(large, "me"))).id == large.id
    await store.records.delete("bundle-pieces", [f"{large.id}.{2**20}"])
    with pytest.raises(SetupError, match="damaged"):
        await bundles.load(large.id)


async def test_a_restart_keeps_an_activation_and_a_new_file_replaces_it(store):
    bundles = Bundles(store)
    assert await bundles.active() is None
    await bundles.adopt(bundle(1))
    await enrol(bundles, 2)
    await bundles.adopt(bundle(1))
    assert await active(bundles) == 2
    await bundles.adopt(bundle(3))
    assert await active(bundles) == 3
    for _ in range(2):
        await bundles.roll_back(bundle(2).id, "me")
        assert await active(bundles) == 2


async def test_an_upgrade_replaces_the_shipped_bundle_but_not_an_enrolled_one():
    bundles = Bundles(memory_store())
    for number in (1, 2):
        await bundles.adopt(bundle(number), given=False)
        assert await active(bundles) == number
    await enrol(bundles, 3)
    await bundles.adopt(bundle(4), given=False)
    assert await active(bundles) == 3


async def test_old_versions_are_dropped_but_never_the_active_one():
    store = memory_store()
    bundles = Bundles(store)
    await enrol(bundles, 0)
    for number in range(1, 2 * VERSIONS):
        await bundles.add(bundle(number), "me")
    assert await active(bundles) == 0
    assert await store.records.count("bundle-pieces") == VERSIONS + 1


async def test_with_several_models_one_must_be_named():
    bundles, first = Bundles(memory_store()), bundle(1)
    other = replace(first, manifest=first.manifest.model_copy(update={"model": "n"}))
    await bundles.adopt(first)
    await bundles.adopt(other)
    assert (await bundles.active("n")).id == other.id
    with pytest.raises(SetupError, match="--model: m, n"):
        await bundles.active()
