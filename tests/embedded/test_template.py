import pytest
import transformers

from guards.conversation import Conversation, Message, ToolCall
from service.backends.embedded.chunks import Chunker
from service.backends.embedded.files import ModelFiles
from service.backends.embedded.template import Template
from service.errors import SetupError
from service.settings import DEFAULT_MODEL
from tests.support import tiny

TOOLS = '[{"type": "function", "function": {"name": "weather", "description": "Så <fint>"}}]'
TURNS = Message("system", "Be brief."), Message("user", "Hello"), Message("assistant", "Well,")


def template_of(folder, source):
    tiny.save_tokenizer(folder, source)
    return Template(ModelFiles("tiny", folder))


def calling(arguments):
    call = Message("assistant", "", (ToolCall("weather", arguments, "1"),))
    return Conversation((TURNS[1], call, Message("tool", "Sunny", call_id="1")), TOOLS)


@pytest.fixture(scope="module")
def granite():
    return Template(ModelFiles.find(DEFAULT_MODEL))


def test_the_default_models_prompts_are_those_of_transformers(granite):
    theirs = transformers.AutoTokenizer.from_pretrained(ModelFiles.find(DEFAULT_MODEL).folder)
    chats = Conversation.of("Hi"), Conversation(TURNS[:2]), calling('{"city": "Oslo"}')
    for each in (*chats, Conversation(TURNS, shape="prefill")):
        chat, prefill = each.as_chat(), each.shape == "prefill"
        expected = theirs.apply_chat_template(
            chat["messages"],
            chat.get("tools"),
            add_generation_prompt=not prefill,
            continue_final_message=prefill,
        )
        assert granite.markup(granite.render(each)) == expected["input_ids"]


def test_a_template_has_what_transformers_gives_it(tmp_path):
    source = """{{ bos_token }}{{ documents is none }}{{ strftime_now("%Y") | length }}
    {% for message in messages %}
      {%- generation %}{{ message | tojson(indent=1) }}{% endgeneration -%}
      {% if loop.index == 2 %}{% break %}{% endif %}
    {% endfor %}"""
    chat = Conversation((Message("user", "<å>"), *TURNS[1:]))
    theirs = tiny.save_tokenizer(tmp_path, source)
    expected = theirs.apply_chat_template(chat.as_chat()["messages"], tokenize=False)
    assert template_of(tmp_path, source).render(chat) == expected


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', '{"city": "Oslo', "Oslo", '["Oslo"]'])
def test_tools_are_shown_whatever_the_template_and_the_arguments(granite, tmp_path, arguments):
    for template in (granite, template_of(tmp_path, tiny.TEMPLATE)):
        prompt = template.render(calling(arguments))
        assert all(word in prompt for word in ("Oslo", "Sunny", "fint"))


@pytest.mark.parametrize("source", [None, "{% if %}", "Hello", "{{ raise_exception('No') }}"])
def test_a_template_that_cannot_be_used_stops_the_start(tmp_path, source):
    with pytest.raises(SetupError, match="chat template"):
        Chunker(template_of(tmp_path, source))
