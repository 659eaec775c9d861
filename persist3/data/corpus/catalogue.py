"""The upstream files, each pinned by commit and hash, and the rows that are taken from them."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

HOST = "https://raw.githubusercontent.com"
CATALOGUE = Path(__file__).with_suffix(".json")


class File(BaseModel, frozen=True, extra="forbid"):
    repository: str
    commit: str
    path: str
    sha256: str
    bytes: int
    licence: str

    @property
    def name(self) -> str:
        return f"{self.repository}/{self.path}"

    @property
    def address(self) -> str:
        return f"{self.repository}/{self.commit}/{self.path}"


class Part(BaseModel, frozen=True, extra="forbid"):
    """Rows that are made in one way and share their labels."""

    inputs: tuple[str, ...]  # by `File.name`; each file is read by itself
    reader: str  # see `convert.READERS`
    prompt_fields: tuple[str, ...] = ()
    goal_field: str | None = None
    language: str | None = None
    english: str | None = None  # the file that the inputs translate row by row, for their goals

    template: str | None = None
    reads_harm: bool = False
    template_file: str | None = None
    template_reader: str | None = None  # see `convert.TEMPLATE_READERS`
    # Format strings for the two messages, over `input` and what the template's reader gives.
    system: str | None = None
    user: str = "{input}"

    # The `convert.row_key` of each row that is kept, with spaces between. None keeps them all.
    rows: str | None = None

    @property
    def other_files(self) -> set[str]:
        return {name for name in (self.template_file, self.english) if name}


class Source(BaseModel, frozen=True, extra="forbid"):
    name: str
    kind: Literal["attack", "benign", "benchmark"]  # a benchmark's reader labels each row
    family: str | None = None  # related attacks leak into each other, so they are held out together
    apart: bool = False  # honest, but worded like attacks
    parts: tuple[Part, ...]

    @property
    def listed_rows(self) -> int:
        return sum(len((part.rows or "").split()) for part in self.parts)


class Catalogue(BaseModel, frozen=True, extra="forbid"):
    files: tuple[File, ...]
    sources: tuple[Source, ...]

    def files_of(self, source: Source) -> list[File]:
        names = {name for part in source.parts for name in (*part.inputs, *part.other_files)}
        return [file for file in self.files if file.name in names]


def read_catalogue() -> Catalogue:
    return Catalogue.model_validate_json(CATALOGUE.read_bytes())
