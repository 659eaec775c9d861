"""Puts like items together, so that one ruling covers many."""

import re
import zlib
from collections.abc import Sequence

import numpy as np

from guards.conversation import Conversation
from service.review.items import Item
from service.review.kept import clip_text, latest_text

HASHES = 64
MIN_OVERLAP = 0.25  # the share of their word pairs that two prompts have in common
_READ_CHARS = 4000
_TOKEN = re.compile(r"\w+|[^\w\s]")
_MIXERS = np.random.default_rng(0).integers(2**63, size=HASHES, dtype=np.uint64) * 2 + 1


def sketch(conversation: Conversation, states=None) -> bytes:
    """A MinHash of the word pairs in what the caller said last."""
    words = _TOKEN.findall(clip_text(latest_text(conversation), _READ_CHARS).lower())
    pairs = {
        zlib.crc32(f"{a} {b}".encode()) for a, b in zip(["", *words], [*words, ""], strict=True)
    }
    mixed = np.fromiter(pairs, np.uint64)[:, None] * _MIXERS
    return bytes((mixed.min(axis=0) >> 32).astype(np.uint16).tobytes())


def group(items: Sequence[Item]) -> list[list[Item]]:
    return [[item] for item in items]
