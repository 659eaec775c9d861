"""Files that an earlier release wrote. If one fails here, an upgrade would lose users' data."""

import json
import lzma
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from redis import Redis

from detector.states import States
from guards.conversation import Conversation
from service.errors import SetupError, UnavailableError
from service.models import bundle as bundles
from service.models.bundle import Bundle
from service.pipeline.identity import Identity
from service.review.bundles import Bundles
from service.review.controls import Controls
from service.settings import Settings
from service.store import FILE_NAME, open_store
from service.store.base import StreamState
from tests.store.formats import contents
from tests.store.formats.contents import ADA, HERE
from tests.support.stores import entry, mark, numbers


def restore_sqlite(folder, more=""):
    with closing(sqlite3.connect(folder / FILE_NAME)) as database:
        database.executescript((HERE / "sqlite-1.sql").read_text("utf-8") + more)
    return {"data_dir": folder}


def restore_redis(url):
    with Redis.from_url(url) as client:
        for line in (HERE / "redis-1.jsonl").read_text().splitlines():
            command, *words = json.loads(line)
            client.execute_command(command, *(word.encode("latin-1") for word in words))
    return {"redis": url}


@pytest.fixture(params=["sqlite", "redis"])
async def store(request, tmp_path):
    if request.param == "sqlite":
        place = restore_sqlite(tmp_path)
    else:
        place = restore_redis(request.getfixturevalue("redis_url"))
    store = open_store(Settings(**place, streams=contents.NEVER_IDLE, deadlines={"store": 20}))
    yield store
    await store.close()


async def test_streams_keep_their_names_windows_and_escalations(store):
    identity = Identity(await store.secret(), Settings())
    assert identity.stream(b"key", "ada") == ADA
    assert identity.chain(Conversation.of("Hello"))[0].hex() == "b96416b6032c7926"

    assert (await store.standing(ADA))[1] == StreamState(
        0, contents.ESCALATION, frozenset([mark(7)])
    )
    assert not (await store.append(ADA, 0, "window", entry(2), 3)).added
    assert numbers(await store.append(ADA, 0, "window", entry(3), 3)) == [1, 2, 3]
    assert await store.campaigns() == [(contents.CAMPAIGN, contents.CAMPAIGN_ESCALATION)]
    assert {info.stream for info in await store.streams(True)} == {ADA, contents.CAMPAIGN}
    assert await store.knows_credential(ADA.credential)
    assert (await store.release(ADA.id)).prompts == 3
    assert await store.counts() == (2, 1)


async def test_review_records_and_controls_read_as_they_were_written(store):
    for shelf, record in contents.records(store):
        assert await shelf.under(ADA.id, 1)
        assert await shelf.get(record.id) == record
        assert record in await shelf.page()
    controls = Controls(store)
    await controls.poll()
    assert controls.is_off("another model", ADA.credential)
    assert (await Bundles(store).active("model")).id == controls.active["model"]


async def test_a_bundle_keeps_its_id_and_its_decisions():
    bundle = Bundle.from_bytes(lzma.decompress((HERE / "bundle-1.xz").read_bytes()), "The fixture")
    expected = json.loads((HERE / "bundle-1.json").read_text())
    assert bundle.id == expected["id"]  # which names its copy in the store
    layers, bits = bundle.manifest.layers, np.frombuffer(bytes.fromhex(expected["states"]), "<u2")
    states = States(layers, bits.reshape(-1, len(layers), bundle.manifest.width))
    found = await contents.decisions(bundle, states)
    for name, values in expected["decisions"].items():
        assert found[name] == pytest.approx(values, rel=0.01, abs=0.01), name


async def test_later_formats_are_refused_by_name(tmp_path, monkeypatch):
    store = open_store(Settings(**restore_sqlite(tmp_path, "PRAGMA user_version = 2;")))
    with pytest.raises(UnavailableError, match="format 2"):
        await store.secret()
    await store.close()

    with monkeypatch.context() as later:
        later.setattr(bundles, "FORMAT", 99)
        data = contents.STORED_BUNDLE.to_bytes()
    with pytest.raises(SetupError, match="format 99"):
        Bundle.from_bytes(data, "x")
