"""Finds callers by their own id, by their key, or by a part of either."""

import asyncio
import heapq
from collections.abc import Sequence

from service.admin import schemas
from service.admin.operations import ServerOperations
from service.admin.schemas import Listing
from service.admin.views import listing, stream_rows
from service.review.errors import not_found
from service.store.base import Stream

RECENT = 1000  # streams of each mode, and as many escalations, that a part of an id is sought in


async def of_user(
    ops: ServerOperations, user: str, offset: int, limit: int
) -> Listing[schemas.Stream]:
    return await _page(ops, await ops.directory.of_user(user), offset, limit)


async def resembling(
    ops: ServerOperations, words: str, offset: int, limit: int
) -> Listing[schemas.Stream]:
    """Recent streams whose user's id holds these words, or whose own id starts with them."""
    found = {
        stream.id: stream
        for mode in ops.store.modes
        for escalated in (True, False)
        for stream in (info.stream for info in await mode.streams(escalated, 0, RECENT))
        if stream.user != words
        and (words.lower() in (stream.user or "").lower() or stream.id.startswith(words))
    }
    return await _page(ops, list(found.values()), offset, limit)


async def of_key(
    ops: ServerOperations, credential: str, offset: int, limit: int
) -> Listing[schemas.Stream]:
    """The ones seen last come first, and those that only the other mode holds come after them."""
    modes = [mode for mode in ops.store.modes if await mode.knows_credential(credential)]
    ids = list(dict.fromkeys([key for m in modes for key in await m.of_credential(credential)]))
    shown = ids[offset : offset + limit]
    known = await ops.directory.describe(shown)
    rows = await stream_rows(ops, [known[key] for key in shown if key in known])
    return listing(rows, offset, limit, len(ids))


async def keys(
    ops: ServerOperations, offset: int, limit: int, words: str = ""
) -> Listing[schemas.Key]:
    """Keys whose name holds the words. Those switched off come first, then the named and busy."""
    names, orders = await ops.keys.all_names(), await ops.runtime.controls.poll()
    off = {switch.name: switch for switch in orders.switches if switch.scope == "credential"}
    matching = [key for key, name in names.items() if words.lower() in name.lower()]
    counts = await ops.keys.streams() if matching or not words else {}
    ids = matching if words else [*counts, *(key for key in off if key not in counts)]

    def place(key: str) -> tuple[bool, bool, int, str]:
        return key not in off, not names.get(key), -counts.get(key, 0), key

    first = await asyncio.to_thread(heapq.nsmallest, offset + limit, ids, key=place)
    policies = await ops.modes.policies(first[offset:])
    rows = [
        schemas.Key(
            id=key,
            name=names.get(key, ""),
            policy=policies[key].name,
            streams=counts.get(key, 0),
            switch=off.get(key),
        )
        for key in first[offset:]
    ]
    return listing(rows, offset, limit, len(ids))


async def key(ops: ServerOperations, credential: str) -> schemas.Key:
    switch = (await ops.runtime.controls.poll()).switch("credential", credential)
    if not (switch or await ops.keys.knows(credential)):
        raise not_found("key")
    streams = (await ops.store.credentials()).get(credential, 0)
    name = (await ops.keys.names([credential])).get(credential, "")
    policy = (await ops.modes.policies([credential]))[credential].name
    return schemas.Key(id=credential, name=name, policy=policy, streams=streams, switch=switch)


async def _page(
    ops: ServerOperations, streams: Sequence[Stream], offset: int, limit: int
) -> Listing[schemas.Stream]:
    rows = await stream_rows(ops, streams[offset : offset + limit])
    return listing(rows, offset, limit, len(streams))
