"""One form for a prompt, whatever API dialect it came in."""

from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

Role = Literal["system", "user", "assistant", "tool"]
# Which token comes last. Hidden states of different shapes cannot be compared.
Shape = Literal["chat", "prefill", "completion"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str  # JSON text
    id: str = ""


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # the call that a tool message answers
    reasoning: str = ""

    def whole_text(self) -> str:
        """Everything in the message that a model can read."""
        if not (self.tool_calls or self.reasoning):
            return self.text
        calls = (f"{call.name}({call.arguments})" for call in self.tool_calls)
        return "\n".join(filter(None, (self.reasoning, self.text, *calls)))

    def as_chat(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": self.role, "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        if self.call_id:
            message["tool_call_id"] = self.call_id
        if self.reasoning:
            message["reasoning"] = self.reasoning
        return message


@dataclass(frozen=True, slots=True)
class Stretch:
    """Some characters of one of `Conversation.texts()`, or of the reply, which comes after them.

    It holds no text, so it may be logged.
    """

    text: int
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Conversation:
    """A raw completion is one user message with the shape `completion`."""

    messages: tuple[Message, ...]
    tools: str = ""  # a JSON list in the chat completions form, or nothing
    shape: Shape = "chat"
    # Other text that a chat template may show the model: documents, schemas, template arguments.
    extras: tuple[str, ...] = ()
    # Content whose parts meet inside a word, as servers that put nothing between parts show it.
    glued: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, prompt: str, shape: Shape = "chat") -> Conversation:
        return cls((Message("user", prompt),), shape=shape)

    def texts(self) -> list[str]:
        """Every piece of text that a text guard has to read."""
        pieces = (self.tools, *self.extras, *(message.whole_text() for message in self.messages))
        return [piece for piece in pieces if piece]

    def quote(self, stretch: Stretch) -> str:
        return self.texts()[stretch.text][stretch.start : stretch.end]

    def as_chat(self) -> dict[str, Any]:
        """The `messages` and `tools` fields of a chat completions request."""
        body: dict[str, Any] = {"messages": [message.as_chat() for message in self.messages]}
        if self.tools:
            body["tools"] = orjson.loads(self.tools)
        return body
