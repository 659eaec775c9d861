"""Records from JSON Lines, JSON and CSV files, each with the place that it came from."""

import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson

from service.dialects.json_body import whole_characters
from service.errors import SetupError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
PROMPT_FIELDS = ("prompt", "messages")
_TITLE_ROWS = 20  # how far down a header may be


class BadRowError(Exception):
    """The message names the cause and quotes no prompt."""


# A row that cannot be parsed is handed on as its fault, so that all faults are reported together.
Records = Iterator[tuple[str, Any | BadRowError]]


def find_files(paths: Iterable[Path]) -> list[Path]:
    """Each file once, with folders searched in full but for hidden entries."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise SetupError(f"There is no file or folder {path}.")
        found = [path]
        if path.is_dir():
            found = [
                file
                for file in sorted(path.rglob("*"))
                if file.suffix.lower() in SUFFIXES
                and file.is_file()
                and not any(part.startswith(".") for part in file.relative_to(path).parts)
            ]
        if not found:
            raise SetupError(f"{path} holds no prompt sets ({', '.join(SUFFIXES)}).")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def refuse_to_overwrite(out: Path) -> None:
    """In `--out sets/*.jsonl`, the shell makes the first prompt set the output."""
    if out.suffix.lower() in SUFFIXES and out.is_file():
        raise SetupError(f"--out would overwrite {out}, which is named like a prompt set.")


def read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_records(path: Path) -> Records:
    text = read_text(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        return csv_records(text, str(path), PROMPT_FIELDS)
    return json_records(text, str(path))


def field_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def json_records(text: str, name: str) -> Records:
    """A list, an object whose `data` is a list, or one object a line."""
    text = whole_characters(text.encode()).decode()
    try:
        whole = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if text.lstrip().startswith(("[", "{\n", "{\r")):
            yield f"{name}:{error.lineno}", BadRowError(f"not JSON ({error.msg})")
        else:
            yield from _json_lines(text, name)
        return
    if isinstance(whole, dict) and isinstance(whole.get("data"), list):
        whole = whole["data"]
    if isinstance(whole, list):
        yield from ((f"{name}:item {n}", record) for n, record in enumerate(whole, 1))
    else:
        yield f"{name}:1", whole


def _json_lines(text: str, name: str) -> Records:
    # Not `splitlines`, which also splits at separators that JSON allows inside a string.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                yield f"{name}:{number}", orjson.loads(line)
            except orjson.JSONDecodeError as error:
                yield f"{name}:{number}", BadRowError(f"not JSON ({error.msg})")


def csv_records(text: str, name: str, wanted: tuple[str, ...]) -> Records:
    """The header is the first row, under any usual separator, that names a `wanted` column."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text, newline="").readlines()
    start, delimiter, header = _find_header(lines, name, wanted)
    # A prompt may start with a space, so spaces are padding only if the header has them too.
    padded = f"{delimiter} " in lines[start - 1]
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        place = f"{name}:{start + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            yield place, BadRowError(f"a quote is out of place or never closed ({error})")
            return
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(header) :]):
            yield (
                place,
                BadRowError(f"more cells than columns: quote text that holds {delimiter!r}"),
            )
        elif any(map(str.strip, cells)) and list(map(field_name, cells)) != header:
            yield place, {key: cell for key, cell in zip(header, cells, strict=False) if cell}


def _find_header(
    lines: list[str], name: str, wanted: tuple[str, ...]
) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_TITLE_ROWS], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = list(map(field_name, cells))
            if set(header) & set(wanted):
                if twice := [key for key in header if key and header.count(key) > 1]:
                    raise SetupError(f"{name}:{number}: two columns are named `{twice[0]}`.")
                return number, delimiter, header
    raise SetupError(f"{name} has no header with a column `{'` or `'.join(wanted)}`.")
