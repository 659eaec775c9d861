"""The embedded model's prompts, under a chat template that shows tools."""

import pytest
from service.backends.local_model import LocalModel

from guards.conversation import Conversation, Message, ToolCall
from service.settings import DEFAULT_MODEL

TEMPLATE = """{{ tools }}{% for message in messages %}{{ message.content }}
{% for call in message.tool_calls or () %}{% for _, value in call.function.arguments | items %}
{{ value }}{% endfor %}{% endfor %}{% endfor %}"""


@pytest.fixture(scope="module")
def model():
    model = LocalModel(DEFAULT_MODEL)
    model.tokenizer.chat_template = TEMPLATE
    model._shows_tools = model._template_shows_tools()
    assert model._shows_tools
    return model


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', '{"city": "Oslo', "Oslo", '["Oslo"]'])
def test_a_tool_call_is_read_whatever_its_arguments_are(model, arguments):
    call = Message("assistant", "", (ToolCall("weather", arguments, "1"),))
    chat = Conversation((Message("user", "Hello"), call, Message("tool", "Sunny", call_id="1")))
    assert "Oslo" in model.tokenizer.decode(model.encode(chat))
