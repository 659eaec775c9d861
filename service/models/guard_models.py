"""The guards' models, with the service's HTTP client and its kind of error."""

from pydantic import SecretStr

from guards.base import GuardError
from guards.catalogue import LoadedGuards
from guards.text.pretrained import LoadError
from service.errors import SetupError
from service.http.endpoint import JsonEndpoint


class GuardModels(LoadedGuards):
    def connect(self, root: str, key: SecretStr | None) -> JsonEndpoint:
        endpoint = JsonEndpoint(root, key)
        self.closing.push_async_callback(endpoint.server.close)
        return endpoint

    async def load(self) -> None:
        try:
            await super().load()
        except (LoadError, GuardError) as error:
            raise SetupError(f"A guard cannot start: {error}") from error
