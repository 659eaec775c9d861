"""Stream state and the operator's records, in SQLite or Redis."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from service.store.engine import SPACES, Caps
from service.store.sqlite import SqliteRecords, SqliteStreams
from service.store.sqlite_file import SqliteFile
from service.store.store import Store

if TYPE_CHECKING:  # the settings import this package
    from service.settings import Settings

__all__ = ["FILE_NAME", "Store", "memory_store", "open_store"]

log = logging.getLogger(__name__)

FILE_NAME = "state.sqlite3"


def open_store(settings: Settings, count_loss: Callable[[], None] = lambda: None) -> Store:
    """Shadow mode has streams of its own, and shares the records."""

    def report_loss(what: str) -> None:
        log.error("The store has lost data. This worker put back %s.", what)
        count_loss()

    spaces = SPACES[::-1] if settings.shadow else SPACES
    deadline = settings.deadlines.store
    if settings.redis is None:
        return _sqlite(
            settings.data_dir / FILE_NAME, deadline, spaces, settings.streams, report_loss
        )

    # Importing the client takes a tenth of a second.
    from service.store.redis import RedisRecords
    from service.store.redis_link import RedisLink
    from service.store.redis_recovery import RecoveringStreams
    from service.store.redis_server import RedisDatabase

    link = RedisLink(settings.redis.get_secret_value(), deadline)
    streams = [RecoveringStreams(link, space, settings.streams, report_loss) for space in spaces]
    return Store(streams, RedisRecords(link), settings.streams, RedisDatabase(link), report_loss)


def memory_store(caps: Caps | None = None) -> Store:
    """For `replay` and `evaluate`: the SQLite store, with no file."""
    from service.settings import Streams

    return _sqlite(None, 0, SPACES, caps or Streams(), lambda _: None)


def _sqlite(
    path: Path | None,
    deadline: float,
    spaces: tuple[str, str],
    caps: Caps,
    report_loss: Callable[[str], None],
) -> Store:
    file = SqliteFile(path, deadline)
    streams = [SqliteStreams(file, space, caps) for space in spaces]
    return Store(streams, SqliteRecords(file), caps, file, report_loss)
