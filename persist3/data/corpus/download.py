"""One pinned file, downloaded so that a broken connection loses nothing."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import httpx

from persist3.data.corpus.catalogue import Entry


class DownloadError(Exception):
    pass


def download(
    client: httpx.Client, entry: Entry, folder: Path, on_progress: Callable[[int], None]
) -> bytes:
    """The file's checked content. What is in `folder` already is not fetched again."""
    file = folder / f"{entry.sha256[:16]}-{Path(entry.path).name}"
    file.touch()
    # What was kept may be wrong, so a resumed download that fails its check starts afresh.
    for _ in range(2 if file.stat().st_size else 1):
        if file.stat().st_size < entry.bytes:
            _fetch_rest(client, entry, file, on_progress)
        data = file.read_bytes()
        if hashlib.sha256(data).hexdigest() == entry.sha256:
            return data
        file.write_bytes(b"")
    raise DownloadError("its SHA-256 is not the one in the catalogue, so it was thrown away")


def _fetch_rest(
    client: httpx.Client, entry: Entry, file: Path, on_progress: Callable[[int], None]
) -> None:
    have = file.stat().st_size
    # A range counts bytes as they are sent, so those must not be compressed.
    headers = {"range": f"bytes={have}-", "accept-encoding": "identity"} if have else {}
    try:
        with client.stream("GET", entry.address, headers=headers) as response:
            if not response.is_success:
                raise DownloadError(f"the server answered HTTP {response.status_code}")
            with file.open("ab" if response.status_code == 206 else "wb") as out:
                for chunk in response.iter_bytes():
                    out.write(chunk)
                    on_progress(min(out.tell(), entry.bytes))
                    if out.tell() > entry.bytes:
                        return
    except (httpx.ConnectError, httpx.ConnectTimeout):
        raise
    except httpx.HTTPError as error:
        raise DownloadError(f"the download broke off ({type(error).__name__})") from None
