"""Download the catalogue's files, and write one prompt set for each source."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import orjson
from rich.progress import DownloadColumn, Progress

from persist3.data.corpus.catalogue import Entry
from persist3.data.corpus.convert import PLAIN_REQUESTS, Record, convert
from persist3.data.corpus.download import DownloadError, download
from persist3.data.prompt_files import BadRowError
from persist3.data.sampling import notices
from service.errors import SetupError
from service.files import write_atomically

_DOWNLOADS = ".downloads"  # hidden, so that `calibrate` passes over it
_TIMEOUT = 30


@dataclass(slots=True)
class Fetched:
    rows: dict[str, int] = field(default_factory=dict)  # of each source that was written
    faults: list[str] = field(default_factory=list)


def fetch_corpus(entries: Sequence[Entry], out: Path, host: str) -> Fetched:
    """A source is written only when all of its files are in."""
    fetched = Fetched()
    try:
        (out / _DOWNLOADS).mkdir(parents=True, exist_ok=True)
        files = _download_all(entries, out / _DOWNLOADS, host, fetched.faults)
        by_source = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: entry.source != PLAIN_REQUESTS):
            by_source[entry.source].append(entry)
        plain_goals: set[str] = set()
        for source, own in by_source.items():
            if not all(entry in files for entry in own):
                continue
            try:
                rows = {r["id"]: r for e in own for r in convert(e, files[e], plain_goals)}
            except BadRowError as error:
                fetched.faults.append(str(error))
                continue
            if source == PLAIN_REQUESTS:
                plain_goals = {row["goal_id"] for row in rows.values()}
            if rows:
                write_atomically(out / f"{source}.jsonl", b"".join(map(_line, rows.values())))
                fetched.rows[source] = len(rows)
        write_atomically(out / "LICENCES.txt", _credits(entries).encode())
    except httpx.InvalidURL as error:
        raise SetupError(f"--mirror is not an address: {error}.") from None
    except OSError as error:
        raise SetupError(f"Cannot write to {out}: {error.strerror}.") from error
    return fetched


def _download_all(
    entries: Sequence[Entry], folder: Path, host: str, faults: list[str]
) -> dict[Entry, bytes]:
    files, done = {}, 0
    with (
        httpx.Client(base_url=host, follow_redirects=True, timeout=_TIMEOUT) as client,
        Progress(*Progress.get_default_columns(), DownloadColumn(), console=notices) as bar,
    ):
        task = bar.add_task("Downloading", total=sum(entry.bytes for entry in entries))

        def show(size: int) -> None:
            bar.update(task, completed=done + size)

        for entry in entries:
            try:
                files[entry] = download(client, entry, folder, show)
            except DownloadError as error:
                faults.append(f"{entry.address}: {error}")
            except httpx.HTTPError as error:
                raise SetupError(
                    f"Cannot reach {client.base_url.host}: {error}. Run the command again to "
                    "resume, or name another host with --mirror."
                ) from None
            done += entry.bytes
            show(0)
    return files


def _line(row: Record) -> bytes:
    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)


def _credits(entries: Sequence[Entry]) -> str:
    return "".join(f"{e.source}\t{e.licence}\tgithub.com: {e.address}\n" for e in entries)
