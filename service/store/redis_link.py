"""A connection to Redis, Sentinel or Cluster, with a deadline on every call."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis import exceptions
from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from service.errors import SetupError, UnavailableError
from service.store.deadline import Deadline
from service.store.engine import FREE_ROOM

CONNECTIONS = 32
QUEUE_DEADLINES = 10  # how long a call may wait for a connection, while Redis answers the others
REPLICA_SECONDS = 0.1
_KEYS_TRIED = 256  # enough to reach every shard of a cluster of dozens
Argument = str | bytes | int | float
_FAULTS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
_DEMOTED = (exceptions.ReadOnlyError, exceptions.MasterDownError)


class Script:
    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


class RedisLink:
    def __init__(self, url: str, deadline: float) -> None:
        self._deadline = deadline
        self._turns = asyncio.Semaphore(CONNECTIONS)
        self._missed = 0  # deadlines, so far
        self._moved = False  # whether the address may now lead to another server than our sockets
        self._sentinel: Sentinel | None = None
        try:
            self._client = self._open(url)
            if pool := getattr(self._client, "connection_pool", None):
                pool.make_connection()  # connects to nothing, but refuses an unknown option
        except ValueError, TypeError:
            # The cause would quote the address, and so the password.
            raise SetupError(
                "Bad `redis` address. Expected redis://[:PASSWORD@]HOST:PORT[/DB], "
                "redis+sentinel://[:PASSWORD@]HOST:PORT,.../NAME or "
                "redis+cluster://[:PASSWORD@]HOST:PORT,... (rediss for TLS), with special "
                "characters in the password percent-encoded."
            ) from None

    async def call(self, *command: Argument) -> Any:
        return await self._bounded(self._client.execute_command, *command)

    async def run(self, script: Script, keys: Sequence[str], *arguments: Argument) -> Any:
        return await self._bounded(self._evaluate, script, len(keys), *keys, *arguments)

    async def each(self, commands: Sequence[Sequence[Argument]]) -> list[Any]:
        """In one round trip, and not atomically."""
        return list(await self._bounded(self._pipeline, commands)) if commands else []

    async def run_replicated(self, script: Script, keys: Sequence[str], *values: Argument) -> Any:
        """Give a replica a moment to receive the write before a failover can lose it."""
        if not (self._sentinel or isinstance(self._client, RedisCluster)):
            return await self.run(script, keys, *values)
        write = "EVAL", script.source, len(keys), *keys, *values
        return await self._bounded(self._replicate, write, keys[0])

    async def on_each_server(self, command: str) -> list[Any]:
        """Each primary's answer. None of them, if this user may not give the command."""
        return list(await self._bounded(self._ask_each, command))

    async def key_on_each_server(self, prefix: str) -> list[str]:
        if not isinstance(self._client, RedisCluster):
            return [f"{prefix}0"]
        await self._bounded(self._client.initialize)
        slots, keys = self._client.nodes_manager.slots_cache, {}
        for key in (f"{prefix}{number}" for number in range(_KEYS_TRIED)):
            nodes = slots.get(self._client.keyslot(key))
            keys[nodes[0].name if nodes else ""] = key
        return list(keys.values())

    async def close(self) -> None:
        for client in (self._client, *(self._sentinel.sentinels if self._sentinel else ())):
            await client.aclose()

    async def _bounded(self, work: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        missed, latest = self._missed, time.monotonic() + QUEUE_DEADLINES * self._deadline
        try:
            async with self._turns:
                # Waiting behind our own calls is no fault of Redis's, unless one got no answer.
                if missed != self._missed or time.monotonic() > latest:
                    raise TimeoutError
                try:
                    async with Deadline(self._deadline):
                        return await self._on_primary(work, *arguments)
                except TimeoutError, exceptions.TimeoutError:
                    self._missed += 1
                    self._moved = True
                    raise
        except _FAULTS as error:
            # A failed pipeline's message quotes the command, which may hold a prompt.
            cause = str(error).rpartition("caused error: ")[2]
            cause = cause or f"no answer within {self._deadline:g} s"
            if isinstance(error, exceptions.OutOfMemoryError):
                cause = f"{cause.partition(' script: ')[0]} Redis is full. {FREE_ROOM}"
            raise UnavailableError("store", f"Redis: {cause}") from None

    async def _on_primary(self, work: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        """After a failover behind one address, the old primary keeps our sockets open."""
        if self._moved:
            await self._reconnect()
        try:
            return await work(*arguments)
        except exceptions.ResponseError as error:
            # Redis 6 wraps a script's error in one of its own.
            if not (isinstance(error, _DEMOTED) or "-READONLY " in str(error)):
                raise
        await self._reconnect()
        return await work(*arguments)

    async def _reconnect(self) -> None:
        self._moved = False
        if pool := getattr(self._client, "connection_pool", None):  # a cluster finds its own way
            await pool.disconnect(inuse_connections=False)

    async def _ask_each(self, command: str) -> Any:
        try:
            if not isinstance(self._client, RedisCluster):
                return [await self._client.execute_command(command)]
            await self._client.initialize()
            nodes = self._client.get_primaries()
            return [await self._client.execute_command(command, target_nodes=n) for n in nodes]
        except exceptions.ResponseError:  # forbidden, or renamed
            return []

    async def _evaluate(self, script: Script, *arguments: Argument) -> Any:
        try:
            return await self._client.execute_command("EVALSHA", script.sha, *arguments)
        except exceptions.NoScriptError:
            return await self._client.execute_command("EVAL", script.source, *arguments)

    async def _pipeline(self, commands: Sequence[Sequence[Argument]]) -> Any:
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return await pipeline.execute()

    async def _replicate(self, write: Sequence[Argument], key: str) -> Any:
        # WAIT speaks only for the writes on its own connection, so the two travel together.
        pipeline = self._client.pipeline(transaction=False)
        pipeline.execute_command(*write)
        wait = "WAIT", 1, max(int(min(self._deadline / 5, REPLICA_SECONDS) * 1000), 1)
        if self._sentinel:
            pipeline.execute_command(*wait)
        else:
            await self._client.initialize()
            pipeline.execute_command(*wait, target_nodes=self._client.get_node_from_key(key))
        return (await pipeline.execute())[0]

    def _open(self, url: str) -> Any:
        parts = urlsplit(url)
        scheme, _, topology = parts.scheme.partition("+")
        # One retry replaces a connection that a restart has closed.
        options: dict[str, Any] = {"protocol": 2, "retry": Retry(NoBackoff(), 1)}
        if not topology:
            return Redis.from_url(url, socket_timeout=None, **options)
        login, _, hosts = parts.netloc.rpartition("@")
        username, _, password = login.partition(":")
        nodes = [_address(host) for host in hosts.split(",")]
        query = dict(parse_qsl(parts.query))
        sentinel_password = query.pop("sentinel_password", None)
        tls: dict[str, Any] = {"ssl": scheme == "rediss", **query}
        options |= {"username": unquote(username) or None, "password": unquote(password) or None}
        # Short enough to ask another node within the deadline, when one is frozen.
        patience: dict[str, Any] = dict.fromkeys(
            ("socket_timeout", "socket_connect_timeout"), self._deadline / 3
        )
        if topology == "cluster":
            starts = [ClusterNode(*node) for node in nodes]
            return RedisCluster(
                startup_nodes=starts, require_full_coverage=False, **options, **tls, **patience
            )
        name, _, database = parts.path.strip("/").partition("/")
        if topology != "sentinel" or not name:
            raise ValueError
        asking = {"password": sentinel_password, "retry": Retry(NoBackoff(), 0), "protocol": 2}
        self._sentinel = Sentinel(nodes, sentinel_kwargs=asking | tls | patience)
        return self._sentinel.master_for(
            name, db=int(database or 0), socket_timeout=None, **options, **tls
        )


def _address(host: str) -> tuple[str, int]:
    parts = urlsplit(f"//{host}")
    if not (parts.hostname and parts.port):
        raise ValueError
    return parts.hostname, parts.port
