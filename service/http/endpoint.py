"""A model server, as the guards see one."""

from typing import Any

from pydantic import SecretStr

from guards.base import GuardError
from service.errors import UnavailableError
from service.http.upstream import Upstream
from service.settings import Settings


class JsonEndpoint:
    def __init__(self, root: str, key: SecretStr | None) -> None:
        self.server = Upstream(root, Settings.model_construct(upstream_key=key))

    async def post(self, path: str, body: dict[str, Any]) -> Any:
        try:
            status, answer = await self.server.json(path, body)
        except UnavailableError as error:
            raise GuardError(str(error)) from None
        if status != 200:
            # The answer is not quoted, as it may repeat the prompt.
            raise GuardError(f"{self.server.root}{path} answered with status {status}")
        return answer
