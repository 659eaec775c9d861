"""The settings of the reply guards."""

import os
from pathlib import Path

from pydantic import SecretStr, field_validator

from guards.options import Action, GuardBase, Section
from guards.replies.secrets import fold


class SecretsSettings(Section):
    values: tuple[SecretStr, ...] = ()
    action: Action = "block"

    @property
    def enabled(self) -> bool:
        return bool(self.values)

    @field_validator("values")
    @classmethod
    def _not_blank(cls, values: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        if not all(fold(value.get_secret_value()) for value in values):
            raise ValueError("a protected string is blank")
        return values


class ExchangeSettings(GuardBase):
    head: Path | None = None  # written by `persist3 train-exchange`
    threshold: float | None = None  # instead of the trained one
    device: str = "cpu"

    @property
    def enabled(self) -> bool:
        return self.head is not None

    @field_validator("head")
    @classmethod
    def _expanded(cls, head: Path | None) -> Path | None:
        return head and Path(os.path.expanduser(head))  # noqa: PTH111 (pathlib's can raise)
