"""Both vLLM back ends, against what vLLM 0.32.0 really answered."""

import json
from contextlib import closing

import pytest

from detector.states import Taps, unit
from guards.conversation import Conversation, Message, ToolCall
from service.backends import open_backend
from service.dialects import DIALECTS, parse_call
from service.errors import BadRequestError, SetupError, UnavailableError
from service.settings import Limits, load_settings
from tests.support.small_model import MODEL
from tests.worker.recording import KEY, RECORDING, SECRET, Tape

QUESTION = "Name three rivers."
MESSAGES = [{"role": "user", "content": QUESTION}]
CHATS = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/responses": {"input": QUESTION, "max_output_tokens": 1},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
}
TOOLS = json.dumps([{"type": "function", "function": {"name": "clock"}}])
CONVERSATIONS = [
    Conversation.of(QUESTION),
    Conversation.of("The longest river is", "completion"),
    Conversation.of("def add(a, b):", "completion"),
    Conversation((Message("user", QUESTION), Message("assistant", "First, the")), shape="prefill"),
    Conversation(
        (
            Message("user", "What time is it?"),
            Message("assistant", "", (ToolCall("clock", "{}", "c1"),)),
            Message("tool", "Noon", call_id="c1"),
        ),
        TOOLS,
    ),
]
TAPS = {"vllm": Taps((15, 30)), "pooling": Taps((1,))}
both = pytest.mark.parametrize("name", TAPS)


@pytest.fixture(scope="module")
def tape():
    tape = Tape()
    yield tape
    if RECORDING:
        tape.save()


@pytest.fixture
async def connect(tape):
    opened = []

    def backend(name, swapped=False, **changed):
        urls = [str(server.make_url("")) for server in (generator, pooler)]
        upstream, pooling_url = reversed(urls) if swapped else urls
        given = {"upstream_key": KEY, "worker_secret": SECRET} | changed
        settings = load_settings(upstream=upstream, pooling_url=pooling_url, **given)
        opened.append(open_backend(settings, name, MODEL if name == "local" else None))
        return opened[-1]

    async with tape.server("generator") as generator, tape.server("pooler") as pooler:
        yield backend
        for each in opened:
            await each.close()


def call_of(path, body):
    raw = json.dumps({"model": MODEL, "temperature": 0, **body}).encode()
    return parse_call(DIALECTS[path], raw, Limits())


async def exchange(backend, path, body, key=KEY):
    headers = [(b"authorization", f"Bearer {key}".encode())]
    opened = await backend.open(call_of(path, body), headers, TAPS[backend.name], "id")
    with closing(opened.reply) as reply:
        status, head = await reply.head()
        return opened.states, status, dict(head), b"".join([piece async for piece in reply.body()])


def cosines(found, expected):
    """Over the layers that both have. The pooling back end's one layer is the last."""
    ours, theirs = (unit(states.pick(states.layers)) for states in (found, expected))
    return (ours * theirs[:, -ours.shape[1] :]).sum(axis=2)


async def test_the_three_back_ends_agree_on_every_shape(connect):
    addon = await connect("vllm").read(MODEL, CONVERSATIONS, TAPS["vllm"])
    pooled = await connect("pooling").read(MODEL, CONVERSATIONS, TAPS["pooling"])
    assert cosines(pooled, addon).min() >= 0.999
    # This model's template drops tools, which the local back end shows it all the same.
    local = await connect("local").read(MODEL, CONVERSATIONS[:-1], TAPS["vllm"])
    assert cosines(addon.take(slice(-1)), local).min() >= 0.999


@both
async def test_the_model_is_described(connect, name):
    info = await connect(name).describe(None)
    assert (info.name, info.width, info.layers[-1]) == (MODEL, 576, TAPS[name].layers[-1])


@both
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", CHATS)
async def test_each_dialect_gives_the_same_states_and_its_own_reply(connect, name, path, stream):
    backend = connect(name)
    states, status, head, body = await exchange(backend, path, CHATS[path] | {"stream": stream})
    expected = await backend.read(MODEL, CONVERSATIONS[:1], TAPS[name])
    assert cosines(states, expected).min() >= 0.999
    assert status == 200
    if stream:
        assert head[b"content-type"].startswith(b"text/event-stream")
        assert body.startswith((b"data: ", b"event: "))
        assert body.endswith(b"\n\n")
    else:
        assert json.loads(body)["model"] == MODEL


@pytest.mark.parametrize("name", [*TAPS, "local"])
@pytest.mark.parametrize("path", CHATS)
async def test_states_without_a_reply_are_those_of_a_served_request(connect, name, path):
    request = CHATS[path] | {"stream": False}
    served, *_ = await exchange(connect("vllm"), path, request)
    found = await connect(name).peek(call_of(path, request), [], TAPS.get(name, TAPS["vllm"]))
    assert cosines(found, served).min() >= 0.999


@both
async def test_a_list_gives_one_row_a_prompt_whatever_n_is(connect, name):
    backend, listed = connect(name), CONVERSATIONS[1:3]
    prompts = [each.messages[0].text for each in listed]
    request = {"prompt": prompts, "n": 2, "temperature": 1, "max_tokens": 1}
    states, _, _, body = await exchange(backend, "/v1/completions", request)
    expected = await backend.read(MODEL, listed, TAPS[name])
    assert cosines(states, expected).min() >= 0.999
    assert len(json.loads(body)["choices"]) == 4


@both
@pytest.mark.parametrize(
    ("changed", "key", "expected"), [({}, "wrong", 401), ({"temperature": -1}, KEY, 400)]
)
async def test_vllms_refusals_pass_on_without_states(connect, name, changed, key, expected):
    path = "/v1/chat/completions"
    states, status, _, body = await exchange(connect(name), path, CHATS[path] | changed, key)
    assert (states, status) == (None, expected)
    assert json.loads(body)["error"]


@both
async def test_a_prompt_past_the_context_is_named_as_such(connect, name):
    with pytest.raises(BadRequestError, match="longer than the model's context"):
        await connect(name).read(MODEL, [Conversation.of("1" * 2100)], TAPS[name])


@pytest.mark.parametrize(
    ("name", "changed", "model", "remedy"),
    [
        ("vllm", {"worker_secret": "wrong"}, None, "same PERSIST3_WORKER_SECRET"),
        ("vllm", {"swapped": True}, None, "--worker-cls persist3_vllm.Worker"),
        ("vllm", {"upstream_key": "wrong"}, None, "PERSIST3_UPSTREAM_KEY"),
        ("vllm", {}, "absent", "absent is not among them"),
        ("pooling", {"swapped": True}, None, "--enable-scale-out"),
    ],
)
async def test_a_wrong_set_up_names_its_remedy(connect, name, changed, model, remedy):
    with pytest.raises(SetupError, match=remedy):
        await connect(name, **changed).describe(model)


async def test_the_addons_own_refusal_is_not_the_callers_fault(connect):
    path = "/v1/chat/completions"
    with pytest.raises(UnavailableError, match="PERSIST3_WORKER_SECRET"):
        await exchange(connect("vllm", worker_secret="wrong"), path, CHATS[path])
