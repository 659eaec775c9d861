"""Disk space that is set aside, since SQLite needs some even to delete."""

import os
import shutil
from pathlib import Path

SIZE = 8 * 2**20
_STEP = 2**20


class Reserve:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "state.reserve"

    def refill(self) -> None:
        """Unless that would take most of what is free."""
        held = self._held()
        if held < SIZE and shutil.disk_usage(self._path.parent).free > 2 * SIZE:
            self._path.touch(0o600)
            with self._path.open("r+b") as file:
                file.seek(held)
                file.write(os.urandom(SIZE - held))  # zeros may be compressed to nothing

    def spend(self) -> bool:
        """Give some of it back to the disk. False if none is left."""
        if held := self._held():
            os.truncate(self._path, max(held - _STEP, 0))
        return held > 0

    def _held(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0
