"""What the sections of the settings have in common."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, PositiveFloat
from yarl import URL

Action = Literal["flag", "block"]


def server_root(url: str) -> str:
    """A server's address, with or without `/v1`, as its root."""
    parsed = URL(url)
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query_string:
        raise ValueError("expected a server's address, such as http://127.0.0.1:8000")
    if parsed.user or parsed.password:
        raise ValueError("put no credentials in the address: set `upstream_key` or its own `key`")
    return url.rstrip("/").removesuffix("/v1")


ServerRoot = Annotated[str, AfterValidator(server_root)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class GuardBase(Section):
    action: Action = "block"
    deadline: PositiveFloat = 10  # seconds
