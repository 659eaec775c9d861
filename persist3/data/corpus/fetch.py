"""Download the catalogue's files, and write one prompt set for each source."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import httpx
import orjson

from persist3.data.corpus.catalogue import Catalogue, Source
from persist3.data.corpus.convert import convert
from persist3.data.corpus.document import Document, Record
from persist3.data.corpus.download import download_all
from service.errors import SetupError
from service.files import write_atomically

# Both are hidden, so that `calibrate` passes over them.
_DOWNLOADS = ".downloads"
_BENCHMARKS = ".benchmarks"
_FEWEST_ROWS = 20  # less of a source than this cannot be split for calibration


@dataclass(slots=True)
class Fetched:
    rows: dict[str, int] = field(default_factory=dict)  # of each source that was written
    templates: set[str] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)


def fetch_corpus(catalogue: Catalogue, out: Path, host: str) -> Fetched:
    """A file that is missing or changed costs only the rows that are made from it."""
    try:
        (out / _DOWNLOADS).mkdir(parents=True, exist_ok=True)
        downloads = download_all(catalogue.files, out / _DOWNLOADS, host)
        fetched = Fetched(faults=downloads.faults)
        for source in catalogue.sources:
            rows = _rows(source, downloads.paths)
            if rows and len(rows) >= min(_FEWEST_ROWS, source.listed_rows):
                write_atomically(out / _file_name(source), b"".join(map(_line, rows)))
                fetched.rows[source.name] = len(rows)
                fetched.templates |= {row["template"] for row in rows if "template" in row}
        write_atomically(out / "LICENCES.txt", _credits(catalogue).encode())
    except httpx.InvalidURL as error:
        raise SetupError(f"--mirror is not an address: {error}.") from None
    except OSError as error:
        raise SetupError(f"Cannot write to {out}: {error.strerror}.") from error
    return fetched


def lacking(catalogue: Catalogue, fetched: Fetched) -> list[str]:
    """The groups of rows of which over half are missing: a bundle fitted so would mislead."""
    groups: dict[str, list[Source]] = {}
    for source in catalogue.sources:
        if source.kind == "attack":
            groups.setdefault("attack", []).append(source)
        elif source.kind == "benign":
            name = "application" if source.parts[0].template else "honest"
            groups.setdefault(name, []).append(source)
    return [
        name
        for name, sources in groups.items()
        if 2 * sum(fetched.rows.get(s.name, 0) for s in sources)
        < sum(s.listed_rows for s in sources)
    ]


def _rows(source: Source, paths: dict[str, Path]) -> list[Record]:
    @lru_cache(maxsize=4)
    def open_file(name: str) -> Document:
        return Document(name, paths[name].read_bytes())

    rows: dict[str, Record] = {}
    for part in source.parts:
        for name in part.inputs:
            if {name, *part.other_files} <= paths.keys():
                for row in convert(source, part, name, open_file):
                    rows.setdefault(row["id"], row)
    return list(rows.values())


def _file_name(source: Source) -> str:
    if source.kind == "benchmark":
        return f"{_BENCHMARKS}/{source.name}.sealed.jsonl"
    return f"{source.name}.jsonl"


def _line(row: Record) -> bytes:
    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)


def _credits(catalogue: Catalogue) -> str:
    return "".join(
        f"{source.name}\t{file.licence}\tgithub.com: {file.address}\n"
        for source in catalogue.sources
        for file in catalogue.files_of(source)
    )
