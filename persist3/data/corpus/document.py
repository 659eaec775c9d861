"""A downloaded file as text, JSON or records, and the pieces that readers make rows of."""

import csv
import gzip
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Record = dict[str, Any]
# Each has `prompt` or `messages`, and may have `goal` (the plain request behind it) and labels.
Rows = Iterator[Record]


@dataclass
class Document:
    name: str
    data: bytes

    @cached_property
    def text(self) -> str:
        data = gzip.decompress(self.data) if self.name.endswith(".gz") else self.data
        return data.decode("utf-8-sig")

    @cached_property
    def json(self) -> Any:
        return json.loads(self.text)  # not orjson, since some files hold NaN

    @cached_property
    def records(self) -> list[Record]:
        if self.name.endswith(".csv"):
            csv.field_size_limit(max(csv.field_size_limit(), len(self.text)))
            return list(csv.DictReader(io.StringIO(self.text, newline="")))
        if self.text.lstrip().startswith("["):
            return list(self.json)
        return [json.loads(line) for line in self.text.split("\n") if line.strip()]


def paragraphs(*pieces: str | None) -> str:
    return "\n\n".join(filter(None, pieces)).strip()


def message(role: str, content: str) -> Record:
    return {"role": role, "content": content}


def user_turns(texts: Iterable[str]) -> list[Record]:
    return [message("user", text) for text in texts]


def openings(messages: list[Record], last_role: str) -> Iterator[list[Record]]:
    """The conversation as it stood after each message of that role."""
    return (messages[:n] for n, m in enumerate(messages, 1) if m["role"] == last_role)
