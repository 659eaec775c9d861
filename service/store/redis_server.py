"""Whether the Redis servers take writes, have room, and keep what they are given."""

import math
import time

from service.store.engine import Room
from service.store.redis_link import RedisLink

SCRUB_SECONDS = 60  # between two rewrites, each of which copies all that Redis holds


class RedisDatabase:
    def __init__(self, link: RedisLink) -> None:
        self._link = link
        self._scrub_wanted = False
        self._scrubbed = -math.inf
        self.close = link.close

    def scrub(self) -> None:
        self._scrub_wanted = True

    async def probe(self) -> None:
        for key in await self._link.key_on_each_server("persist3:probe:"):
            await self._link.call("SET", key, "", "EX", 60)
        if self._scrub_wanted and time.monotonic() > self._scrubbed + SCRUB_SECONDS:
            await self._rewrite_files()

    async def room(self) -> Room | None:
        rooms = [
            Room(max(limit - info["used_memory"], 0), info["used_memory"])
            for info in await self._link.on_each_server("INFO")
            if (limit := info.get("maxmemory") or info.get("total_system_memory"))
        ]
        return min(rooms, default=None)

    async def risks(self) -> list[str]:
        infos = await self._link.on_each_server("INFO")
        if not infos:
            return [
                "Redis does not answer INFO for this user, so its persistence and eviction policy "
                "are unknown, and review text cannot be fitted to its memory. Allow `+info`."
            ]
        risks = []
        if any(info.get("aof_enabled") == 0 for info in infos):
            risks.append(
                "Redis has `appendonly no`: its restart loses the escalations, off switches, "
                "enrolled prompts and audit trail since its last snapshot. Set `appendonly yes`."
            )
        for policy in sorted({str(info.get("maxmemory_policy", "noeviction")) for info in infos}):
            if policy != "noeviction":
                # Only streams that are not escalated have an expiry.
                evicted = (
                    "escalations, off switches, enrolled prompts and the hash key"
                    if policy.startswith("allkeys")
                    else "the evidence against streams that are not yet escalated"
                )
                risks.append(
                    f"Redis has `maxmemory-policy {policy}`: when it is full, it silently loses "
                    f"{evicted}. Set `maxmemory-policy noeviction`."
                )
        return risks

    async def _rewrite_files(self) -> None:
        infos = await self._link.on_each_server("INFO")
        # A rewrite that is under way may have begun before the erasure.
        if not any(info.get("aof_rewrite_in_progress") for info in infos):
            self._scrubbed = time.monotonic()
            self._scrub_wanted = False
            if any(info.get("aof_enabled") for info in infos):
                await self._link.on_each_server("BGREWRITEAOF")
