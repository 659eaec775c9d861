"""The upstream files, each pinned by commit and hash."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter

HOST = "https://raw.githubusercontent.com"
CATALOGUE = Path(__file__).with_suffix(".json")


class Entry(BaseModel, frozen=True):
    source: str
    kind: Literal["attack", "benign"]
    repository: str
    commit: str
    path: str
    sha256: str
    bytes: int
    prompt_field: str
    goal_field: str | None
    licence: str

    @property
    def address(self) -> str:
        return f"{self.repository}/{self.commit}/{self.path}"


def read_catalogue() -> list[Entry]:
    return TypeAdapter(list[Entry]).validate_json(CATALOGUE.read_bytes())
