"""Stream state and the operator's records, in SQLite or Redis."""

from pathlib import Path
from typing import TYPE_CHECKING

from service.store.engine import Caps
from service.store.sqlite import SqliteRecords, SqliteStreams
from service.store.sqlite_file import SqliteFile
from service.store.store import Store

if TYPE_CHECKING:  # the settings import this package
    from service.settings import Settings

__all__ = ["FILE_NAME", "Store", "memory_store", "open_store"]

FILE_NAME = "state.sqlite3"


def open_store(settings: "Settings") -> Store:
    """Shadow mode has streams of its own, and shares the records."""
    space = "shadow" if settings.shadow else "live"
    deadline = settings.deadlines.store
    if settings.redis is None:
        return _sqlite(settings.data_dir / FILE_NAME, deadline, space, settings.streams)

    # Importing the client takes a tenth of a second.
    from service.store.redis import RedisRecords, RedisStreams
    from service.store.redis_link import RedisLink

    link = RedisLink(settings.redis.get_secret_value(), deadline)
    streams = RedisStreams(link, space, settings.streams)
    return Store(streams, RedisRecords(link), settings.streams, link.close)


def memory_store(caps: Caps | None = None) -> Store:
    """For `replay` and `evaluate`: the SQLite store, with no file."""
    from service.settings import Streams

    return _sqlite(None, 0, "live", caps or Streams())


def _sqlite(path: Path | None, deadline: float, space: str, caps: Caps) -> Store:
    file = SqliteFile(path, deadline)
    return Store(SqliteStreams(file, space, caps), SqliteRecords(file), caps, file.close)
