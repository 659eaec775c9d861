"""Starts servers on loopback and reads their CPU time and memory. Linux only."""

import os
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

ROOT = Path(__file__).parent.parent
START_SECONDS = 120
Command = Sequence[object]


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    ready_seconds: float

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def family(self) -> list[int]:
        pids = [self.pid]
        for pid in pids:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                with suppress(FileNotFoundError):  # a thread that has just ended
                    pids += map(int, children.read_text().split())
        return pids

    def cpu_seconds(self) -> float:
        # What clock_getcpuclockid(3) returns. /proc counts only in hundredths of a second.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.family())

    def megabytes(self, field: str = "VmRSS") -> float:
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self.family())
        return sum(int(text.split(f"{field}:")[1].split()[0]) for text in statuses) * 1024 / 1e6

    def forget_peak(self) -> None:
        """Start `VmHWM` again from the present size."""
        for pid in self.family():
            Path(f"/proc/{pid}/clear_refs").write_text("5")


Running = AbstractContextManager[Server]


@contextmanager
def serving(
    command: Command,
    port: int,
    log: Path,
    env: Mapping[str, str] | None = None,
    ready: tuple[int, str] | None = None,
) -> Iterator[Server]:
    """Waits until the port is open, or until the port and path in `ready` answer 200."""
    started = time.monotonic()
    with _spawn(command, log, env) as process:
        try:
            while not _answers(*(ready or (port, None))):
                if process.poll() is not None or time.monotonic() - started > START_SECONDS:
                    raise RuntimeError(f"{log.stem} did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.02)
            yield Server(process.pid, port, time.monotonic() - started)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def run(command: Command, log: Path, env: Mapping[str, str]) -> dict[str, float]:
    """Runs a command to its end. Returns the time that it took and its peak memory."""
    started, peak = time.monotonic(), 0.0
    with _spawn(command, log, env) as process:
        # Polled, because wait4 would report this process's own size as the child's floor.
        while process.poll() is None:
            with suppress(OSError, IndexError):  # it has just ended
                peak = max(peak, Server(process.pid, 0, 0).megabytes("VmHWM"))
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{log.stem} failed:\n{log.read_text()[-3000:]}")
    return {"ms": 1000 * (time.monotonic() - started), "megabytes": peak}


def _spawn(command: Command, log: Path, env: Mapping[str, str] | None) -> subprocess.Popen[bytes]:
    # Not the caller's own settings, which might name a real Redis or a collector.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PERSIST3_", "OTEL_"))}
    with log.open("wb") as output:
        return subprocess.Popen(
            [str(part) for part in command],
            cwd=log.parent,
            env={**inherited, "PYTHONPATH": str(ROOT), **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


def _answers(port: int, path: str | None) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.connect()
        if path is None:
            return True
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
