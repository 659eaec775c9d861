"""Versions of a bundle in the store."""

import time
from dataclasses import replace

import numpy as np
import pytest

from detector.base import Part
from detector.states import States
from guards.conversation import Conversation
from service.errors import SetupError
from service.models.bundle import Bundle, Manifest
from service.review.bundles import ENROL, UPLOAD_SECONDS, VERSIONS, Bundles
from service.review.carry_over import CarryOver
from service.review.controls import Controls
from service.review.examples import LESSONS, Example, Examples, lessons_digest
from service.settings import Settings
from service.store import memory_store
from service.store.engine import Row


def bundle(number, size=1, model="m", taught=0):
    shape = {"depth": 1, "width": 2, "layers": (1,), "sources": []}
    measured = {"enrolled_prompts": taught}
    manifest = Manifest(model=model, backend="local", measured=measured, **shape)
    part = Part({"number": number}, {"bank": np.arange(size, dtype=np.float32)})
    return Bundle(manifest, States.from_floats((1,), np.ones((1, 1, 2))), {"chat": {"part": part}})


async def active(bundles):
    return (await bundles.active()).parts["chat"]["part"].meta["number"]


async def upload(bundles, number):
    await bundles.activate(await bundles.add(bundle(number), "me"), "me")


async def enrol(store, number, model="m"):
    bundles = Bundles(store)
    await Examples(store).add([Example.of(Conversation.of(text), True) for text in "ab"])
    await bundles.activate(await bundles.add(bundle(number, model=model, taught=2), ENROL), ENROL)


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
    await upload(bundles, 2)
    await bundles.adopt(bundle(1))
    assert await active(bundles) == 2
    await bundles.adopt(bundle(3))
    assert await active(bundles) == 3
    for _ in range(2):
        await bundles.roll_back(bundle(2).id, "me")
        assert await active(bundles) == 2


async def test_an_upgrade_replaces_the_shipped_bundle_but_not_an_uploaded_one():
    bundles = Bundles(memory_store())
    for number in (1, 2):
        await bundles.adopt(bundle(number), given=False)
        assert await active(bundles) == number
    await upload(bundles, 3)
    await bundles.adopt(bundle(4), given=False)
    assert await active(bundles) == 3


async def test_old_versions_are_dropped_but_never_the_active_one():
    store = memory_store()
    bundles = Bundles(store)
    await upload(bundles, 0)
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
    await bundles.name_served(["n"])
    assert (await bundles.active()).id == other.id


async def test_no_replica_undoes_a_rollout_by_restarting(store):
    bundles = Bundles(store)
    for number in (1, 2, 1, 2, 1):
        await bundles.adopt(bundle(number))
    assert await bundles.history("m") == [bundle(1).id, bundle(2).id]
    # A replica of the first release takes any other value for a change of file.
    assert (await Controls(store).read()).files == {"m": bundle(1).id}


@pytest.mark.parametrize("given", [True, False])
async def test_a_new_bundle_waits_until_it_has_been_taught(store, given):
    bundles = Bundles(store)
    await bundles.adopt(bundle(1), given)
    for number in range(100, 102 + VERSIONS):
        await enrol(store, number)
    for file in (2, 1, 2):
        await bundles.adopt(bundle(file), given)
        assert (await active(bundles), await bundles.to_teach(None)) == (number, bundle(2).id)
    await enrol(store, 3)
    await bundles.adopt(bundle(2), given)
    assert (await active(bundles), await bundles.waiting("m")) == (3, None)


async def test_what_one_model_was_taught_waits_for_the_next(store):
    bundles, other = Bundles(store), bundle(3, model="n")
    await bundles.adopt(bundle(1), given=False)
    await enrol(store, 2)
    await bundles.adopt(other, given=False)
    await bundles.name_served(["n"])
    assert await active(bundles) == 3
    assert await bundles.waiting("n") == await bundles.to_teach(None) == other.id


@pytest.mark.parametrize(("off", "given"), [(True, False), (False, False), (True, True)])
async def test_a_release_with_another_shipped_model_stays_switched_off(off, given):
    store = memory_store()
    bundles, controls = Bundles(store), Controls(store)
    await bundles.adopt(bundle(1), given)
    await controls.switch("model", "m", off, "me")
    await bundles.adopt(bundle(2, model="n"), given)
    await controls.poll()
    assert controls.is_off("n", "any key") == (off and not given)


@pytest.mark.parametrize("why", ["rolled back", "taught already", "erased"])
async def test_a_new_bundle_does_not_wait_for_nothing(why):
    store = memory_store()
    bundles = Bundles(store)
    await bundles.adopt(bundle(1))
    await enrol(store, 2)
    if why == "rolled back":
        await bundles.roll_back(bundle(1).id, "me")
    await bundles.adopt(bundle(3, taught=2 * (why == "taught already")))
    if why == "erased":
        await Examples(store).trim(keep=0)
        await CarryOver(Settings(), store).advance(["m"])
    assert (await active(bundles), await bundles.waiting("m")) == (3, None)


@pytest.mark.parametrize("same", [True, False])
async def test_a_bundle_taught_as_many_other_prompts_waits_for_ours(same):
    store = memory_store()
    bundles = Bundles(store)
    await bundles.adopt(bundle(1))
    await enrol(store, 2)
    new, ours = bundle(3, taught=2), [example.id for example in await Examples(store).all()]
    new.manifest.measured[LESSONS] = lessons_digest(ours if same else ["staging", "prompts"])
    await bundles.adopt(new)
    assert await active(bundles) == (3 if same else 2)


async def test_the_pieces_of_a_killed_upload_go_but_not_those_of_a_running_one(store):
    bundles = Bundles(store)
    await upload(bundles, 1)
    long_ago = time.time() - UPLOAD_SECONDS - 1
    await store.records.put(
        "bundle-pieces", [Row("a.0", long_ago, b"x"), Row("b.0", time.time(), b"x")]
    )
    await bundles.prune()
    assert set(await store.records.scores("bundle-pieces")) == {f"{bundle(1).id}.0", "b.0"}
