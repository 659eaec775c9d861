"""Where hidden states come from."""

from service.backends.base import Backend
from service.backends.local import LocalBackend
from service.backends.pooling import PoolingBackend
from service.backends.vllm import VllmBackend
from service.errors import SetupError
from service.models.bundle import BackendName
from service.settings import DEFAULT_MODEL, Settings

BACKENDS: dict[str, type[Backend]] = {
    "local": LocalBackend,
    "vllm": VllmBackend,
    "pooling": PoolingBackend,
}


def open_backend(settings: Settings, name: BackendName, model: str | None = None) -> Backend:
    """Loads and connects nothing until it is first used. Only an embedded one needs `model`."""
    if not (BACKENDS[name].embedded or settings.upstream):
        raise SetupError(f"The {name} back end needs --upstream, the address of the vLLM server.")
    return BACKENDS[name](settings, model or DEFAULT_MODEL)
