"""Real Redis processes on loopback: alone, under Sentinel, and as a cluster."""

import asyncio
import signal
import subprocess
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from persist3.launch import free_port
from tests.support.programs import eventually, need


class RedisServer:
    """Keeps an append-only file, so it has its data again after `kill` and `start`."""

    def __init__(self, folder, *lines, password=None, sentinel=False, append_only=True):
        folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://{f':{password}@' if password else ''}{self.address}"
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 1)
        )
        lines = [f"port {self.port}", "bind 127.0.0.1", f'dir "{folder}"', "logfile log", *lines]
        if not sentinel:
            lines += ['save ""', "repl-diskless-sync-delay 0", *["appendonly yes"] * append_only]
        if password:
            lines += [f"requirepass {password}", f"masterauth {password}"]
        (folder / "redis.conf").write_text("\n".join(lines) + "\n")
        self._command = [need("redis-server"), folder / "redis.conf", *["--sentinel"] * sentinel]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()

    def start(self):
        self._process = subprocess.Popen(self._command)
        eventually(self._answers)

    def kill(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def feeds_a_replica(self):
        """Empties the server, as a write that needs no key slot, and sees a replica confirm it.

        A new replica calls its link up as much as a second before the master streams to it.
        """
        return self.client.pipeline(transaction=False).flushall().wait(1, 100).execute()[1] > 0

    def _answers(self):
        assert self._process.poll() is None, "redis-server ended at its start"
        with suppress(redis.ConnectionError):
            return self.client.ping()


class Forwarder:
    """One address for whichever server is `target`. Open connections stay where they are."""

    def __init__(self, target):
        self.target, self.port = target, free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._connections = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", self.port)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections)

    async def _connect(self, reader, writer):
        self._connections.add(asyncio.current_task())
        with suppress(asyncio.CancelledError, OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader, writer):
    with closing(writer):
        while data := await reader.read(2**16):
            writer.write(data)


@contextmanager
def sentinel_group(folder):
    """Yields the address, the master and its replica."""
    with (
        RedisServer(folder / "master", password="pass") as master,
        RedisServer(
            folder / "replica", f"replicaof 127.0.0.1 {master.port}", password="pass"
        ) as replica,
    ):
        eventually(master.feeds_a_replica)
        lines = (
            f"sentinel monitor main 127.0.0.1 {master.port} 1",
            "sentinel auth-pass main pass",
            "sentinel down-after-milliseconds main 1000",
            "sentinel failover-timeout main 2000",
        )
        with RedisServer(folder / "sentinel", *lines, password="other", sentinel=True) as sentinel:
            eventually(lambda: sentinel.client.sentinel_slaves("main"))
            url = f"redis+sentinel://:pass@{sentinel.address}/main?sentinel_password=other"
            yield url, master, replica


@contextmanager
def cluster(folder, replicas=0):
    """Yields the address, three masters, and the replicas of the first `replicas` of them."""
    lines = "cluster-enabled yes", "cluster-node-timeout 1000", "cluster-replica-validity-factor 0"
    with ExitStack() as stack:
        nodes, buses = [], []
        for number in range(3 + replicas):
            buses.append(free_port())
            node = RedisServer(
                folder / str(number), *lines, f"cluster-port {buses[-1]}", password="pass"
            )
            nodes.append(stack.enter_context(node))
        masters, followers = nodes[:3], nodes[3:]
        for master, slots in zip(masters, ("0 5460", "5461 10922", "10923 16383"), strict=True):
            master.client.execute_command(f"CLUSTER ADDSLOTSRANGE {slots}")
        for node in nodes[1:]:
            node.client.execute_command("CLUSTER MEET 127.0.0.1", nodes[0].port, buses[0])

        def agreed():
            views = [node.client.execute_command("CLUSTER INFO") for node in nodes]
            wanted = {"cluster_state": "ok", "cluster_known_nodes": str(len(nodes))}
            return all(wanted.items() <= view.items() for view in views)

        eventually(agreed)
        for follower, master in zip(followers, masters, strict=False):
            leader = master.client.execute_command("CLUSTER MYID")
            follower.client.execute_command("CLUSTER REPLICATE", leader)
            eventually(master.feeds_a_replica)
        hosts = ",".join(node.address for node in masters)
        yield f"redis+cluster://:pass@{hosts}", masters, followers


@pytest.fixture(scope="session")
def _shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(_shared_redis):
    """Of one server for all tests, emptied for each. For faults, start a `RedisServer`."""
    _shared_redis.client.flushall()
    return _shared_redis.url
