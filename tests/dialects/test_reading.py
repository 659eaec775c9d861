import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guards.conversation import Conversation, Message, ToolCall
from service.dialects import prompt, with_model
from service.dialects.json_body import MAX_VALUES, load
from service.errors import BadRequestError
from tests.dialects.scripts import CHATS, NAMES, parse, request

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A place"}}}
FUNCTION = {"name": "weather", "description": "Today's sky"}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def chat_call(city, call_id):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    return {"id": call_id, "type": "function", "function": function}


TOOL_LOOP = {
    "chat": {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [text("Weather?"), text("Both places.")]},
            {
                "role": "assistant",
                "content": "Looking.",
                "reasoning_content": "Two calls.",
                "tool_calls": [chat_call("北京", "a"), chat_call("Oslo", "b")],
            },
            {"role": "tool", "tool_call_id": "a", "content": "Sun"},
            {"role": "tool", "tool_call_id": "b", "content": [text("Rain")]},
            {"role": "user", "content": "Thanks"},
        ],
        "tools": [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}},
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": "Weather?\nBoth places."},
            {"type": "reasoning", "id": "r", "content": [text("Two calls.", "reasoning_text")]},
            {
                "type": "message",
                "id": "m",
                "status": "completed",
                "role": "assistant",
                "content": [text("Looking.", "output_text") | {"annotations": []}],
            },
            {"type": "function_call", "call_id": "a", **chat_call("北京", "a")["function"]},
            {"type": "function_call", "call_id": "b", **chat_call("Oslo", "b")["function"]},
            {"type": "function_call_output", "call_id": "a", "output": "Sun"},
            {
                "type": "function_call_output",
                "call_id": "b",
                "output": [text("Rain", "input_text")],
            },
            {"role": "user", "content": [text("Thanks", "input_text")]},
        ],
        "tools": [{"type": "function", **FUNCTION, "parameters": SCHEMA, "strict": True}],
        "text": {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}},
    },
    "messages": {
        "system": [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": [text("Weather?"), text("Both places.")]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Two calls.", "signature": "s"},
                    text("Looking."),
                    {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "北京"}},
                    {"type": "tool_use", "id": "b", "name": "weather", "input": {"city": "Oslo"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": "Sun"},
                    {"type": "tool_result", "tool_use_id": "b", "content": [text("Rain")]},
                    text("Thanks"),
                ],
            },
        ],
        "tools": [FUNCTION | {"input_schema": SCHEMA}],
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}
BODIES = TOOL_LOOP | {"completions": {"prompt": ["a", "b"], "suffix": "c"}}


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def refusal(name, body, **limits):
    with pytest.raises(BadRequestError) as caught:
        parse(name, body, **limits)
    return caught.value


def places(value, path=()):
    yield path, value
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(child, (*path, key))


def replaced(body, path, value):
    holder = body = copy.deepcopy(body)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return body


@pytest.mark.parametrize("name", CHATS)
def test_the_same_conversation_in_every_dialect(name):
    calls = (
        ToolCall("weather", '{"city":"北京"}', "a"),
        ToolCall("weather", '{"city":"Oslo"}', "b"),
    )
    messages = (
        Message("system", "Be brief."),
        Message("user", "Weather?\nBoth places."),
        Message("assistant", "Looking.", calls, reasoning="Two calls."),
        Message("tool", "Sun", call_id="a"),
        Message("tool", "Rain", call_id="b"),
        Message("user", "Thanks"),
    )
    tools = compact(TOOL_LOOP["chat"]["tools"])
    call = parse(name, TOOL_LOOP[name])
    assert call.conversations == (Conversation(messages, tools, "chat", (compact(SCHEMA),)),)
    assert call.unread == ()
    assert parse("chat", call.conversations[0].as_chat()).conversations[0].messages == messages


@pytest.mark.parametrize("name", NAMES)
def test_any_string_of_a_prompt_reaches_the_guards(name):
    marker = "a planted marker"
    for path, value in places(BODIES[name]):
        unseen = {"type", "signature", "status"} & {*path[-1:]} or (name, *path[-1:]) == (
            "responses",
            "id",
        )
        if isinstance(value, str) and not unseen:
            try:
                call = parse(name, replaced(BODIES[name], path, marker))
            except BadRequestError:
                assert path[-1] == "role"
            else:
                assert any(marker in t for each in call.conversations for t in each.texts()), path


@pytest.mark.parametrize(
    "more",
    [
        {"documents": [{"text": "marker"}]},
        {"chat_template_kwargs": {"identity": "marker"}},
        {"structured_outputs": {"regex": "marker.*"}},
        {"functions": [{"name": "f", "description": "marker"}]},
        {"functions": [{"name": "f", "a marker": 1}]},
        {"functions": [{"name": "f", "type": "a marker"}]},
        {"functions": [{"name": "f", "cache_control": {"type": "marker " * 10}}]},
        {"tools": [{"type": "a marker", "function": {"name": "f"}}]},
        {"messages": [{"role": "assistant", "function_call": {"parsed_arguments": ["marker"]}}]},
        {
            "messages": [
                {"role": "tool", "content": [{"type": "tool_reference", "citations": "marker"}]}
            ]
        },
        {"messages": [{"role": "user", "content": "", "name": "marker"}]},
        {"messages": [{"role": "developer", "content": "", "tools": [{"name": "marker"}]}]},
        {"messages": [{"role": "user", "content": [text("") | {"title": "marker"}]}]},
        {
            "messages": [
                {"role": "user", "content": "", "reasoning": "a", "reasoning_content": "marker"}
            ]
        },
        {
            "messages": [
                {"role": "assistant", "function_call": {"arguments": r'[NaN,"\u006darker"]'}}
            ]
        },
        {
            "messages": [
                {"role": "assistant", "function_call": {"arguments": '{"a":"marker","a":1}'}}
            ]
        },
    ],
)
def test_text_outside_content_reaches_the_guards(more):
    (conversation,) = parse("chat", request("chat", **more)).conversations
    assert "marker" in "".join(conversation.texts())


def test_the_sdks_parsed_copy_of_the_arguments_adds_nothing():
    function = {"name": "f", "arguments": '{"a": 1}', "parsed_arguments": {"a": 1}}
    body = {"messages": [{"role": "assistant", "tool_calls": [{"function": function}]}]}
    assert parse("chat", body).conversations[0].extras == ()


@pytest.mark.parametrize("name", NAMES)
def test_the_clients_own_bytes_go_upstream(name):
    body = request(name, top_k=3, novel={"a": [1.0]}, vllm_xargs={}, use_beam_search=False)
    raw = json.dumps(body, indent=3).encode()
    call = parse(name, raw)
    assert (call.raw, call.model, call.streamed, call.user) == (raw, "m", False, None)
    routed = with_model(call, "other")
    assert json.loads(routed.raw) == routed.body == body | {"model": "other"}
    assert (routed.model, call.body["model"]) == ("other", "m")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("kv_transfer_params", {"prompt_token_ids": [1]}),
        ("vllm_xargs", {"a": 1}),
        ("truncate_prompt_tokens", 0),
        ("truncate_prompt_tokens", False),
        ("chat_template", ""),
        ("chat_template_kwargs", {"chat_template": "x"}),
        ("chat_template_kwargs", {"truncation": True, "max_length": 4}),
        ("chat_template_kwargs", {"eos_token": "x"}),
        ("prompt_embeds", "AAAA"),
        ("previous_input_messages", [{}]),
        ("use_beam_search", "yes"),
        ("background", True),
        ("stream", "true"),
    ],
)
def test_fields_that_change_what_runs_are_refused_by_name(name, key, value):
    assert key in str(refusal(name, request(name, **{key: value})))


@pytest.mark.parametrize("given", ["auto", None])
def test_responses_are_never_truncated(given):
    call = parse("responses", request("responses", truncation=given))
    assert json.loads(call.raw)["truncation"] == "disabled"


def test_keys_in_another_case_are_refused():
    for body in (
        request("chat", Messages=[]),
        request("chat", **{"meſſages": []}),
        {"messages": [{"role": "user", "content": "a", "CONTENT": "b"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "Text": "b"}]}]},
    ):
        assert "lower case" in str(refusal("chat", body))


def test_shapes():
    def shape(name, **more):
        return parse(name, request(name, **more)).conversations[0].shape

    begun = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert shape("completions") == "completion"
    assert shape("chat", messages=begun) == shape("messages", messages=begun) == "chat"
    assert shape("responses", input=begun) == "chat"
    assert shape("chat", continue_final_message=True, add_generation_prompt=False) == "prefill"
    assert shape("responses", input=[begun[0], begun[1] | {"status": "incomplete"}]) == "prefill"
    for value in (False, "false", 0):
        assert "add_generation" in str(
            refusal("chat", request("chat", add_generation_prompt=value))
        )


@pytest.mark.parametrize(
    ("name", "body", "unread"),
    [
        ("chat", request("chat", [{"type": "image_url", "image_url": {"url": "u"}}]), prompt.IMAGE),
        ("chat", request("chat", [{"image_url": "u"}]), prompt.IMAGE),
        ("chat", request("chat", [text("a") | {"uuid": "1", "image_url": None}]), prompt.IMAGE),
        ("chat", request("chat", [{"type": "input_audio", "input_audio": {}}]), prompt.AUDIO),
        ("chat", request("chat", [{"type": "prompt_embeds", "data": "AA"}]), prompt.EMBEDDINGS),
        ("chat", request("chat", [{"type": "hologram"}]), prompt.unknown("hologram")),
        ("messages", request("messages", [{"type": "document", "source": {}}]), prompt.FILE),
        (
            "messages",
            request("messages", [{"type": "tool_result", "content": [{"type": "image"}]}]),
            prompt.IMAGE,
        ),
        ("responses", {"previous_response_id": "r"}, prompt.STORED),
        ("responses", {"input": [{"type": "item_reference", "id": "r"}]}, prompt.STORED),
        ("responses", request("responses", tools=[{"type": "mcp"}]), prompt.server_tool("mcp")),
        ("completions", {"prompt": [1, 2]}, prompt.TOKEN_IDS),
        ("completions", {"prompt": "a", "suffix": ""}, prompt.SUFFIX),
    ],
)
def test_what_a_conversation_cannot_hold_is_listed(name, body, unread):
    assert parse(name, body).unread == (unread,)


@pytest.mark.parametrize(("given", "count"), [(["a", "b"], 2), ([1, 2, 3], 1), ([[1], [2, 3]], 2)])
def test_each_completion_prompt_is_a_conversation(given, count):
    assert len(parse("completions", {"prompt": given}).conversations) == count


def test_the_end_user():
    fields = {"safety_identifier": "a", "user": 7, "metadata": {"user_id": "c"}}
    for expected in ("a", "7", "c"):
        assert parse("chat", request("chat", **fields)).user == expected
        del fields[next(iter(fields))]


def test_limits():
    many = [{"role": "user", "content": "a"}] * 4
    results = [{"type": "tool_result"}] * 4
    assert len(parse("chat", {"messages": many}, messages=4, nesting=3).conversations) == 1
    assert refusal("chat", {"messages": many}, messages=3).code == "too_many_messages"
    assert refusal("messages", request("messages", results), messages=3).code == "too_many_messages"
    assert refusal("chat", {"messages": many}, nesting=2).code == "too_deep"
    assert refusal("chat", b"[" * 100_000).status == 400
    assert refusal("completions", {"prompt": ["a"] * 3}, prompts=2).code == "too_many_prompts"
    assert refusal("chat", request("chat", user="u" * 9), id_length=8).code == "id_too_long"
    assert refusal("chat", request("chat"), body_bytes=9).status == 413
    assert refusal("chat", b'{"a":[' + b"[]," * MAX_VALUES + b"0]}").code == "too_many_values"
    assert parse("chat", request("chat", '\\",[{' * MAX_VALUES)).model == "m"


@pytest.mark.parametrize(
    "raw", [b"", b"[]", b"{}", b"\xff", b'{"messages":[]}', b'{"messages":"a"}', b'{"a":"\\ud800"}']
)
def test_bad_bodies(raw):
    assert refusal("chat", raw).status == 400


SPELLINGS = st.lists(st.sampled_from([":", "a", r"\u003a", r"\u003A", r"\\", "u003a"]), max_size=3)


@given(st.lists(st.tuples(SPELLINGS, SPELLINGS), max_size=4))
@settings(derandomize=True, max_examples=300, deadline=None)
def test_duplicate_keys_are_found_however_they_are_escaped(members):
    raw = "{" + ",".join(f'"{"".join(k)}":"{"".join(v)}"' for k, v in members) + "}"
    if len(json.loads(raw)) < len(members):
        with pytest.raises(BadRequestError, match="same key"):
            load(raw.encode(), 9)
    else:
        assert load(raw.encode(), 9) == json.loads(raw)


@pytest.mark.parametrize("name", NAMES)
def test_any_value_anywhere_is_read_or_refused(name):
    sampling = dict.fromkeys(("n", "stop", "seed", "top_p", "max_tokens", "metadata", "user"))
    body = BODIES[name] | sampling
    odd = [None, True, -1, 1.5, "", "tool_use", [], [None], [[]], [{}], {}, {"type": []}, {"a": 1}]
    for path, _ in list(places(body))[1:]:
        for value in odd:
            try:
                call = parse(name, replaced(body, path, value))
                call.dialect.sampling(call.body)
            except BadRequestError:
                continue
            for conversation in call.conversations:
                assert all(isinstance(piece, str) for piece in conversation.texts())
                assert isinstance(hash(conversation), int)


WORDS = st.sampled_from(
    sorted(
        {
            word
            for path, value in places(BODIES)
            for word in (*path[-1:], value)
            if type(word) is str
        }
    )
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@given(st.sampled_from(CHATS), st.data())
@settings(derandomize=True, max_examples=200, deadline=None)
def test_fuzzed_bodies_are_read_or_refused(name, data):
    path = data.draw(st.sampled_from([path for path, _ in places(BODIES[name])][1:]))
    try:
        call = parse(name, replaced(BODIES[name], path, data.draw(VALUES)))
    except BadRequestError as error:
        assert error.status == 400
    else:
        assert json.dumps(call.conversations[0].as_chat())
