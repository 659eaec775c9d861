"""The guards' models, with the service's HTTP client and its kind of error."""

from pydantic import SecretStr

from guards.base import GuardError
from guards.catalogue import LoadedGuards
from guards.text.pretrained import LoadError
from service.errors import SetupError
from service.http.endpoint import JsonEndpoint
from service.settings import Settings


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


def models_by_policy(settings: Settings) -> dict[str, GuardModels]:
    """The default has the empty name. Start them in this order, since they share models."""
    models = {"": GuardModels(settings.guards, replies=True)}
    for name in settings.policies:
        guards = settings.under(name).guards
        models[name] = GuardModels(guards, replies=True, others=list(models.values()))
    return models
