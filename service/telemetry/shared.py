"""Memory-mapped files that workers write and any of them reads.

A count is in the file as soon as it is made, so a scrape sees every worker's true total and a
killed worker loses nothing. prometheus-client's own multi-process mode is global to a process,
takes a lock for each count, and can never drop a series.
"""

import fcntl
import itertools
import mmap
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import orjson

Series = tuple[str | int, ...]  # a metric's name, then its labels' values

_ROW = 256
_CHECK = 4
_SERIES = 2048  # more than every route, status, guard and policy together can make


def claim_number(folder: Path) -> tuple[int, BinaryIO]:
    """The lowest worker number not in use, held while the file is open.

    A dead worker's successor thus carries on in the same files.
    """
    for number in itertools.count():
        lock = (folder / f"{number}.lock").open("wb")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            lock.close()
    return number, lock


def _map(path: Path, size: int) -> mmap.mmap:
    with path.open("a+b") as file:
        # Real blocks, not a hole: filling a hole on a full disk would kill the process.
        file.write(bytes(max(0, size - os.fstat(file.fileno()).st_size)))
        file.flush()
        return mmap.mmap(file.fileno(), size)


def _decode(row: bytes) -> list[Any] | None:
    text = row[_CHECK:].partition(b"\0")[0]
    if not text or zlib.crc32(text).to_bytes(_CHECK) != row[:_CHECK]:
        return None
    values: list[Any] = orjson.loads(text)
    return values


class Table:
    """A fixed number of short rows. One that is caught half written reads as empty."""

    def __init__(self, path: Path, rows: int) -> None:
        self.rows = rows
        self._memory = _map(path, rows * _ROW)

    def get(self, index: int) -> list[Any] | None:
        return _decode(self._memory[index * _ROW : (index + 1) * _ROW])

    def put(self, index: int, values: tuple[Any, ...]) -> None:
        text = orjson.dumps(values)
        row = zlib.crc32(text).to_bytes(_CHECK) + text + b"\0"
        if len(row) <= _ROW:
            self._memory[index * _ROW : index * _ROW + len(row)] = row

    @staticmethod
    def read(path: Path) -> Iterator[tuple[int, list[Any]]]:
        data = path.read_bytes()
        for index, start in enumerate(range(0, len(data), _ROW)):
            if data[start + _CHECK : start + _CHECK + 1] == b"[" and (
                values := _decode(data[start : start + _ROW])
            ):
                yield index, values


class Tally:
    """One worker's running sums."""

    def __init__(self, folder: Path, worker: int) -> None:
        # The sums come first, so that a reader who finds the names finds them too. The last one
        # has no name, and takes whatever does not fit.
        self._sums = memoryview(_map(folder / f"{worker}.sums", 8 * (_SERIES + 1))).cast("d")
        names = folder / f"{worker}.names"
        self._names = Table(names, _SERIES)
        self._places: dict[Series, int] = {tuple(row): place for place, row in Table.read(names)}
        self._next = max(self._places.values(), default=-1) + 1

    def add(self, series: Series, amount: float = 1.0) -> None:
        place = self._places.get(series)
        self._sums[self._enter(series) if place is None else place] += amount

    def _enter(self, series: Series) -> int:
        place = self._next
        if place < _SERIES:
            self._names.put(place, series)
            self._places[series] = place
            self._next += 1
        return place

    @staticmethod
    def totals(folder: Path) -> dict[Series, float]:
        """Of every worker that has run, dead or alive."""
        totals: dict[Series, float] = defaultdict(float)
        for names in folder.glob("*.names"):
            sums = memoryview(names.with_suffix(".sums").read_bytes()).cast("d")
            for place, row in Table.read(names):
                totals[tuple(row)] += sums[place]
        return dict(totals)
