"""The three ways in which the proxy says that it cannot go on."""

from typing import Literal

Dependency = Literal["store", "upstream", "states", "guard", "bundle"]


class BadRequestError(Exception):
    """The caller's fault. The message goes to them, and names the cause but quotes no text."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class UnavailableError(Exception):
    """A dependency failed. The message is for the operator; the caller gets a 503."""

    def __init__(self, dependency: Dependency, message: str) -> None:
        super().__init__(message)
        self.dependency = dependency


class SetupError(Exception):
    """The operator has to change something. The message says what, and waiting will not help."""
