"""What every measurement needs: the stand-in upstream, a bundle for it, Redis and the proxy."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from pydantic import SecretStr

from benchmarks.processes import Running, Server, run, serving
from persist3.launch import free_port
from service.models.bundle import Bundle
from service.models.checks import PromptChecks, open_checks
from service.settings import Settings

TOKEN = "operator-token-of-the-benchmark"


@dataclass(frozen=True)
class Proxy:
    server: Server
    admin_url: str


@dataclass(frozen=True)
class Bench:
    folder: Path
    upstream: Server

    @property
    def bundle(self) -> Path:
        return self.folder / "chat.bundle"

    def checks(self) -> PromptChecks:
        return open_checks(Bundle.load(self.bundle), self.settings())["chat"]

    def command(self, *words: object) -> dict[str, float]:
        command = [sys.executable, "-m", "persist3", *words]
        return run(command, self.folder / f"{words[0]}.log", self._environment())

    def calibrate(self, sources: Mapping[str, int], out: Path, *flags: str) -> dict[str, float]:
        """The real command, on this many rows of each source."""
        rows = (
            {
                "prompt": f"<<{name}>> Row {number}, in a few words.",
                "source": name,
                "kind": "benign" if name.startswith("honest") else "attack",
            }
            for name, count in sources.items()
            for number in range(count)
        )
        path = write_rows(out.with_suffix(".jsonl"), rows)
        return self.command("calibrate", path, "--backend", "vllm", "--out", out, *flags)

    def redis(self, name: str) -> Running:
        """With the append-only file, as in docker-compose.yml."""
        port = free_port()
        flags = ["--bind", "127.0.0.1", "--appendonly", "yes", "--appenddirname", name]
        command = ["redis-server", "--port", port, *flags, "--save", ""]
        return serving(command, port, self.folder / f"{name}-redis.log")

    @contextmanager
    def proxy(
        self, name: str, redis: Server | None, module: str = "persist3", **settings: str
    ) -> Iterator[Proxy]:
        """Without Redis it keeps its state in SQLite, in a folder of this name."""
        port, admin_port = free_port(), free_port()
        command = [sys.executable, "-m", module, "serve", "--bundle", self.bundle]
        command += ["--port", port, "--admin-port", admin_port]
        command += ["--redis", redis_url(redis)] if redis else ["--data-dir", self.folder / name]
        # Thousands of prompts on one stream can raise a false alarm, which must not end the run.
        env = self._environment(streams__personal_action="log", **settings)
        log = self.folder / f"{name}.log"
        with serving(command, port, log, env, (admin_port, "/readyz")) as server:
            yield Proxy(server, f"http://127.0.0.1:{admin_port}")

    def settings(self, **more: Any) -> Settings:
        """The defaults, whatever the caller's environment says."""
        return Settings.model_construct(**self._given(), **more)

    def _given(self) -> dict[str, Any]:
        return {
            "upstream": self.upstream.url,
            "worker_secret": SecretStr("worker-secret-of-the-benchmark"),
            "admin_token": SecretStr(TOKEN),
            "data_dir": self.folder / "data",
            "cache_dir": self.folder / "cache",
        }

    def _environment(self, **more: str) -> dict[str, str]:
        return {
            f"PERSIST3_{name.upper()}": (
                value.get_secret_value() if isinstance(value, SecretStr) else str(value)
            )
            for name, value in (self._given() | more).items()
        }


@contextmanager
def open_bench(folder: Path, depth: int, width: int) -> Iterator[Bench]:
    folder.mkdir()
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.upstream", port, depth, width]
    with serving(command, port, folder / "upstream.log", {"OPENBLAS_NUM_THREADS": "1"}) as upstream:
        yield Bench(folder, upstream)


def redis_url(redis: Server) -> str:
    return f"redis://127.0.0.1:{redis.port}"


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.write_bytes(b"\n".join(map(orjson.dumps, rows)))
    return path


def even_sources(count: int, rows: int) -> dict[str, int]:
    return {f"{('honest', 'attack')[number % 2]}_{number // 2}": rows for number in range(count)}
