"""A typed collection in the store."""

import math
import secrets
from collections.abc import AsyncIterator, Callable, Sequence

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from service.errors import UnavailableError
from service.store import Store
from service.store.engine import BATCH, FORMAT, Row, check_format

UNBOUNDED = 2**31
_BYTES_PER_WRITE = 2**20


class DamagedRecordError(UnavailableError):
    """Unlike an outage, this does not pass."""


class Stored(BaseModel):
    model_config = ConfigDict(
        ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    )

    format: int = Field(default=FORMAT, ge=FORMAT, le=FORMAT)
    id: str
    at: float  # seconds since 1970


def id_under(owner: str, at: float) -> str:
    """An id that `Collection.under(owner)` finds, the newest first."""
    return f"{owner}.{2**52 - int(at * 1e6):013x}{secrets.token_hex(2)}"


class Collection[T: Stored]:
    """Ordered by time, unless given a rank."""

    def __init__(
        self,
        store: Store,
        name: str,
        kind: type[T],
        rank: Callable[[T], float] = lambda stored: stored.at,
    ) -> None:
        self._records = store.records
        self._name = name
        self._kind = kind
        self._rank = rank

    async def get(self, key: str) -> T | None:
        return next(iter(await self.many([key])), None)

    async def many(self, keys: Sequence[str]) -> list[T]:
        """Those that exist."""
        return [self._read(data) for data in await self._records.get(self._name, keys) if data]

    async def put(self, *values: T) -> None:
        rows: list[Row] = []
        size = 0
        for value in values:
            rows.append(self._row(value))
            size += len(rows[-1].value)
            if size > _BYTES_PER_WRITE or len(rows) == BATCH:
                await self._records.put(self._name, rows)
                rows, size = [], 0
        if rows:
            await self._records.put(self._name, rows)

    async def update(self, key: str, change: Callable[[T | None], T | None]) -> T | None:
        """Atomic across workers, so `change` may run again. If it returns None, nothing changes."""
        while True:
            (old,) = await self._records.get(self._name, [key])
            new = change(self._read(old) if old else None)
            if new is None or await self._records.swap(self._name, old, self._row(new)):
                return new

    async def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), BATCH):
            await self._records.delete(self._name, keys[start : start + BATCH])

    async def page(self, offset: int = 0, limit: int = 100) -> list[T]:
        """The newest, or highest, first."""
        return [self._read(data) for data in await self._records.page(self._name, offset, limit)]

    async def walk(self, step: int = BATCH) -> AsyncIterator[T]:
        """Everything, once each, even while others write."""
        keys = await self._records.keys(self._name, "", UNBOUNDED)
        for start in range(0, len(keys), step):
            for value in await self.many(keys[start : start + step]):
                yield value

    async def under(self, owner: str, limit: int = UNBOUNDED) -> list[str]:
        return await self._records.keys(self._name, f"{owner}.", limit)

    async def ranks(self) -> dict[str, float]:
        """Of every key, the lowest first."""
        return await self._records.scores(self._name)

    async def count(self) -> int:
        return await self._records.count(self._name)

    async def size(self) -> int:
        """About how many bytes it takes."""
        return await self._records.size(self._name)

    async def surplus(self, below: float = -math.inf, keep: int = UNBOUNDED) -> list[str]:
        """Some of the keys that rank under `below`, or miss the top `keep`."""
        return await self._records.surplus(self._name, below, keep)

    async def trim(self, below: float = -math.inf, keep: int = UNBOUNDED) -> int:
        removed = 0
        while keys := await self.surplus(below, keep):
            await self.delete(keys)
            removed += len(keys)
        return removed

    def _row(self, value: T) -> Row:
        return Row(value.id, self._rank(value), value.model_dump_json().encode())

    def _read(self, data: bytes) -> T:
        try:
            return self._kind.model_validate_json(data)
        except ValidationError as error:
            for fault in error.errors():
                if fault["loc"] == ("format",):
                    check_format(fault["input"])
            # Without the cause, which would quote stored text.
            raise DamagedRecordError("store", f"A record in `{self._name}` is damaged.") from None
