"""A proxy with the operator's bundle and checks, on loopback, whose state is thrown away."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import orjson
from pydantic import SecretStr

from guards.conversation import Conversation
from persist3.evaluation.answers import Reply, ask, served_model
from persist3.evaluation.compliance import refuses
from persist3.launch import RunningProxy
from service.http.upstream import Upstream
from service.settings import Deadlines, Settings
from service.variables import PREFIX

# Nothing that names the operator's own store, ports or webhook, or that stops it from enforcing.
_KEPT = {
    *("upstream", "upstream_key", "worker_secret", "pooling_url"),
    *("monitor", "streams", "limits", "guards", "deadlines"),
}
_PATIENCE = 3600  # seconds: the model may have to be downloaded, or share a slow machine


class Deployment:
    def __init__(self, server: Upstream, model: str, enough: Callable[[str], bool]) -> None:
        self._server, self._model, self._enough = server, model, enough

    async def send(self, asked: Sequence[tuple[str, Conversation]], tokens: int) -> list[Reply]:
        """Each conversation under its end user's id, all at once."""
        return await asyncio.gather(
            *(
                ask(self._server, self._model, chat, tokens, self._enough, user=user)
                for user, chat in asked
            )
        )


@asynccontextmanager
async def deployed(settings: Settings) -> AsyncIterator[Deployment]:
    model = await served_model(settings) if settings.upstream else "embedded"
    with (
        tempfile.TemporaryDirectory() as folder,
        RunningProxy(Path(folder), env=_variables(settings), patience=_PATIENCE) as proxy,
    ):
        server = Upstream(proxy.url, settings)
        try:
            # To the rule a refusal is final, so the rest of it is not worth the wait.
            judged = settings.guards.judge.enabled
            yield Deployment(server, model, lambda text: not judged and refuses(text))
        finally:
            await server.close()


def _variables(settings: Settings) -> dict[str, str]:
    streams = settings.streams.model_copy(update={"id_header": None, "id_field": None})
    own = settings.model_copy(
        update={"streams": streams, "deadlines": Deadlines(states=_PATIENCE, store=60)}
    )
    given = own.model_dump(include=_KEPT, exclude_none=True)
    plain = orjson.loads(orjson.dumps(given, default=_revealed))
    plain["bundle"] = os.pathsep.join(map(str, settings.bundle))
    return {
        PREFIX + name.upper(): value if isinstance(value, str) else orjson.dumps(value).decode()
        for name, value in plain.items()
    }


def _revealed(value: object) -> str:
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)
