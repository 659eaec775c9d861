"""Puts like items together, so that one ruling covers many."""

import re
import zlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from guards.conversation import Conversation
from service.review.items import Item
from service.review.kept import clip_text, latest_text

HASHES = 64
MIN_OVERLAP = 0.2  # the share of their word pairs that two prompts have in common
_READ_CHARS = 4000
_TOKEN = re.compile(r"\w+|[^\w\s]")
_MIXERS = np.random.default_rng(0).integers(2**63, size=HASHES, dtype=np.uint64) * np.uint64(2) + 1


def sketch(item: Item, conversation: Conversation) -> bytes:
    """A MinHash of the word pairs in the scored stretch, or else in what the caller said last.

    Unfamiliar traffic is often a new application, so there its system prompt counts too.
    """
    texts = [conversation.quote(item.stretch) if item.stretch else latest_text(conversation)]
    if item.severity == "unfamiliar":
        texts += [message.text for message in conversation.messages if message.role == "system"]
    words = _TOKEN.findall(clip_text(" ".join(texts), _READ_CHARS).lower())
    pairs = {zlib.crc32(f"{a} {b}".encode()) for a, b in pairwise(["", *words, ""])}
    mixed = np.fromiter(pairs, np.uint64)[:, None] * _MIXERS
    return bytes((mixed.min(axis=0) >> 32).astype(np.uint16).tobytes())


def group(items: Sequence[Item]) -> list[list[Item]]:
    """Each item joins the group whose first item is most like it. The order is kept.

    The prompts of one alarm stay together, and unfamiliar ones never join suspect ones.
    """
    groups: list[list[Item]] = []
    firsts = np.zeros((len(items), HASHES), np.uint16)
    unfamiliar = np.zeros(len(items), bool)
    of_stream: dict[tuple[str, str], int] = {}
    for item in items:
        key, count = (item.stream.id, item.severity), len(groups)
        hashes = np.frombuffer(item.sketch or bytes(2 * HASHES), np.uint16)
        index = of_stream.get(key, count)
        if index == count and count and item.sketch:
            overlap = (firsts[:count] == hashes).mean(axis=1)
            overlap[unfamiliar[:count] != (item.severity == "unfamiliar")] = 0
            index = int(overlap.argmax()) if overlap.max() >= MIN_OVERLAP else count
        if index == count:
            groups.append([])
            firsts[index], unfamiliar[index] = hashes, item.severity == "unfamiliar"
        groups[index].append(item)
        if item.severity == "alarm" or not item.sketch:
            of_stream[key] = index
    return groups
