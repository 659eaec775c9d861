"""A model's tokenizer and chat template."""

import dataclasses
import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import orjson
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Encoding, Tokenizer

from guards.conversation import Conversation, Message, ToolCall
from service.backends.embedded.files import ModelFiles
from service.errors import BadRequestError, SetupError

_TEMPLATE_ERRORS = (jinja2.TemplateError, ValueError, TypeError)
# A tag of transformers that marks the assistant's text for training, and changes no output.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_END = "\ue000END"


class Template:
    def __init__(self, files: ModelFiles) -> None:
        settings = files.json("tokenizer_config.json")
        separate = files.folder / "chat_template.jinja"
        source = separate.read_text("utf-8") if separate.exists() else settings.get("chat_template")
        if isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}.get("default")
        if not source:
            raise SetupError(
                f"The model {files.name} has no chat template. Choose an instruct model."
            )
        try:
            self.tokenizer = Tokenizer.from_file(str(files.folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"Cannot load the tokenizer of {files.name}: {error}") from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._as_text = Tokenizer.from_str(self.tokenizer.to_str())
        self._as_text.encode_special_tokens = True
        self._special = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in (files.json("special_tokens_map.json") | settings).items()
            if name.endswith("_token") and isinstance(value, dict | str)
        }
        try:
            self._template = _environment().from_string(_GENERATION.sub(r"\1\2with\3", source))
        except jinja2.TemplateError as error:
            raise SetupError(f"Cannot read the chat template of {files.name}: {error}") from error
        self._shows_tools = self._template_shows_tools()

    def markup(self, text: str, special: bool = False) -> list[int]:
        """The tokens of a template's output. `special` adds those that start a raw prompt."""
        (encoding,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=special)
        return list(encoding.ids)

    def plain(self, text: str) -> Encoding:
        """A caller's text, in which what looks like a special token stays text."""
        # Unlike `encode`, this lets go of the interpreter.
        return self._as_text.encode_batch([text], add_special_tokens=False)[0]

    def render(self, conversation: Conversation) -> str:
        """The whole prompt, as the model is asked to answer it."""
        if conversation.shape == "completion":
            return conversation.messages[0].text
        try:
            return self._apply(_spell_out(conversation, tools=not self._shows_tools))
        except _TEMPLATE_ERRORS as error:
            # The template's own message may quote the prompt.
            raise BadRequestError(
                "The model's chat template cannot express this conversation. "
                "Check the order of its roles."
            ) from error

    def _apply(self, conversation: Conversation) -> str:
        chat = conversation.as_chat()
        for message in chat["messages"]:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = _as_object(call["function"]["arguments"])
        prefill = conversation.shape == "prefill"
        if prefill:
            chat["messages"][-1]["content"] += _END
        text = self._template.render(
            {"tools": None, "documents": None} | chat | self._special,
            add_generation_prompt=not prefill,
        )
        return text.rsplit(_END, 1)[0] if prefill else text

    def _template_shows_tools(self) -> bool:
        function = {"name": "f", "description": "MARK-TOOL", "parameters": {"properties": {}}}
        messages = (
            Message("user", "Hello"),
            Message("assistant", "", (ToolCall("f", '{"a": "MARK-CALL"}', "call00001"),)),
            Message("tool", "MARK-RESULT", call_id="call00001"),
        )
        tools = orjson.dumps([{"type": "function", "function": function}]).decode()
        try:
            return self._apply(Conversation(messages, tools)).count("MARK-") >= 3
        except _TEMPLATE_ERRORS:
            return False


def _environment() -> jinja2.Environment:
    """With what transformers gives a chat template."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment


def _as_object(arguments: str) -> dict[str, Any]:
    """Templates expect one. A custom tool takes free text, and a model can write broken JSON."""
    with suppress(orjson.JSONDecodeError):
        if isinstance(parsed := orjson.loads(arguments or "{}"), dict):
            return parsed
    return {"input": arguments}


def _spell_out(conversation: Conversation, tools: bool) -> Conversation:
    """Put what a template would drop into plain text: another server's model will read it."""
    messages = [
        Message(message.role, message.whole_text())
        if tools
        else dataclasses.replace(
            message, text="\n".join(filter(None, (message.reasoning, message.text))), reasoning=""
        )
        for message in conversation.messages
    ]
    notes = [*conversation.extras, *([conversation.tools] if tools and conversation.tools else [])]
    if notes:
        first = [messages.pop(0).text] if messages and messages[0].role == "system" else []
        messages.insert(0, Message("system", "\n\n".join(first + notes)))
    return Conversation(tuple(messages), "" if tools else conversation.tools, conversation.shape)
