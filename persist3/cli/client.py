"""The commands' way to a running server's operator API."""

import asyncio
import getpass
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
import orjson

from service.errors import SetupError
from service.files import write_atomically
from service.review.operator_token import PORT_HEADER, operator_token
from service.review.visible import visible
from service.settings import Settings
from service.store import FILE_NAME, open_store

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def find_token(settings: Settings) -> str:
    if not (settings.admin_token or settings.redis or (settings.data_dir / FILE_NAME).exists()):
        raise SetupError(
            f"No server has run on {settings.data_dir}. Give the server's --data-dir, --redis or "
            "--config, or set PERSIST3_ADMIN_TOKEN."
        )

    async def read() -> str:
        store = open_store(settings)
        try:
            return await operator_token(settings, store)
        finally:
            await store.close()

    return asyncio.run(read())


class Client:
    def __init__(self, settings: Settings, url: str | None) -> None:
        host = _ANY_ADDRESS.get(settings.admin_host, settings.admin_host)
        self._own = url is None
        self._url = (
            url or str(httpx.URL(scheme="http", host=host, port=settings.admin_port))
        ).rstrip("/")
        self._headers = {
            b"Authorization": f"Bearer {find_token(settings)}".encode(),
            b"X-Persist3-Actor": quote(f"{_user()} (command)").encode(),
        }

    def call(self, method: str, *path: str, **options: Any) -> Any:
        with self._open(method, *path, **options) as response:
            return orjson.loads(response.read())

    def rows(self, *path: str, limit: int, **params: Any) -> Iterator[Any]:
        """A list's rows, through as many pages as it takes."""
        offset = 0
        while offset < limit:
            step = min(limit - offset, 1000)
            page = self.call("GET", *path, params={"offset": offset, "limit": step, **params})
            yield from page["data"]
            offset += step
            if not page["has_more"]:
                return

    def save(self, out: Path, *path: str) -> None:
        with self._open("GET", *path) as response:
            data = response.read()
        try:
            write_atomically(out, data, 0o600)  # it may hold prompts
        except OSError as error:
            raise SetupError(f"Cannot write {out}: {error.strerror}.") from None
        print(f"Wrote {out}.")

    @contextmanager
    def _open(self, method: str, *path: str, **options: Any) -> Iterator[httpx.Response]:
        if unusable := {"", ".", ".."} & {*path}:  # these would name another route
            raise SetupError(f"{unusable.pop()!r} is not an id.")
        url = "/".join([self._url, "admin", *(quote(part, safe="") for part in path)])
        try:
            # The token for this machine's own server must not pass through an HTTP proxy.
            with httpx.stream(
                method, url, headers=self._headers, timeout=120, trust_env=not self._own, **options
            ) as response:
                if not (response.is_success and PORT_HEADER in response.headers):
                    raise SetupError(self._explain(response))
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise SetupError(
                f"Cannot reach the operator port at {self._url} ({error}). Is `persist3 serve` "
                "running? Name it with --admin-port or --url."
            ) from None

    def _explain(self, response: httpx.Response) -> str:
        if PORT_HEADER not in response.headers:
            return f"{self._url} answered {response.status_code}. Is it the operator port?"
        if response.status_code == 401:
            return (
                f"{self._url} has another token. Give that server's --data-dir, --redis or "
                "--config, or set PERSIST3_ADMIN_TOKEN."
            )
        with suppress(ValueError, KeyError, TypeError):
            return visible(orjson.loads(response.read())["error"]["message"])
        return f"{self._url} answered {response.status_code}. See its log."


def _user() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a container's user may have no name
        return "unknown"
