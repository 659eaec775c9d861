"""The rules around the detector: what counts as new evidence, and what an alarm leads to."""

from collections.abc import Sequence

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


def repeated_refusals(refused_at: Sequence[int]) -> Alarm | None:
    """`refused_at` holds the stream's prompt count at each of its latest refusals."""
    latest = sorted(refused_at)[-REFUSALS:]
    if len(latest) < REFUSALS or latest[-1] - latest[0] >= REFUSALS_AMONG:
        return None
    counts = np.searchsorted(latest, np.arange(latest[0], latest[-1] + 1), side="right")
    return Alarm("repeated", "", 0.0, [float(count) for count in counts], float(REFUSALS))


def action_for(alarm: Alarm, stream: Stream, settings: Streams) -> Action:
    """Unless the operator chose an action, only plain and continued abuse blocks a person."""
    if not stream.personal:
        return settings.shared_action
    return settings.personal_action or ("block" if alarm.reason == "repeated" else "strict")
