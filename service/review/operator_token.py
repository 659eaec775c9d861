"""The operator's token, and the header by which commands know the port that takes it."""

from service.settings import Settings
from service.store import Store

PORT_HEADER = "x-persist3-operator"


async def operator_token(settings: Settings, store: Store) -> str:
    """Unless it is set, it is made once and kept in the store, for replicas and the command."""
    if settings.admin_token:
        return settings.admin_token.get_secret_value()
    return (await store.secret("operator token")).hex()
