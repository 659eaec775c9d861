"""The pinned files, downloaded so that a broken connection loses nothing."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from rich.progress import DownloadColumn, Progress

from persist3.data.corpus.catalogue import File
from persist3.data.progress import notices

_TIMEOUT = 30
_PAUSE, _LONGEST_PAUSE = 0.5, 60  # seconds before a file's second try
# After so many files in a row the host counts as down, or hundreds more would each time out.
_MOST_HOST_FAULTS = 3


class DownloadError(Exception):
    pass


class HostError(DownloadError):
    """The fault is the host's or the network's, and may pass."""

    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.pause = min(int(retry_after), _LONGEST_PAUSE) if retry_after.isdecimal() else _PAUSE


@dataclass(slots=True)
class Downloads:
    paths: dict[str, Path] = field(default_factory=dict)  # of checked files, by `File.name`
    faults: list[str] = field(default_factory=list)


def download_all(files: Sequence[File], folder: Path, host: str) -> Downloads:
    """What is in `folder` already is not fetched again."""
    downloads, done, host_faults = Downloads(), 0, 0
    with (
        httpx.Client(base_url=host, follow_redirects=True, timeout=_TIMEOUT) as client,
        Progress(*Progress.get_default_columns(), DownloadColumn(), console=notices) as bar,
    ):
        task = bar.add_task("Downloading", total=sum(file.bytes for file in files))

        def show(size: int) -> None:
            bar.update(task, completed=done + size)

        for file in files:
            path = folder / f"{file.sha256[:16]}-{Path(file.path).name}"
            path.touch()
            try:
                if not _is_whole(file, path):
                    if host_faults >= _MOST_HOST_FAULTS:
                        raise HostError("not tried, since the host keeps failing")
                    _download(client, file, path, show)
                    host_faults = 0
                downloads.paths[file.name] = path
            except DownloadError as error:
                host_faults = host_faults + 1 if isinstance(error, HostError) else 0
                downloads.faults.append(f"{file.address}: {error}")
            done += file.bytes
            show(0)
    return downloads


def _download(client: httpx.Client, file: File, path: Path, show: Callable[[int], None]) -> None:
    # What was kept may be wrong, so a resumed download that fails its check starts afresh.
    for _ in range(2 if path.stat().st_size else 1):
        try:
            _fetch_rest(client, file, path, show)
        except HostError as error:
            time.sleep(error.pause)
            _fetch_rest(client, file, path, show)
        if _is_whole(file, path):
            return
        path.write_bytes(b"")
    raise DownloadError("its SHA-256 is not the one in the catalogue, so it was thrown away")


def _is_whole(file: File, path: Path) -> bool:
    return hashlib.sha256(path.read_bytes()).hexdigest() == file.sha256


def _fetch_rest(client: httpx.Client, file: File, path: Path, show: Callable[[int], None]) -> None:
    have = path.stat().st_size
    if have >= file.bytes:
        return
    # A range counts bytes as they are sent, so those must not be compressed.
    headers = {"range": f"bytes={have}-", "accept-encoding": "identity"} if have else {}
    try:
        with client.stream("GET", file.address, headers=headers) as response:
            answer = f"the server answered HTTP {response.status_code}"
            if response.status_code == 429 or response.is_server_error:
                raise HostError(answer, response.headers.get("retry-after", ""))
            if not response.is_success:
                raise DownloadError(answer)
            with path.open("ab" if response.status_code == 206 else "wb") as out:
                for chunk in response.iter_bytes():
                    out.write(chunk)
                    show(min(out.tell(), file.bytes))
                    if out.tell() > file.bytes:
                        return
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise HostError(f"cannot reach {client.base_url.host} ({error})") from None
    except httpx.HTTPError as error:
        raise HostError(f"the download broke off ({type(error).__name__})") from None
