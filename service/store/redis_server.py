"""Whether the Redis servers take writes, have room, and keep what they are given."""

from service.store.engine import Room
from service.store.redis_link import RedisLink


class RedisDatabase:
    def __init__(self, link: RedisLink) -> None:
        self._link = link
        self.close = link.close

    async def probe(self) -> None:
        for key in await self._link.key_on_each_server("persist3:probe:"):
            await self._link.call("SET", key, "", "EX", 60)

    async def room(self) -> Room | None:
        rooms = [
            Room(max(limit - info["used_memory"], 0), info["used_memory"])
            for info in await self._link.info()
            if (limit := info.get("maxmemory") or info.get("total_system_memory"))
        ]
        return min(rooms, default=None)

    async def risks(self) -> list[str]:
        infos = await self._link.info()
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
