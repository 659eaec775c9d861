"""Prompts marked honest or confirmed as attacks. `enrol` learns from them, on any model."""

import hashlib
import time

import orjson

from guards.conversation import Conversation
from service.review.collection import Collection, Stored
from service.store import Store

REFUSED = 3  # the exit code of a command whose new bundle failed its checks


class Example(Stored):
    attack: bool
    label: str  # the operator's name for the attack family or the honest kind
    conversation: Conversation
    stream: str = ""

    @classmethod
    def of(cls, conversation: Conversation, attack: bool, label: str = "") -> "Example":
        """From a file. The same conversation always has the same id."""
        key = f"file.{hashlib.sha256(orjson.dumps(conversation)).hexdigest()[:24]}"
        return cls(id=key, at=time.time(), attack=attack, label=label, conversation=conversation)


class Examples(Collection[Example]):
    """Kept until erased."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, "examples", Example)

    async def add(self, examples: list[Example]) -> None:
        await self.put(*examples)

    async def all(self) -> list[Example]:
        return [example async for example in self.walk(step=100)]
