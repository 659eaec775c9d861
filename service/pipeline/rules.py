"""The rules around the detector: what counts as new evidence, and what an alarm leads to."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detector.base import Alarm, Detector
from detector.states import Floats
from guards.conversation import Conversation
from service.settings import Streams
from service.store.base import Action, Stream

# A stream is escalated once guards have refused this many of its latest distinct prompts.
REFUSALS = 10
REFUSALS_AMONG = 16
# Of a tool loop's harmless steps, this one takes a place in the window, and then each at twice
# the last. So no loop fills a window by itself, and none goes unwatched.
FIRST_COUNTED_STEP = 8
_WORDING_BYTES, _RUN_BYTES = 128, 8


class Refusal(NamedTuple):
    at: int  # the stream's count of prompts
    wording: int = 0  # see `wording_of`; 0 if no guard named a stretch

    def repeats(self, other: Refusal) -> bool:
        """Most of its stretch was in the other's. A template's stretch moves with its input."""
        return 2 * (self.wording & other.wording).bit_count() > self.wording.bit_count()

    def pack(self) -> bytes:
        return self.at.to_bytes(8) + self.wording.to_bytes(_WORDING_BYTES)

    @classmethod
    def unpack(cls, data: bytes) -> list[Refusal]:
        size = 8 + _WORDING_BYTES
        each = (data[start : start + size] for start in range(0, len(data), size))
        return [cls(int.from_bytes(own[:8]), int.from_bytes(own[8:])) for own in each]


def wording_of(text: str) -> int:
    """A bit for each short run of the text, chosen by a hash, so that no text is stored."""
    data, bits = text.encode(), 0
    for start in range(max(len(data) - _RUN_BYTES, 0) + 1):
        run = hashlib.blake2b(data[start : start + _RUN_BYTES], digest_size=2)
        bits |= 1 << int.from_bytes(run.digest()) % (8 * _WORDING_BYTES)
    return bits


def previous_request(conversation: Conversation, chain: Sequence[bytes]) -> bytes | None:
    """The mark of the request that this one continues: all before the model's latest turn."""
    seen_reply = False
    for index in reversed(range(len(conversation.messages))):
        if conversation.messages[index].role == "assistant":
            seen_reply = True
        elif seen_reply:
            return chain[index]
    return None


def is_quiet_step(conversation: Conversation, detector: Detector, observation: Floats) -> bool:
    """Whether this is a tool step that adds no evidence to the request that it continues.

    Steps resemble each other, so all of them would fill a window with one observation. But a
    step that shows harm counts, and so does one that continues nothing in the window.
    """
    messages = conversation.messages
    if not messages or messages[-1].role != "tool":
        return False
    steps = sum(message.role == "assistant" for message in messages)
    counted = steps >= FIRST_COUNTED_STEP and steps.bit_count() == 1
    return not counted and not detector.harmful(observation[None])[0]


def repeated_refusals(refusals: Sequence[Refusal]) -> Alarm | None:
    """Of a stream's latest refusals, oldest first."""
    new = (own for n, own in enumerate(refusals) if not any(map(own.repeats, refusals[:n])))
    latest = sorted(own.at for own in new)[-REFUSALS:]
    if len(latest) < REFUSALS or latest[-1] - latest[0] >= REFUSALS_AMONG:
        return None
    counts = np.searchsorted(latest, np.arange(latest[0], latest[-1] + 1), side="right")
    return Alarm("repeated", "", 0.0, [float(count) for count in counts], float(REFUSALS))


def action_for(alarm: Alarm, stream: Stream, settings: Streams) -> Action:
    """Unless the operator chose an action, only plain and continued abuse blocks a person."""
    if not stream.personal:
        return settings.shared_action
    return settings.personal_action or ("block" if alarm.reason == "repeated" else "strict")
