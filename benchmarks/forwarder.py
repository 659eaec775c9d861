"""The yardstick: FastAPI and aiohttp passing bytes along, with no parsing and no checks."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(os.environ["UPSTREAM"], connector=connector) as session:
        app.state.session = session
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    answer = await app.state.session.post("/v1/chat/completions", data=await request.body())
    if answer.content_type == "text/event-stream":
        return StreamingResponse(answer.content.iter_any(), media_type=answer.content_type)
    return Response(await answer.read(), answer.status, media_type=answer.content_type)
