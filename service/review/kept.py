"""What is kept of a prompt: its conversation, clipped."""

from dataclasses import replace

from guards.conversation import Conversation, Message, ToolCall

GAP = "\n[…]\n"
EXCERPT_CHARS = 400
MOST_MESSAGES = 100
MOST_PARTS = 16  # tool calls in one message, and extras
_LONGEST_NAME = 100


def clip_text(text: str, most: int) -> str:
    """Keep both ends: an attack's frame comes first, and its request often last."""
    if len(text) <= most:
        return text
    half = max(most - len(GAP), 2) // 2
    return text[:half] + GAP + text[-half:]


def clip(conversation: Conversation, chars: int) -> Conversation:
    """Shorten the longest pieces first, so that a conversation within `chars` stays whole."""
    messages, extras = conversation.messages, conversation.extras[:MOST_PARTS]
    if len(messages) > MOST_MESSAGES:  # drop an even number, so that roles still alternate
        messages = messages[:2] + messages[2 - MOST_MESSAGES + len(messages) % 2 :]
    # Half a JSON list is of no use to a chat template.
    tools = conversation.tools if len(conversation.tools) <= chars // 2 else ""
    lengths = [len(extra) for extra in extras]
    for message in messages:
        lengths += len(message.text), len(message.reasoning)
        lengths += (len(call.arguments) for call in message.tool_calls[:MOST_PARTS])
    most = _level(lengths, chars - len(tools))
    return replace(
        conversation,
        messages=tuple(_clip_message(message, most) for message in messages),
        tools=tools,
        extras=tuple(clip_text(extra, most) for extra in extras),
        glued=(),  # a second copy of the messages' text
    )


def latest_text(conversation: Conversation) -> str:
    """What the caller added last."""
    said = (m.text for m in reversed(conversation.messages) if m.text and m.role != "assistant")
    return next(said, "")


def excerpt(conversation: Conversation) -> str:
    return clip_text(latest_text(conversation), EXCERPT_CHARS)


def _level(lengths: list[int], budget: int) -> int:
    """The longest that a piece can stay if all are to fit the budget."""
    for index, length in enumerate(sorted(lengths)):
        share = budget // (len(lengths) - index)
        if length > share:
            return share
        budget -= length
    return max(lengths, default=0)


def _clip_message(message: Message, most: int) -> Message:
    calls = tuple(
        ToolCall(
            call.name[:_LONGEST_NAME], clip_text(call.arguments, most), call.id[:_LONGEST_NAME]
        )
        for call in message.tool_calls[:MOST_PARTS]
    )
    text, reasoning = clip_text(message.text, most), clip_text(message.reasoning, most)
    return Message(message.role, text, calls, message.call_id[:_LONGEST_NAME], reasoning)
