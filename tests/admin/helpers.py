"""What the tests of the console and the operator API do again and again."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from playwright.sync_api import expect

from persist3.data import standins
from service.models.bundle import Bundle
from service.review.operations import Operations
from service.store import open_store
from tests.support.programs import eventually

HONEST = standins.fresh_prompts("cooking")
KNOWN = standins.fresh_prompts("pirate_voice")
expect.set_options(timeout=30_000)


def press(page, name, within=None):
    with page.expect_navigation():
        (within or page).get_by_role("button", name=name, exact=True).click()


def find(page, words):
    page.get_by_label("Find").fill(words)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def looked_up(server, response):
    path = f"/admin/requests/{response.headers['x-request-id']}"
    eventually(lambda: server.admin.get(path).is_success)
    return server.admin.get(path).json()


def stream_of(server, user, key):
    """The id of a stream that has just sent an honest prompt."""
    server.chat(HONEST[0], user, key=key)
    credential = server.admin.post("/admin/keys/identify", json={"key": key}).json()["id"]
    streams = server.admin.get("/admin/streams", params={"user": user}).json()["data"]
    return next(stream["id"] for stream in streams if stream["credential"] == credential)


def variant(path, folder, **changes):
    bundle = Bundle.load(path)
    bundle = replace(bundle, manifest=bundle.manifest.model_copy(update=changes))
    bundle.save(folder / f"{bundle.id}.bundle")
    return bundle.id, folder / f"{bundle.id}.bundle"


def in_store(site, work):
    """Runs `work(operations)` on the site's store, in a thread with an event loop of its own."""

    async def run():
        store = open_store(site.settings)
        try:
            return await work(Operations(site.settings, store))
        finally:
            await store.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, run()).result()
