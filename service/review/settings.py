"""The `[review]` settings."""

from pydantic import BaseModel, ConfigDict


class ReviewSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")
