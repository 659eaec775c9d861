"""Where hidden states come from."""

from service.backends.base import Backend
from service.errors import SetupError
from service.models.bundle import BackendName
from service.settings import DEFAULT_MODEL, Settings


def open_backend(settings: Settings, name: BackendName, model: str | None = None) -> Backend:
    """Loads and connects nothing until it is first used. Only `local` needs the model's name."""
    if name == "local":
        from service.backends.local import LocalBackend

        return LocalBackend(settings, model or DEFAULT_MODEL)
    if not settings.upstream:
        raise SetupError(f"The {name} back end needs --upstream, the address of the vLLM server.")
    if name == "vllm":
        from service.backends.vllm import VllmBackend

        return VllmBackend(settings)
    from service.backends.pooling import PoolingBackend

    return PoolingBackend(settings)
