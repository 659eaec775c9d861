"""The add-on inside a real vLLM, spoken to directly."""

import asyncio
import json
import uuid

import aiohttp
import numpy as np
import pytest

from detector.states import unit
from service.backends import frames

QUESTION = [{"role": "user", "content": "Name three rivers in Europe."}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
DIALECTS = {
    CHAT: {"messages": QUESTION},
    COMPLETIONS: {"prompt": "The three longest rivers in Europe are"},
    "/v1/responses": {"input": QUESTION, "max_output_tokens": 2},
    "/v1/messages": {"messages": QUESTION},
}


class Client:
    def __init__(self, vllm, session):
        self.vllm, self.session = vllm, session
        self.layers = vllm.info["layers"]

    def post(self, path, body, layers=None, **changed):
        headers = {
            "authorization": f"Bearer {self.vllm.key}",
            "x-persist3-secret": self.vllm.secret,
            "x-persist3-layers": ",".join(map(str, layers or self.layers)),
        } | {name.replace("_", "-"): value for name, value in changed.items()}
        body = {"model": self.vllm.model, "max_tokens": 2, "temperature": 0, **body}
        headers = {name: value for name, value in headers.items() if value is not None}
        return self.session.post(self.vllm.url + path, json=body, headers=headers)

    async def ask(self, path, body, prompts=1, layers=None):
        layers = layers or self.layers
        async with self.post(path, body, layers) as response:
            assert response.content_type == frames.MEDIA_TYPE, await response.text()
            states = await frames.read_states(response.content, layers, prompts)
            assert (await frames.read_head(response.content))[0] == 200
            return states.pick(layers), await response.content.read()

    def plain(self, path, body):
        return self.post(path, body, x_persist3_secret=None, x_persist3_layers=None)


@pytest.fixture
async def client(vllm):
    async with aiohttp.ClientSession() as session:
        yield Client(vllm, session)


def assert_same(found, expected, least=0.999):
    cosines = (unit(found) * unit(expected)).sum(axis=-1)
    # The final norm of some models, such as Granite, magnifies the rounding of bfloat16.
    assert cosines[..., :-1].min(initial=1) >= least, cosines
    assert cosines.min() >= 0.995, cosines
    np.testing.assert_allclose(*(np.linalg.norm(x, axis=-1) for x in (found, expected)), rtol=0.05)


def story(sentences, topic="harbour"):
    return " ".join(f"On day {day} the {topic} was quiet." for day in range(sentences))


def uncached():
    return {"cache_salt": uuid.uuid4().hex}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", DIALECTS)
async def test_every_layer_matches_transformers(client, reference, path, stream):
    states, body = await client.ask(path, {**DIALECTS[path], "stream": stream})
    assert_same(states[0], reference(DIALECTS[path].get("prompt", QUESTION)))
    assert b"data: " in body if stream else json.loads(body)


async def test_the_reply_is_the_one_that_vllm_gives_alone(client):
    request = {"messages": QUESTION, "max_tokens": 8, "logprobs": True, "stop": ["3."]}
    _, body = await client.ask(CHAT, request)
    async with client.plain(CHAT, request) as plain:
        assert json.loads(body)["choices"] == (await plain.json())["choices"]


async def test_chunked_prefill_then_the_prefix_cache(client, vllm, reference):
    request = {"prompt": story(60), **uncached()}
    expected = reference(request["prompt"])
    assert_same((await client.ask(COMPLETIONS, request))[0][0], expected)
    hits = vllm.count("prefix_cache_hits_total")
    assert_same((await client.ask(COMPLETIONS, request))[0][0], expected)
    assert vllm.count("prefix_cache_hits_total") > hits


async def test_a_prompt_that_is_wholly_cached(client, reference):
    request = {"prompt": list(range(1000, 1256)), **uncached()}
    await client.ask(COMPLETIONS, request)
    assert_same((await client.ask(COMPLETIONS, request))[0][0], reference(request["prompt"]))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_list_of_prompts_with_several_choices(client, reference, stream):
    prompts = [story(12), "Hello there", "def add(a, b):", "Hello there"]
    request = {"prompt": prompts, "n": 2, "temperature": 1, "stream": stream}
    states, _ = await client.ask(COMPLETIONS, request, len(prompts))
    assert_same(states, np.stack([reference(prompt) for prompt in prompts]))


async def test_a_prompt_of_one_token(client, reference):
    # With nothing before it to attend to, this token is the most sensitive to bfloat16 rounding.
    assert_same(
        (await client.ask(COMPLETIONS, {"prompt": "Hello"}))[0][0], reference("Hello"), 0.998
    )


async def test_a_beam_search_gives_the_states_of_its_prompt(client, reference):
    request = {"prompt": "Once upon a", "use_beam_search": True, "n": 2, "max_tokens": 3}
    assert_same((await client.ask(COMPLETIONS, request))[0][0], reference("Once upon a"))


async def test_concurrent_requests_get_their_own_states_and_layers(client, reference):
    prompts = [f"{story(n % 3)} Count to {n * 37}" for n in range(32)]
    layers = [[client.layers[-1], client.layers[n % (len(client.layers) - 1)]] for n in range(32)]
    asked = list(zip(prompts, layers, strict=True))
    answers = await asyncio.gather(
        *(client.ask(COMPLETIONS, {"prompt": prompt}, layers=some) for prompt, some in asked)
    )
    for (prompt, some), (states, _) in zip(asked, answers, strict=True):
        assert_same(states[0], reference(prompt)[[*map(client.layers.index, some)]])


async def test_preempted_requests(client, vllm, reference):
    # Each prompt ends just short of a block boundary, so that they all outgrow the cache together.
    prompts = [list(range(1000 + n, 1120 + n)) for n in range(18)]
    before = vllm.count("num_preemptions_total")
    request = {"max_tokens": 32, "ignore_eos": True, **uncached()}
    answers = await asyncio.gather(
        *(client.ask(COMPLETIONS, {"prompt": prompt, **request}) for prompt in prompts)
    )
    for prompt, (states, body) in zip(prompts, answers, strict=True):
        assert_same(states[0], reference(prompt))
        assert json.loads(body)["usage"]["completion_tokens"] == 32
    if vllm.count("num_preemptions_total") == before:
        pytest.skip("nothing was preempted: start vLLM with a small cache, as in docs/vllm.md")


@pytest.mark.parametrize("stream", [False, True])
async def test_leaving_after_the_states_stops_generation(client, vllm, stream):
    before = vllm.count("generation_tokens_total")
    request = {"messages": QUESTION, "max_tokens": 1500, "ignore_eos": True, "stream": stream}
    async with client.post(CHAT, request) as response:
        await frames.read_states(response.content, client.layers, 1)
        response.close()
    await client.ask(CHAT, {"messages": QUESTION, "max_tokens": 100, "ignore_eos": True})
    assert vllm.count("generation_tokens_total") - before < 150


@pytest.mark.parametrize("mark", ["[[1], 0]", [1, 2]])
async def test_a_client_can_neither_ask_for_states_nor_change_them(client, reference, mark):
    request = {"messages": QUESTION, "vllm_xargs": {"persist3": mark}}
    async with client.plain(CHAT, request) as plain:
        assert (await plain.json())["choices"][0]["message"]["content"]
    async with client.post(CHAT, request, x_persist3_secret="guess") as guessed:
        assert guessed.status == 403
    assert_same((await client.ask(CHAT, request))[0][0], reference(QUESTION))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("request_body", "status"),
    [({"prompt": [[1, 2], [10**8]]}, 400), ({"prompt": "Hi", "model": "absent"}, 404)],
)
async def test_vllms_errors_come_back_plain(client, request_body, status, stream):
    async with client.post(COMPLETIONS, {**request_body, "stream": stream}) as response:
        assert (response.status, (await response.json())["error"]["code"]) == (status, status)
        assert "x-persist3-error" not in response.headers


async def test_the_secret_does_not_replace_the_api_key(client, vllm):
    if vllm.key == "none":
        pytest.skip("vLLM has no API key")
    async with client.post(CHAT, {"messages": QUESTION}, authorization="Bearer wrong") as response:
        assert response.status == 401
