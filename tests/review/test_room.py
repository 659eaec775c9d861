"""Review records give way to stream state, and a full store can be mended."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from service.errors import UnavailableError
from service.review.controls import Controls
from service.review.operations import Operations
from service.review.recorder import Recorder
from service.settings import Settings
from service.store import open_store
from service.store.base import Stream
from tests.review.test_recorder import blocked
from tests.support.redis import RedisServer
from tests.support.stores import ALICE, BOB, entry, escalation


async def flood_then_fill(settings, fill, turns):
    """On a store with room for less than the flood. `fill` takes all that is left."""
    store = open_store(settings)
    recorder, operations = Recorder(settings, store), Operations(settings, store)
    await store.probe()
    recorder.observe(theirs := blocked("another key's", stream=BOB))
    for turn in range(turns):  # of 3 MB each
        for number in range(100):
            stream = Stream(f"s{turn}-{number % 5}", "f100d", True)
            recorder.observe(blocked(os.urandom(15_000).hex(), stream=stream))
        await recorder.flush()
        assert (await store.append(ALICE, 0, "w", entry(turn), 3)).added
    assert await store.escalate(ALICE, 0, escalation())
    assert await operations.rulings.find_items([theirs.id])
    kept = await operations.items.texts.count()
    assert kept > 50

    await fill(store)
    with pytest.raises(UnavailableError, match="review erase"):
        await store.probe()
    with pytest.raises(UnavailableError):
        await store.append(BOB, 0, "w", entry(1), 3)
    await Controls(store).switch("credential", "f100d", True, "me")
    await operations.release(ALICE.id, "me")
    assert await operations.erase_older(0, False, "me") == kept
    assert await operations.audit.count() == 3
    await store.probe()
    assert (await store.append(BOB, 0, "w", entry(1), 3)).added
    await store.close()


async def test_on_redis(tmp_path):
    async def fill(_):
        server.client.config_set("maxmemory", server.client.info()["used_memory"] - 2**20)

    with RedisServer(tmp_path, "maxmemory 13mb") as server:
        await flood_then_fill(Settings(redis=server.url, deadlines={"store": 20}), fill, 8)


async def on_a_small_disk(folder):
    async def fill(store):
        await store.sweep()
        await store.records.count("any")  # waits for the log to be emptied
        with suppress(OSError), (folder / "other").open("wb", 0) as file:
            while True:
                file.write(bytes(4096))

    await flood_then_fill(Settings(data_dir=folder, deadlines={"store": 20}), fill, 16)


def test_on_sqlite(tmp_path):
    def with_a_small_disk(*command):
        mount = f'mount -t tmpfs -o size=44m small {tmp_path} && exec "$@"'
        command = ["sh", "-c", 'exec unshare -Urm sh -c "$0" - "$@"', mount, *command]
        return subprocess.run(
            command, cwd=Path(__file__).parents[2], capture_output=True, text=True
        )

    if with_a_small_disk("true").returncode:
        pytest.skip("this user cannot mount a file system of its own")
    done = with_a_small_disk(sys.executable, "-m", "tests.review.test_room", tmp_path)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    asyncio.run(on_a_small_disk(Path(sys.argv[1])))
