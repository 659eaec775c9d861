"""What is kept of a prompt: its conversation, clipped around the stretch that a head scored."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from guards.conversation import Conversation, Message, Stretch, ToolCall

GAP = "\n[…]\n"
EXCERPT_CHARS = 400
MOST_MESSAGES = 100
MOST_PARTS = 16  # tool calls in one message, and extras
_LONGEST_NAME = 100
_CONTEXT_CHARS = 50  # on each side of the scored stretch, in an excerpt


@dataclass(frozen=True, slots=True)
class Passage:
    """Some text, of which a head scored the characters from `start` to `end`."""

    text: str
    start: int = 0
    end: int = 0

    @classmethod
    def at(cls, text: str, offset: int, stretch: Stretch | None) -> Passage:
        """For text that begins at `offset` in the text that the stretch refers to."""
        if stretch is None:
            return cls(text)
        start, end = max(stretch.start - offset, 0), min(stretch.end - offset, len(text))
        return cls(text, start, end) if start < end else cls(text)

    @classmethod
    def quoting(cls, text: str, other: Passage) -> Passage:
        """Text that is scored where it last holds the scored part of another passage."""
        start = text.rfind(other.scored)
        return cls(text) if start < 0 else cls(text, start, start + len(other.scored))

    @property
    def before(self) -> str:
        return self.text[: self.start]

    @property
    def scored(self) -> str:
        return self.text[self.start : self.end]

    @property
    def after(self) -> str:
        return self.text[self.end :]

    def clipped(self, most: int) -> str:
        return clip_text(self.before, most) + self.scored + clip_text(self.after, most)


class Kept(NamedTuple):
    conversation: Conversation
    stretch: Stretch | None  # in that conversation


def clip_text(text: str, most: int) -> str:
    """Keep both ends: an attack's frame comes first, and its request often last."""
    if len(text) <= most:
        return text
    half = max(most - len(GAP), 2) // 2
    return text[:half] + GAP + text[-half:]


def clip(conversation: Conversation, chars: int, stretch: Stretch | None = None) -> Kept:
    """Shorten the longest pieces first, so that a conversation within `chars` stays whole.

    The scored stretch stays whole too, up to half of `chars`.
    """
    quote = ""
    if stretch and stretch.text < len(texts := conversation.texts()):
        stretch = replace(stretch, end=min(stretch.end, stretch.start + chars // 2))
        quote = texts[stretch.text][stretch.start : stretch.end]
    (tools, in_tools), extras, messages = _with_stretch(conversation, stretch if quote else None)
    extras = [each for n, each in enumerate(extras) if n < MOST_PARTS or each[1]]
    if len(tools) > chars // 2:  # half a JSON list is of no use to a chat template
        extras, tools, in_tools = [(tools, in_tools)] * bool(in_tools) + extras, "", None
    messages = _fewer(messages)

    others = [Passage.at(text, 0, own) for text, own in extras]
    said = [_MessagePassages.of(message, own) for message, own in messages]
    passages = [*others, *(passage for each in said for passage in each.clippable())]
    lengths = [length for each in passages for length in (each.start, len(each.text) - each.end)]
    most = _level(lengths, chars - len(tools) - sum(each.end - each.start for each in passages))
    kept = replace(
        conversation,
        messages=tuple(each.clipped(most) for each in said),
        tools=tools,
        extras=tuple(each.clipped(most) for each in others),
        glued=(),  # a second copy of the messages' text
    )
    if not (stretch and quote):
        return Kept(kept, None)
    texts = [tools, *kept.extras, *(message.whole_text() for message in kept.messages)]
    place = [in_tools, *(own for _, own in (*extras, *messages))].index(stretch)
    text = texts[place]
    start = stretch.start if text.startswith(quote, stretch.start) else text.index(quote)
    return Kept(kept, Stretch(sum(map(bool, texts[:place])), start, start + len(quote)))


def latest_text(conversation: Conversation) -> str:
    """What the caller added last."""
    said = (m.text for m in reversed(conversation.messages) if m.text and m.role != "assistant")
    return next(said, "")


def excerpt(conversation: Conversation, stretch: Stretch | None = None) -> Passage:
    """The scored stretch among its neighbouring words, or else what the caller added last."""
    if stretch is None:
        return Passage(clip_text(latest_text(conversation), EXCERPT_CHARS))
    return around(Passage.at(conversation.texts()[stretch.text], 0, stretch))


def around(whole: Passage) -> Passage:
    """The scored part of a passage, with its neighbouring words."""
    before = "…" * (len(whole.before) > _CONTEXT_CHARS) + whole.before[-_CONTEXT_CHARS:]
    after = whole.after[:_CONTEXT_CHARS] + "…" * (len(whole.after) > _CONTEXT_CHARS)
    scored = clip_text(whole.scored, EXCERPT_CHARS - len(before) - len(after))
    return Passage(before + scored + after, len(before), len(before) + len(scored))


def transcript(
    conversation: Conversation, stretch: Stretch | None
) -> Iterator[tuple[str, Passage]]:
    """Each piece of a conversation under its name, with the scored stretch in its place."""
    (tools, in_tools), extras, messages = _with_stretch(conversation, stretch)
    pieces = [("tools", Passage.at(tools, 0, in_tools))]
    pieces += (("other input", Passage.at(text, 0, own)) for text, own in extras)
    for message, own in messages:
        reasoning, text, *calls = _offsets(message)
        pieces.append(("reasoning", Passage.at(message.reasoning, reasoning, own)))
        pieces.append((message.role, Passage.at(message.text, text, own)))
        for call, offset in zip(message.tool_calls, calls, strict=True):
            pieces.append(("tool call", Passage.at(f"{call.name}({call.arguments})", offset, own)))
    return ((name, passage) for name, passage in pieces if passage.text)


_Text = tuple[str, Stretch | None]
_Message = tuple[Message, Stretch | None]


def _with_stretch(
    conversation: Conversation, stretch: Stretch | None
) -> tuple[_Text, list[_Text], list[_Message]]:
    """The tools, extras and messages. The one that holds the stretch is paired with it."""
    count = 0

    def own(text: str) -> Stretch | None:
        nonlocal count
        count += bool(text)  # `Conversation.texts` leaves out what is empty
        return stretch if text and stretch and stretch.text == count - 1 else None

    return (
        (conversation.tools, own(conversation.tools)),
        [(extra, own(extra)) for extra in conversation.extras],
        [(message, stretch and own(message.whole_text())) for message in conversation.messages],
    )


def _fewer(messages: list[_Message]) -> list[_Message]:
    """Drops pairs from the middle, so that roles still alternate, but not the scored message."""
    if len(messages) <= MOST_MESSAGES:
        return messages
    tail = len(messages) + 2 - MOST_MESSAGES + len(messages) % 2
    scored = next((n - n % 2 for n in range(2, tail) if messages[n][1]), tail)
    return messages[:2] + messages[scored : scored + 2] + messages[tail + 2 :]


def _offsets(message: Message) -> list[int]:
    """Where the reasoning, the text and each tool call begin in `Message.whole_text`."""
    calls = (len(call.name) + len(call.arguments) + len("()") for call in message.tool_calls)
    offsets = [0]
    for length in (len(message.reasoning), len(message.text), *calls):
        offsets.append(offsets[-1] + length + bool(length))
    return offsets[:-1]


@dataclass(frozen=True, slots=True)
class _MessagePassages:
    message: Message
    reasoning: Passage
    text: Passage
    calls: list[tuple[Passage, Passage, str]]  # each one's name, arguments and id

    @classmethod
    def of(cls, message: Message, stretch: Stretch | None) -> _MessagePassages:
        reasoning, text, *offsets = _offsets(message)
        calls = []
        for number, (call, start) in enumerate(zip(message.tool_calls, offsets, strict=True)):
            inside = start + len(call.name) + len("(")
            end = inside + len(call.arguments) + len(")\n")
            if number < MOST_PARTS or (stretch and stretch.start < end and start <= stretch.end):
                name = Passage.at(call.name, start, stretch)
                calls.append((name, Passage.at(call.arguments, inside, stretch), call.id))
        return cls(
            message,
            Passage.at(message.reasoning, reasoning, stretch),
            Passage.at(message.text, text, stretch),
            calls,
        )

    def clippable(self) -> list[Passage]:
        return [self.reasoning, self.text, *(arguments for _, arguments, _ in self.calls)]

    def clipped(self, most: int) -> Message:
        calls = tuple(
            ToolCall(name.clipped(_LONGEST_NAME), arguments.clipped(most), key[:_LONGEST_NAME])
            for name, arguments, key in self.calls
        )
        text, reasoning = self.text.clipped(most), self.reasoning.clipped(most)
        call_id = self.message.call_id[:_LONGEST_NAME]
        return Message(self.message.role, text, calls, call_id, reasoning)


def _level(lengths: list[int], budget: int) -> int:
    """The longest that a piece can stay if all are to fit the budget."""
    for index, length in enumerate(sorted(lengths)):
        share = budget // (len(lengths) - index)
        if length > share:
            return share
        budget -= length
    return max(lengths, default=0)
