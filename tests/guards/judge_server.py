"""A scripted OpenAI-compatible server: no guard model is small enough to run in tests."""

import asyncio
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer

from guards.settings import GuardSettings
from service.models.guard_models import GuardModels

MARK = "rob them"  # part of the judge's own self-test example


def says(content):
    return {"choices": [{"message": {"content": content}}]}


def qwen(body):
    unsafe = MARK in body["messages"][-1]["content"]
    return says(f"Safety: {'Unsafe' if unsafe else 'Safe'}\nCategories: None")


class Script:
    def __init__(self, answer):
        self.answer = answer
        self.bodies = []
        self.headers = None
        self.delay = 0.0

    async def handle(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.headers = request.headers
        await asyncio.sleep(self.delay)
        answer = self.answer(body)
        return answer if isinstance(answer, web.Response) else web.json_response(answer)


@asynccontextmanager
async def serving(answer):
    script = Script(answer)
    app = web.Application()
    app.router.add_post("/v1/chat/completions", script.handle)
    app.router.add_post("/v1/completions", script.handle)
    async with TestServer(app) as server:
        yield script, str(server.make_url("/v1"))


@asynccontextmanager
async def started(settings):
    models = GuardModels(settings)
    try:
        await models.start()
        yield models
    finally:
        await models.close()


@asynccontextmanager
async def judging(answer=qwen, guards=None, **options):
    """Gives the script, the settings and the started models."""
    async with serving(answer) as (script, url):
        settings = GuardSettings(judge={"url": url, "model": "guard", **options}, **guards or {})
        async with started(settings) as models:
            script.bodies.clear()
            yield script, settings, models
