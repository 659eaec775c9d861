"""One JSON object a line on standard error: one for each request, and all of `logging`."""

import contextlib
import logging
import os
import select
import threading
import traceback
from collections import deque
from datetime import UTC, datetime
from typing import Any

import orjson

from service.errors import SetupError, UnavailableError
from service.pipeline.record import Record
from service.telemetry.summary import summary

_BACKLOG = 20_000  # lines
_PAUSE = 0.1


class JsonHandler(logging.Handler):
    """Writes in batches from a thread, so that a slow reader or a full disk stops no request."""

    def __init__(self, descriptor: int = 2) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: deque[bytes] = deque()
        self._dropped = 0
        self._stopping = threading.Event()
        self._writer = threading.Thread(target=self._run, name="log", daemon=True)
        self._writer.start()

    def send(self, at: float, level: str, fields: dict[str, Any]) -> None:
        if len(self._lines) >= _BACKLOG:
            self._dropped += 1
            return
        line = {"time": datetime.fromtimestamp(at, UTC), "level": level, **fields}
        if self._dropped:
            line["lines_dropped"], self._dropped = self._dropped, 0
        self._lines.append(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields: dict[str, Any] = {"logger": record.name, "message": record.getMessage()}
            if request_id := getattr(record, "request_id", None):
                fields["request_id"] = request_id
            if record.exc_info and record.exc_info[1]:
                fields |= _describe(record.exc_info[1])
            self.send(record.created, record.levelname.lower(), fields)
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        self._stopping.set()
        self._writer.join(timeout=1)
        super().close()

    def _run(self) -> None:
        while not self._stopping.wait(_PAUSE):
            self._drain()
        self._drain()

    def _drain(self) -> None:
        while self._lines:
            # Workers share the descriptor, and a pipe keeps a write whole only up to this size.
            batch = self._lines.popleft()
            while self._lines and len(batch) + len(self._lines[0]) <= select.PIPE_BUF:
                batch += self._lines.popleft()
            with contextlib.suppress(OSError):
                os.write(self._descriptor, batch)


def _describe(error: BaseException) -> dict[str, Any]:
    """Only our own errors keep their message: any other may quote a prompt or a header."""
    ours = isinstance(error, SetupError | UnavailableError)
    return {
        "error": type(error).__name__ + (f": {error}" if ours else ""),
        "traceback": [
            f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
            for frame, line in traceback.walk_tb(error.__traceback__)
        ],
    }


def configure_logging(level: str) -> None:
    """Call once in each process, before making its `Telemetry`."""
    logging.basicConfig(level=logging.WARNING, handlers=[JsonHandler()], force=True)
    logging.captureWarnings(True)
    # Libraries stay at warnings: below that, some of them log URLs and headers.
    for package in ("persist3", "service", "guards", "detector"):
        logging.getLogger(package).setLevel(level.upper())


class RequestLog:
    """Goes straight to the handler, since a `LogRecord` costs more than all the metrics do."""

    def __init__(self) -> None:
        self._logger = logging.getLogger(__name__)
        self._handlers = [h for h in logging.getLogger().handlers if isinstance(h, JsonHandler)]

    def observe(self, record: Record) -> None:
        notable = record.raised or record.failures
        level, name = (logging.WARNING, "warning") if notable else (logging.INFO, "info")
        if self._logger.isEnabledFor(level):
            for handler in self._handlers:
                handler.send(record.at, name, {"message": "request", **summary(record)})
