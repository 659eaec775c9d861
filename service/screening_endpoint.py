"""The HTTP client of the guards whose model runs on a server."""

from typing import Any

import aiohttp
import orjson
from pydantic import SecretStr

from guards.base import GuardError

MOST_BYTES = 4 * 2**20


class JsonEndpoint:
    """Has no deadline of its own: each guard has one."""

    def __init__(self, root: str, key: SecretStr | None) -> None:
        self._root = root
        headers = {"Content-Type": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key.get_secret_value()}"
        self._session = aiohttp.ClientSession(
            headers=headers,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def post(self, path: str, body: dict[str, Any]) -> Any:
        # No error quotes the answer, which may repeat the prompt.
        url, data = self._root + path, orjson.dumps(body)
        try:
            async with self._session.post(url, data=data, allow_redirects=False) as response:
                if response.status != 200:
                    raise GuardError(f"{url} answered with status {response.status}")
                answer = bytearray()
                async for chunk in response.content.iter_any():
                    answer += chunk
                    if len(answer) > MOST_BYTES:
                        raise GuardError(f"{url} answered with more than {MOST_BYTES} bytes")
            return orjson.loads(answer)
        except (aiohttp.ClientError, orjson.JSONDecodeError) as error:
            raise GuardError(f"{url} gave no usable answer ({type(error).__name__})") from None

    async def close(self) -> None:
        await self._session.close()
