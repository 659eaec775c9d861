"""The operator port's tokens, and the header by which commands know that port."""

import hmac

from service.settings import Settings
from service.store import Store

PORT_HEADER = "x-persist3-operator"


async def operator_token(settings: Settings, store: Store) -> str:
    """Unless it is set, it is made once and kept in the store, for replicas and the command."""
    if settings.admin_token:
        return settings.admin_token.get_secret_value()
    return (await store.secret("operator token")).hex()


def gateway_token(settings: Settings, operators: str) -> str:
    """Unless it is set, it follows from the operator's token, which it does not reveal."""
    if settings.gateway_token:
        return settings.gateway_token.get_secret_value()
    return hmac.new(operators.encode(), b"gateway", "sha256").hexdigest()
