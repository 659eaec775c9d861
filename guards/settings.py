"""The `[guards]` settings."""

from pydantic import BaseModel, ConfigDict


class GuardSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")
