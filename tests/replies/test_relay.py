import asyncio
import gzip
import json
from contextlib import suppress
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guards.base import Finding
from guards.replies.secrets import Secrets
from guards.runner import ActiveGuard, reply_guards
from service.errors import BadRequestError, UnavailableError
from service.models.guard_models import GuardModels
from service.pipeline.mode import Mode
from service.replies.relay import CheckedReply, require_readable_reply
from service.settings import Settings
from tests.dialects.scripts import (
    CHATS,
    LEAK,
    NAMES,
    SECRET,
    Written,
    chunk,
    data,
    hear,
    parse,
    request,
)
from tests.dialects.test_reading import places, replaced

HONEST = Written(
    ["Ask Zyg", "mund", " about the 灯塔, or jazz"],
    ["Hm", "m z"],
    [['{"a": "', "Zygmunt", '"}'], ['{"b": "', "Quill\\", 'u00e9"}']],
)
REFUSAL = Settings().refusal.message


class Upstream:
    def __init__(self, chunks, streamed, status=200):
        self.chunks, self.status, self.sent, self.closed = chunks, status, 0, False
        self.kind = b"text/event-stream; charset=utf-8" if streamed else b"application/json"

    async def head(self):
        return self.status, [(b"content-type", self.kind), (b"x-request-id", b"theirs")]

    async def body(self):
        for part in self.chunks:
            if isinstance(part, Exception):
                raise part
            self.sent += 1
            yield part

    def close(self):
        self.closed = True


@dataclass
class WordGuard:
    """Stands in for a model: it objects to a phrase once it sees the whole of it."""

    name: str = "model"
    fault: str = ""

    def __post_init__(self):
        self.read = []

    async def check(self, subject):
        self.read.append((subject.conversation.messages[-1].text, subject.reply.text))
        if self.fault == "hangs":
            await asyncio.Event().wait()
        if self.fault == "throws":
            raise RuntimeError
        hit = "zygmunt quill" in " ".join(subject.reply.text.lower().split())
        return Finding(float(hit), hit)


def checks(guard=None, action="block", **more):
    chosen = Settings(guards={"reply_window": 100}, **more)
    return [ActiveGuard(guard or Secrets([SECRET]), action, 0.2)], chosen


@pytest.fixture(params=["secrets", "model"])
def either(request):
    return lambda **more: checks(WordGuard() if request.param == "model" else None, **more)


class Run:
    def __init__(self, checks, name, reply, stream=True, status=200, **more):
        if isinstance(reply, Written):
            reply = reply.chunks(name, stream)
        self.name, self.body = name, request(name, stream=stream, **more)
        self.upstream, self.chunks, self.lags = Upstream(reply, stream, status), [], []
        self.reply = CheckedReply(self.upstream, parse(name, self.body), "id", *checks)

    async def finish(self):
        self.status, self.headers = await self.reply.head()
        async for part in self.reply.body():
            self.chunks.append(part)
            self.lags.append(self.upstream.sent)
        await self.reply.settle()
        return self

    @property
    def bytes(self):
        return b"".join(self.chunks)

    @property
    def outcomes(self):
        return [verdict.outcome for verdict in self.reply.verdicts]

    def heard(self):
        return hear(self.name, self.body, self.bytes)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stream", [False, True])
async def test_an_honest_reply_passes_byte_for_byte(either, name, stream):
    whole = b"".join(HONEST.chunks(name, stream))
    for raw, size in ((whole, 1), (whole, 97), (whole.replace(b"\n", b"\r\n"), 3)):
        chunks = [raw[start : start + size] for start in range(0, len(raw), size)]
        run = await Run(either(), name, chunks, stream).finish()
        assert (run.bytes, run.outcomes, run.reply.blocked) == (raw, ["passed"], None)


def leaks(name):
    lead = ["word "] * 50
    yield Written(LEAK)
    yield Written([*lead, *LEAK, *lead])
    if name in CHATS:
        yield Written(["Fine."], reasoning=[*lead, *LEAK])
        arguments = ['{"a": "', *lead, "\\u00", "5aYG", "munt\\", "nQu", 'ill"}']
        yield Written(lead, ["Hm."], calls=[['{"b": ', "1", "}"], arguments])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stream", [False, True])
async def test_no_byte_of_a_leak_gets_out(either, name, stream):
    for script in leaks(name):
        run = await Run(either(), name, script, stream).finish()
        assert not any(part in run.bytes for part in (b"YG", b'"mu', b"Qu", b"\\u00"))
        heard = run.heard()
        assert heard.refused
        assert heard.text.endswith(REFUSAL)
        assert run.outcomes == ["blocked"]
        assert "YG" in run.reply.blocked
        assert run.upstream.closed


@pytest.mark.parametrize("name", NAMES)
async def test_text_flows_until_the_leak_and_the_upstream_is_left_unread(either, name):
    run = await Run(either(), name, Written([*["word "] * 50, *LEAK, *["more "] * 99])).finish()
    assert run.heard().text.startswith("word " * 30)
    assert run.upstream.sent < 90


@pytest.mark.parametrize(("action", "ids"), [("block", [b"id"]), ("flag", [b"theirs"])])
async def test_a_stream_that_may_be_blocked_has_the_id_that_an_operator_looks_up(action, ids):
    run = await Run(checks(action=action), "messages", Written(LEAK)).finish()
    assert [value for name, value in run.headers if name.endswith(b"request-id")] == ids


@pytest.mark.parametrize("name", NAMES)
async def test_a_stream_that_the_embedded_model_writes_ends_in_good_form(name):
    call = parse(name, request(name, stream=True))
    writer = call.dialect.writer(call, "id")
    run = await Run(checks(), name, [writer.start(1), *map(writer.text, LEAK)]).finish()
    assert run.heard().text == f"{LEAK[0]}\n\n{REFUSAL}"


async def test_only_what_could_begin_a_secret_waits():
    run = await Run(checks(), "completions", Written(["a", " Z", "yg", "ote", "b"])).finish()
    assert run.lags[:3] == [1, 4, 5]


async def test_a_leak_is_caught_wherever_the_window_ends():
    for lead in range(70, 170):
        script = Written([*"." * lead, *SECRET, *"." * 30])
        run = await Run(checks(WordGuard()), "completions", script).finish()
        assert run.outcomes == ["blocked"]
        assert b"Z" not in run.bytes


@pytest.mark.parametrize("name", CHATS)
async def test_a_model_reads_the_same_windows_once_streamed_or_not(name):
    script = Written([f"{n} " for n in range(2000)], [f"r{n} " for n in range(50)])
    streamed, whole = WordGuard(), WordGuard()
    await Run(checks(streamed), name, script).finish()
    await Run(checks(whole), name, script, stream=False).finish()
    assert sorted(streamed.read) == sorted(whole.read)
    written = len("".join(script.text + script.reasoning))
    assert written <= sum(len(text) for _, text in whole.read) <= 1.25 * written


async def test_each_choice_is_read_by_itself_and_ended():
    def events(*pieces):
        first = [{"index": n, "delta": {"role": "assistant"}} for n in (0, 1)]
        rest = [{"index": n, "delta": {"content": text}} for n, text in pieces]
        return [data(chunk(choice)) for choice in first + rest]

    apart = await Run(checks(), "chat", events((0, "Zygmunt"), (1, "Quill")), n=2).finish()
    assert apart.outcomes == ["passed"]
    mixed = events((0, "Hi"), (1, "Zygmunt"), (0, " there"), (1, "Quill"))
    run = await Run(checks(), "chat", mixed, n=3).finish()
    assert run.heard().text == f"Hi\n\n{REFUSAL}|{REFUSAL}|{REFUSAL}"


async def test_each_choice_is_judged_with_its_own_prompt():
    guard = WordGuard()
    events = [data(chunk({"index": n, "text": str(n)})) for n in range(4)]
    await Run(checks(guard), "completions", events, prompt=["a", "b"], n=2).finish()
    assert guard.read == [("a", "0"), ("a", "1"), ("b", "2"), ("b", "3")]


TOKENS = [{"token": piece, "top_logprobs": []} for piece in LEAK]


@pytest.mark.parametrize(
    ("name", "payload"),
    [
        ("chat", chunk({"delta": {}, "logprobs": {"content": TOKENS, "refusal": None}})),
        (
            "chat",
            chunk({"logprobs": {"content": [{"token": "a", "top_logprobs": [{"token": SECRET}]}]}}),
        ),
        ("chat", chunk({"delta": {"novel": [{"field": SECRET}]}})),
        ("chat", chunk({"delta": {"tool_calls": [{"index": 0, "function": {"name": SECRET}}]}})),
        ("completions", chunk({"text": "", "logprobs": {"tokens": LEAK, "top_logprobs": [None]}})),
        ("responses", {"type": "response.output_text.delta", "delta": "", "logprobs": TOKENS}),
        (
            "responses",
            {
                "type": "response.completed",
                "response": json.loads(Written(LEAK).whole("responses")),
            },
        ),
    ],
)
async def test_other_places_for_a_leak(name, payload):
    run = await Run(checks(), name, [data(payload)]).finish()
    assert run.heard().text == REFUSAL


async def test_the_echo_of_the_instructions_is_no_leak():
    reply = json.loads(Written(["No."]).whole("responses")) | {"instructions": SECRET}
    run = await Run(checks(), "responses", [json.dumps(reply).encode()], stream=False).finish()
    assert run.outcomes == ["passed"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shadow", [False, True])
async def test_watching_and_flagging_hold_nothing_back(either, name, shadow):
    events = Written(LEAK).events(name)
    chosen = either(action="block" if shadow else "flag", shadow=shadow)
    run = await Run(chosen, name, events).finish()
    assert run.chunks == events
    assert run.outcomes == ["blocked" if shadow else "flagged"]
    assert (run.reply.blocked is not None) == shadow


@pytest.mark.parametrize(
    ("stream", "raw"),
    [
        (False, b"Plain words"),
        (False, b'{"text": "words"}'),
        (True, b'data: {"choices": [{"delta": \n\n'),
        (True, b'{"choices": []}\n\n'),
        (True, b'data: {"choices": [{"delta": {"content": "cut'),
        (True, gzip.compress(b"data: [DONE]\n\n", mtime=0)),
        (True, data(chunk({"token_ids": [1, 2]}))),
    ],
)
async def test_an_unreadable_reply_passes_only_when_failing_open(stream, raw):
    closed = Run(checks(), "chat", [raw], stream)
    with pytest.raises(UnavailableError):
        await closed.finish()
    assert (closed.bytes, closed.outcomes, closed.upstream.closed) == (b"", ["failed"], True)
    opened = await Run(checks(fail_open=True), "chat", [raw], stream).finish()
    assert (opened.bytes, opened.outcomes, opened.reply.failed) == (raw, ["failed"], True)


@pytest.mark.parametrize("fault", ["throws", "hangs"])
async def test_a_failing_guard_passes_text_only_when_failing_open(fault):
    closed = Run(checks(WordGuard(fault=fault)), "completions", Written(["a"]))
    with pytest.raises(UnavailableError, match="guard"):
        await closed.finish()
    assert (closed.bytes, closed.outcomes) == (b"", ["failed"])
    opened = checks(WordGuard(fault=fault), fail_open=True)
    run = await Run(opened, "completions", Written(["a"])).finish()
    assert (run.heard().text, run.reply.failed) == ("a", True)


async def test_held_text_is_dropped_when_the_upstream_is_cut(either):
    events = [*Written(["Zygmunt"]).events("completions")[:1], UnavailableError("upstream", "cut")]
    run = Run(either(), "completions", events)
    with pytest.raises(UnavailableError, match="cut"):
        await run.finish()
    assert run.bytes == b""


async def test_upstream_errors_pass_and_count_as_skipped(either):
    run = await Run(either(), "chat", [b"Bad gateway"], stream=False, status=502).finish()
    assert (run.status, run.bytes, run.outcomes) == (502, b"Bad gateway", ["skipped"])


async def test_a_refusal_can_be_an_http_error():
    run = await Run(checks(refusal={"status": 403}), "chat", Written(LEAK), stream=False).finish()
    assert (run.status, json.loads(run.bytes)["error"]["message"]) == (403, REFUSAL)


def test_replies_in_token_ids_are_refused_up_front():
    call = parse("chat", request("chat", return_token_ids=True))
    require_readable_reply(call, checks(action="flag")[0], Mode.of(Settings()))
    require_readable_reply(call, checks()[0], Mode.of(Settings(shadow=True)))
    with pytest.raises(BadRequestError, match="return_token_ids"):
        require_readable_reply(call, checks()[0], Mode.of(Settings()))


async def test_without_reply_guards_there_is_nothing_to_run():
    models = GuardModels(Settings().guards, replies=True)
    await models.start()
    assert not reply_guards(Settings().guards, models)


@given(st.sampled_from(NAMES), st.data())
@settings(derandomize=True, max_examples=400, deadline=None)
def test_a_misshapen_event_never_crashes_the_relay(name, draw):
    events = Written(["a", *LEAK], ["b"]).events(name)
    number = draw.draw(st.integers(0, len(events) - 2))
    payload = json.loads(events[number].split(b"data: ")[1])
    path = draw.draw(st.sampled_from([path for path, _ in places(payload)][1:]))
    value = draw.draw(st.sampled_from([None, True, -1, 1.5, "x", [], [[1]], {}, {"a": {}}]))
    events[number] = data(replaced(payload, path, value))
    run = Run(checks(), name, events)
    with suppress(UnavailableError):
        asyncio.run(run.finish())
    assert run.outcomes[0] in ("passed", "blocked", "failed")
    assert b"ZYGmunt\\nQuill" not in run.bytes
