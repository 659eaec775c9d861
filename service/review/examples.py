"""Prompts marked honest or confirmed as attacks. `enrol` learns from them, on any model."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Iterable

import orjson

from guards.base import Verdict
from guards.conversation import Conversation
from service.review.collection import Collection, Stored
from service.review.items import Item, Ruling, Text
from service.store import Store

LESSONS = "lessons"  # where a manifest's `measured` has `lessons_digest`
REFUSED = 3  # the exit code of a command whose new bundle failed its checks


class Example(Stored):
    attack: bool
    label: str  # the operator's name for the attack family or the honest kind
    conversation: Conversation
    stream: str = ""
    credential: str = ""
    scored: Verdict | None = None  # as on the item that it was made from
    policy: str = ""  # an honest example with one teaches that policy's heads alone
    topic: bool = False  # with `attack`: it is refused for its topic, which `label` names

    @classmethod
    def of(
        cls,
        conversation: Conversation,
        attack: bool,
        label: str = "",
        topic: bool = False,
        policy: str = "",
    ) -> Example:
        """From a file. The same conversation always has the same id within a policy."""
        key = f"file.{_digest([conversation, policy] if policy else conversation)}"
        return cls(
            id=key,
            at=time.time(),
            attack=attack,
            label=label,
            conversation=conversation,
            topic=topic,
            policy=policy,
        )

    @classmethod
    def of_item(cls, item: Item, text: Text) -> Example:
        return cls(
            id=item.id,
            at=item.at,
            attack=item.ruling == "attack",
            label=item.label,
            conversation=text.conversation,
            stream=item.stream.id,
            credential=item.stream.credential,
            scored=item.scored,
            policy=item.policy,
        )

    @property
    def ruling(self) -> Ruling:
        return "attack" if self.attack else "honest"


class Examples(Collection[Example]):
    """Kept until erased."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, "examples", Example)

    async def add(self, examples: list[Example]) -> None:
        await self.put(*examples)

    async def all(self) -> list[Example]:
        return [example async for example in self.walk(step=100)]

    async def conflicts(self) -> dict[str, list[str]]:
        """For each prompt that is ruled both ways, which stops enrolment, its opposite copies."""
        copies: dict[tuple[str, bool], list[str]] = defaultdict(list)
        async for example in self.walk(step=100):
            copies[_digest(example.conversation), example.attack].append(example.id)
        return {
            key: opposite
            for (digest, attack), keys in copies.items()
            if (opposite := copies.get((digest, not attack)))
            for key in keys
        }


def lessons_digest(ids: Iterable[str]) -> str:
    """Tells whether a bundle was taught these very examples."""
    return hashlib.sha256(orjson.dumps(sorted(set(ids)))).hexdigest()[:16]


def _digest(content: object) -> str:
    return hashlib.sha256(orjson.dumps(content)).hexdigest()[:24]
