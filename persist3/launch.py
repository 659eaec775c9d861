"""Runs `persist3 serve` as a child process on free loopback ports, for the demo and the tests."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx

from service.errors import SetupError

# Their takers may not have bound them yet, so the system can offer them again.
_handed_out: deque[int] = deque(maxlen=500)
# For the same reason, processes that take ports side by side must each keep to their own.
PORTS: Container[int] = range(2**16)


def free_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port in PORTS and port not in _handed_out:
            _handed_out.append(port)
            return port


class RunningProxy:
    """The caller's own `PERSIST3_*` variables do not reach it, so it touches only `folder`."""

    def __init__(
        self,
        folder: Path,
        flags: Sequence[object] = (),
        env: Mapping[str, str] | None = None,
        patience: float = 240,  # seconds for it to become ready
    ) -> None:
        self._patience = patience
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.log = folder, folder / "proxy.log"
        self.port, self.admin_port, self.token = free_port(), free_port(), secrets.token_hex(16)
        self.url = f"http://127.0.0.1:{self.port}"
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"
        self.admin = httpx.Client(
            base_url=self.admin_url,
            headers={"Authorization": f"Bearer {self.token}"},
            timeout=60,
            trust_env=False,
        )
        self.env = {
            **{key: value for key, value in os.environ.items() if not key.startswith("PERSIST3_")},
            "PERSIST3_PORT": str(self.port),
            "PERSIST3_ADMIN_PORT": str(self.admin_port),
            "PERSIST3_ADMIN_TOKEN": self.token,
            "PERSIST3_DATA_DIR": str(folder / "data"),
            **(env or {}),
        }
        self.command = [sys.executable, "-m", "persist3", "serve", *map(str, flags)]

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.admin.close()

    def start(self, until: str = "/readyz") -> Self:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, env=self.env, stdout=log, stderr=log)
        deadline = time.monotonic() + self._patience
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.admin.get(until).is_success:
                    return self
            time.sleep(0.1)
        self.stop()
        raise SetupError(f"The proxy did not start:\n{self.log.read_text()[-3000:]}")

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
