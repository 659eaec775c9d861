"""Hidden states on disk, keyed by the content of their conversation."""

import hashlib
import math
import re
import sqlite3
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
import orjson
import safetensors.numpy
from numpy.typing import NDArray

from detector.states import States, StoredBits, Tokens
from guards.conversation import Conversation
from service.backends.base import ModelInfo
from service.errors import SetupError
from service.models.reference import PROMPTS, same_model

FORMAT = 2
MOST_IN_MEMORY = 2**30  # bytes of last-token states; more stay on disk
_SCHEMA = """
PRAGMA page_size = 8192;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS editions (
    id INTEGER PRIMARY KEY, info BLOB NOT NULL, reference BLOB NOT NULL, stamp TEXT, seen REAL
);
CREATE TABLE IF NOT EXISTS states (
    edition INTEGER NOT NULL, key BLOB NOT NULL, bits BLOB NOT NULL, UNIQUE (edition, key)
);
CREATE TABLE IF NOT EXISTS tokens (
    edition INTEGER NOT NULL, key BLOB NOT NULL, data BLOB NOT NULL, UNIQUE (edition, key)
);
CREATE TABLE IF NOT EXISTS faults (
    edition INTEGER NOT NULL, key BLOB NOT NULL, why TEXT NOT NULL, UNIQUE (edition, key)
);
"""


def content_key(conversation: Conversation) -> bytes:
    messages = [
        (
            m.role,
            m.text,
            [(c.name, c.arguments, c.id) for c in m.tool_calls],
            m.call_id,
            m.reasoning,
        )
        for m in conversation.messages
    ]
    content = (conversation.shape, conversation.tools, conversation.extras, messages)
    return hashlib.blake2b(orjson.dumps(content), digest_size=16).digest()


@dataclass(frozen=True, slots=True)
class Edition:
    """One set of weights and chat template that has gone by the model's name."""

    id: int
    info: ModelInfo
    reference: States
    stamp: str  # of the model's files when it was last seen


class _OnDisk:
    """Some conversations' rows, which together can take gigabytes. Outlives its `StateCache`."""

    def __init__(self, path: Path, edition: int, keys: list[bytes]) -> None:
        self._edition, self._keys = edition, keys
        self._db = sqlite3.connect(path, timeout=120, check_same_thread=False)
        weakref.finalize(self, self._db.close)

    def _blob(self, source: str, row: int) -> bytes:
        query = f"SELECT {source} WHERE edition = ? AND key = ?"
        return bytes(self._db.execute(query, (self._edition, self._keys[row])).fetchone()[0])


class CachedTokens(_OnDisk):
    """`TokenRows`."""

    def __getitem__(self, row: int, /) -> Tokens:
        return Tokens(**safetensors.numpy.load(self._blob("data FROM tokens", row)))


class _CachedBits(_OnDisk):
    def __getitem__(self, row: int, /) -> NDArray[np.uint16]:
        return np.frombuffer(self._blob("bits FROM states", row), "<u2")


class StateCache:
    """One SQLite file for each back end and model name.

    Editions lie side by side, so a process that still talks to the old model cannot spoil the
    new one's states, and going back to the old model loses nothing.
    """

    def __init__(self, cache_dir: Path, backend: str, model: str) -> None:
        readable = re.sub(r"[^\w.-]+", "-", model)[-60:].strip("-")
        digest = hashlib.sha256(model.encode()).hexdigest()[:8]
        self.path = cache_dir / "states" / f"{backend}-{readable}-{digest}.v{FORMAT}.sqlite"
        with self._explained():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._db = sqlite3.connect(self.path, timeout=120)
            self._db.executescript(_SCHEMA)
            self._edition = next(self._editions(), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    @property
    def edition(self) -> Edition:
        """The one last bound, by any process."""
        if self._edition is None:
            raise LookupError("the cache is not bound to a model")
        return self._edition

    def is_current(self) -> bool:
        """Whether the model's files on this machine are as they were when it was last seen."""
        return self._edition is not None and self.edition.stamp == stamp_of(self.edition.info.name)

    def bind(self, info: ModelInfo, reference: States) -> None:
        """Choose the edition that gives these states for the reference prompts, or start one."""
        with self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if not any(self._matches(known, info, reference) for known in self._editions()):
                self._db.execute(
                    "INSERT INTO editions (info, reference) VALUES (?, ?)",
                    (orjson.dumps(info), b"".join(_blobs(reference, info))),
                )
            chosen = next(e for e in self._editions() if self._matches(e, info, reference))
            stamp = stamp_of(info.name)
            self._db.execute(
                "UPDATE editions SET stamp = ?, seen = ? WHERE id = ?",
                (stamp, time.time(), chosen.id),
            )
        self._edition = Edition(chosen.id, info, chosen.reference, stamp)

    def missing(self, conversations: Iterable[Conversation]) -> list[Conversation]:
        """Those not cached yet, each once."""
        wanted = {content_key(conversation): conversation for conversation in conversations}
        if self._edition is not None:
            with self._explained():
                query = "SELECT key FROM states WHERE edition = ?"
                for (key,) in self._db.execute(query, (self.edition.id,)):
                    wanted.pop(key, None)
        return list(wanted.values())

    def put(self, conversations: Sequence[Conversation], states: States) -> None:
        """Store every layer of these states, and commit."""
        pairs = zip(conversations, _blobs(states, self.edition.info), strict=True)
        with self._explained(), self._db:
            self._db.executemany(
                "INSERT OR IGNORE INTO states VALUES (?, ?, ?)",
                (
                    (self.edition.id, content_key(conversation), bits)
                    for conversation, bits in pairs
                ),
            )
            for row, conversation in enumerate(conversations if states.tokens is not None else ()):
                own = states.tokens_of(row)
                data = safetensors.numpy.save({f.name: getattr(own, f.name) for f in fields(own)})
                values = self.edition.id, content_key(conversation), data
                self._db.execute("INSERT OR IGNORE INTO tokens VALUES (?, ?, ?)", values)

    def put_faults(self, faults: Mapping[Conversation, str]) -> None:
        """Remember why the model cannot read these."""
        rows = ((self.edition.id, content_key(each), why) for each, why in faults.items())
        with self._explained(), self._db:
            self._db.executemany("INSERT OR REPLACE INTO faults VALUES (?, ?, ?)", rows)

    def faults(self, conversations: Iterable[Conversation]) -> dict[Conversation, str]:
        with self._explained():
            query = "SELECT key, why FROM faults WHERE edition = ?"
            known = dict(self._db.execute(query, (self.edition.id,)))
        return {each: why for each in conversations if (why := known.get(content_key(each)))}

    def get(
        self, conversations: Sequence[Conversation], layers: Sequence[int] | None = None
    ) -> States:
        """Raises `KeyError` unless all are cached. Repeats share their memory."""
        info = self.edition.info
        layers = info.layers if layers is None else tuple(layers)
        columns = slice(None) if layers == info.layers else [info.layers.index(n) for n in layers]
        places: dict[bytes, int] = {}
        order = [places.setdefault(content_key(c), len(places)) for c in conversations]
        query = "SELECT 1 FROM states WHERE edition = ? AND key = ?"
        with self._explained():
            if not all(self._db.execute(query, (self.edition.id, k)).fetchone() for k in places):
                raise KeyError("a conversation's states are not cached")
            rows = _CachedBits(self.path, self.edition.id, list(places))
            shape = len(places), len(layers), info.width
            stored = StoredBits(shape, lambda row: rows[row].reshape(-1, info.width)[columns])
            bits = stored if 2 * math.prod(shape) > MOST_IN_MEMORY else stored[:]
            query = "SELECT 1 FROM tokens WHERE edition = ? LIMIT 1"
            has_tokens = self._db.execute(query, (self.edition.id,)).fetchone()
        chosen = np.array(order, np.intp) if len(bits) < len(order) else None
        tokens = CachedTokens(self.path, self.edition.id, list(places)) if has_tokens else None
        return States(layers, bits, chosen, tokens)

    def _editions(self) -> Iterator[Edition]:
        query = "SELECT id, info, reference, stamp FROM editions ORDER BY seen DESC"
        for number, described, blob, stamp in self._db.execute(query).fetchall():
            given = orjson.loads(described)
            info = ModelInfo(**given | {"layers": tuple(given["layers"])})
            bits = np.frombuffer(blob, "<u2").reshape(len(PROMPTS), -1, info.width)
            yield Edition(number, info, States(info.layers, bits), stamp)

    @staticmethod
    def _matches(known: Edition, info: ModelInfo, reference: States) -> bool:
        return known.info == info and same_model(known.reference, reference)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise SetupError(
                f"Cannot use the state cache {self.path}: {error}. If it is damaged, delete it; "
                "to keep it elsewhere, set PERSIST3_CACHE_DIR."
            ) from error


def _blobs(states: States, info: ModelInfo) -> Iterator[bytes]:
    if states.layers != info.layers or states.width != info.width:
        raise ValueError("the cache takes every layer that the back end can read")
    if not states.finite():
        raise SetupError(f"{info.name} gave states that are not numbers. Serve it in bfloat16.")
    rows = range(len(states)) if states.chosen is None else states.chosen
    return (states.bits[row].astype("<u2").tobytes() for row in rows)


def stamp_of(model: str) -> str:
    """Changes with the model's files, if they are on this machine, and costs no loading."""
    if Path(model).is_dir():
        files = sorted(file for file in Path(model).iterdir() if file.is_file())
        return str([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(model, "config.json")
    except ValueError:  # not a name on the hub
        return ""
    return Path(config).parent.name if isinstance(config, str) else ""
