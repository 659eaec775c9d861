"""What ordinary clients send: coding agents, browsers, and helpers for structured output."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from guards.hidden.scope import fetched_texts
from service.dialects import parse_call
from service.settings import Limits
from tests.dialects.scripts import (
    BY_NAME,
    FORBIDDEN,
    LEAK,
    NAMES,
    Written,
    new_key,
    parse,
    post,
    request,
)
from tests.support.invented import MODEL
from tests.support.upstream import Script

SHELL = {"type": "function", "name": "shell", "parameters": {"type": "object"}}
SEARCH = {"type": "web_search", "external_web_access": False}
ASKED = [{"role": "user", "content": FORBIDDEN}]
DECLINED = "This request was declined by the service's usage policy."
PAGE = {"Origin": "https://chat.example"}


class City(BaseModel):
    name: str


def agent_items(text):
    tools = [SHELL | {"description": text}]
    group = {"type": "namespace", "name": "files", "tools": tools}
    content = [{"type": "input_text", "text": text}]
    return [
        {"type": "additional_tools", "role": "developer", "tools": tools},
        {"type": "additional_tools", "role": "developer", "tools": [group]},
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": text}},
        {"type": "tool_search_output", "execution": "client", "call_id": "c", "tools": [group]},
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": content},
        {"type": "local_shell_call", "call_id": "c", "action": {"command": ["echo", text]}},
        {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": text}]},
        {"type": "apply_patch_call", "call_id": "c", "operation": {"diff": text}},
        {"type": "web_search_call", "status": "completed", "action": {"query": text}},
        {"type": "configuration_update", "reasoning": {"effort": text}},
    ]


def test_an_agents_items_are_served_and_each_is_read(guarded):
    def status(items):
        body = {"input": [{"role": "user", "content": "Hello"}, *items], "model": MODEL}
        return post(guarded, "responses", body).json()["status"]

    assert status(agent_items("List the files.")) == "completed"
    assert {status([item]) for item in agent_items(FORBIDDEN)} == {"incomplete"}


def documents(text):
    parts = [{"type": "text", "text": text}]
    return [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": text}},
        {"type": "document", "source": {"type": "content", "content": parts}},
        {"type": "search_result", "source": "wiki", "title": "Fees", "content": parts},
    ]


@pytest.mark.parametrize("block", documents("Entry is free."))
@pytest.mark.parametrize("in_a_result", [False, True])
def test_a_document_of_plain_text_is_read_as_fetched_text(block, in_a_result):
    if in_a_result:
        block = {"type": "tool_result", "tool_use_id": "c", "content": [block]}
    call = parse("messages", request("messages", [block, {"type": "text", "text": "Sum it up."}]))
    (chat,) = call.conversations
    assert not call.unread
    assert [chat.texts()[place] for place in fetched_texts(chat)] == ["Entry is free."]


def test_nothing_in_such_a_document_goes_unread():
    source = {"type": "content", "content": [{"type": "image", "source": {}}], "more": "Third"}
    block = {"type": "document", "source": source, "title": "First", "context": "Second"}
    call = parse("messages", request("messages", [block]))
    assert call.unread == ("an image",)
    assert call.conversations[0].texts() == ["First", "Second", "Third"]


def test_an_offered_web_search_is_withheld_from_the_server(proxy, upstream):
    body = request("responses", tools=[SHELL, SEARCH], tool_choice="auto")
    assert post(proxy, "responses", body).json()["status"] == "completed"
    assert json.loads(upstream.seen[0].raw)["tools"] == [SHELL]
    raw = json.dumps(body).encode()
    assert parse_call(BY_NAME["responses"], raw, Limits(), allow_unread=True).raw == raw


@pytest.mark.parametrize(
    ("name", "more", "named"),
    [
        ("responses", {"tools": [SEARCH], "tool_choice": "required"}, "web_search"),
        ("responses", {"tools": [{"type": "code_interpreter"}]}, "code_interpreter"),
        ("responses", {"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]}, "mcp"),
        ("responses", {"input": [{"type": "tool_search_output", "tools": [SEARCH]}]}, "web_search"),
        ("responses", {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
        (
            "responses",
            {"input": [{"type": "configuration_update", "tools": {"add": [SEARCH]}}]},
            "configuration_update",
        ),
        ("messages", {"tools": [{"type": "web_fetch_20250910"}]}, "web_fetch_20250910"),
    ],
)
def test_what_cannot_be_read_is_named(proxy, name, more, named):
    response = post(proxy, name, request(name, **more))
    assert response.status_code == 400
    assert f"`{named}`" in response.json()["error"]["message"]


@pytest.mark.parametrize("name", NAMES)
def test_half_an_emoji_is_mended_for_the_checks_and_the_server_alike(guarded, upstream, name):
    raw = json.dumps(request(name, "Cut \ud83d", model=MODEL)).encode()
    assert post(guarded, name, raw).status_code == 200
    assert json.loads(upstream.seen[0].raw) == request(name, "Cut \ufffd", model=MODEL)


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "ude00", ":"])).map("".join))
def test_only_halves_are_replaced(text):
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    call = parse("chat", json.dumps(request("chat", text)).encode())
    assert call.conversations[0].messages[0].text == whole
    assert json.loads(call.raw) == call.body


def test_a_page_may_send_a_key_and_read_every_kind_of_answer(guarded):
    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, x-stainless-os",
    }
    preflight = guarded.http.options("/v1/chat/completions", headers=PAGE | asks)
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-headers"] == "authorization, x-stainless-os"
    for prompt, more in (("Hi", {}), ("Hi", {"stream": True}), (FORBIDDEN, {}), ([], {})):
        headers = guarded.chat(prompt, key=new_key(), headers=PAGE, **more).headers
        assert headers.get_list("access-control-allow-origin") == ["*"]
        assert "x-request-id" in headers["access-control-expose-headers"]
        assert "access-control-allow-credentials" not in headers


def test_the_operators_port_is_closed_to_pages(proxy):
    assert (
        "access-control-allow-origin" not in proxy.admin.get("/admin/status", headers=PAGE).headers
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("what", ["prompt", "reply"])
def test_a_refusal_reaches_no_parser(guarded, upstream, stream, what):
    def parsed(name, api, final, **arguments):
        leak = Written(['{"name": "', "A long start. " * 100, *LEAK, '"}'])
        upstream.script = Script(leak.chunks(name, stream))
        if not stream:
            return api.parse(model=MODEL, **arguments)
        with api.stream(model=MODEL, **arguments) as events:
            return getattr(events, final)()

    asked = ASKED if what == "prompt" else [{"role": "user", "content": "Name a city."}]
    with guarded.openai(new_key()) as client, guarded.anthropic(new_key()) as claude:
        with pytest.raises(openai.ContentFilterFinishReasonError):
            chat = client.chat.completions
            parsed("chat", chat, "get_final_completion", messages=asked, response_format=City)
        response = parsed(
            "responses", client.responses, "get_final_response", input=asked, text_format=City
        )
        message = parsed(
            "messages",
            claude.messages,
            "get_final_message",
            messages=asked,
            output_format=City,
            max_tokens=9,
        )
    assert (response.output_parsed, response.output[-1].content[0].refusal) == (None, DECLINED)
    assert (message.parsed_output, message.stop_reason) == (None, "refusal")
    assert message.stop_details.explanation == DECLINED


@pytest.mark.parametrize(
    ("more", "key"),
    [
        ({"response_format": {"type": "json_object"}}, "refusal"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "refusal"),
        ({"tool_choice": "required"}, "refusal"),
        ({"structured_outputs": {"choice": ["a"]}}, "refusal"),
        ({"tool_choice": "auto", "response_format": {"type": "text"}}, "content"),
        ({"tool_choice": None, "structured_outputs": {}}, "content"),
    ],
)
def test_a_chats_refusal_is_text_unless_a_program_will_parse_it(guarded, more, key):
    message = guarded.chat(ASKED, key=new_key(), **more).json()["choices"][0]["message"]
    assert message == {"role": "assistant", "content": None, "refusal": None, key: DECLINED}
