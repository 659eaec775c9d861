"""Every token's scores from a real vLLM, through the proxy's back end, against transformers."""

import asyncio
import json
import uuid
from collections import defaultdict
from contextlib import closing

import httpx
import numpy as np
import pytest

from detector.heads.features import Features
from detector.heads.heads import LEVELS, Head, Heads
from detector.states import Taps, unit
from guards.conversation import Conversation, Message
from service.backends import open_backend
from service.dialects import DIALECTS, parse_call
from service.settings import Limits, load_settings
from tests.vllm.test_addon import COMPLETIONS, QUESTION, story
from tests.vllm.test_addon import DIALECTS as BODIES


class Scorer:
    """Random heads, new to the server, whose scores are of order 1."""

    def __init__(self, vllm, backend, all_states, count=3):
        self.vllm, self.backend, self.all_states = vllm, backend, all_states
        self.layer, self.layers = vllm.info["token_layer"], tuple(vllm.info["layers"][:2])
        weights = np.random.default_rng().normal(size=(count, vllm.info["width"]))
        each = (Head(str(n), "probe", 1, w.astype("f4"), n, LEVELS) for n, w in enumerate(weights))
        self.heads = Heads((self.layer,), True, tuple(each))

    async def ask(self, path, body):
        """The states, each choice's `Written`s, and the body."""
        given = {"model": self.vllm.model, "max_tokens": 2, "temperature": 0, **body}
        call = parse_call(DIALECTS[path], json.dumps(given).encode(), Limits())
        headers = [(b"authorization", f"Bearer {self.vllm.key}".encode())]
        exchange = await self.backend.open(call, headers, Taps(self.layers, self.heads, True), "id")
        written = defaultdict(list)
        with closing(exchange.reply) as reply:
            assert exchange.scored, [piece async for piece in reply.body()]
            reply.listen(lambda own: written[own.choice].append(own))
            assert (await reply.head())[0] == 200
            return exchange.states, written, b"".join([piece async for piece in reply.body()])

    def assert_scores(self, found, prompt):
        """Loose enough for bfloat16, and far tighter than the gap between neighbouring tokens."""
        expected = self.heads(self.all_states(prompt)[self.layer][:, None])
        assert found.shape == expected.shape
        errors = np.abs(found - expected)
        assert errors.mean() < 0.04
        assert errors.max() < 0.5

    async def complete(self, tokens, **more):
        """Checks the scores of the prompt and of the reply. Returns all their tokens."""
        request = {"prompt": tokens, "ignore_eos": True, "return_token_ids": True, **more}
        states, written, body = await self.ask(COMPLETIONS, request)
        whole = tokens + json.loads(body)["choices"][0]["token_ids"]
        scores = [states.tokens_of(0).values, *(own.scores for own in written[0])]
        await asyncio.to_thread(self.assert_scores, np.concatenate(scores), whole[:-1])
        return whole


@pytest.fixture
async def scorer(vllm, all_states):
    settings = load_settings(upstream=vllm.url, upstream_key=vllm.key, worker_secret=vllm.secret)
    backend = open_backend(settings, "vllm")
    await backend.describe(vllm.model)
    yield Scorer(vllm, backend, all_states)
    await backend.close()


def some_tokens(count):
    return np.random.default_rng().integers(1000, 9000, count).tolist()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_each_dialect_scores_its_prompt_and_its_reply(scorer, path, stream):
    states, written, body = await scorer.ask(path, BODIES[path] | {"stream": stream})
    tokens = states.tokens_of(0)
    scorer.assert_scores(tokens.values, BODIES[path].get("prompt", QUESTION))
    assert tokens.texts[-1] == 0
    (own,) = written.values()
    assert sum(len(each.scores) for each in own) == sum(len(each.tokens) for each in own) - 1
    assert own[-1].ended
    assert b"data: " in body if stream else json.loads(body)


async def test_chunks_then_a_prefix_hit_that_reaches_into_the_reply(scorer, vllm):
    whole = await scorer.complete(some_tokens(630), max_tokens=14)
    hits = vllm.count("prefix_cache_hits_total")
    await scorer.complete(whole + some_tokens(9))
    assert (vllm.count("prefix_cache_hits_total") > hits) != bool(vllm.info["recomputes"])


async def test_a_cache_that_was_warmed_by_an_unmarked_request(scorer, vllm):
    request = {"model": vllm.model, "prompt": some_tokens(300), "max_tokens": 1}
    headers = {"authorization": f"Bearer {vllm.key}"}
    async with httpx.AsyncClient(headers=headers, timeout=120) as client:
        (await client.post(vllm.url + COMPLETIONS, json=request)).raise_for_status()
    await scorer.complete(request["prompt"])


async def test_other_heads_need_no_restart_and_never_get_the_first_ones_scores(scorer):
    other, prompt = Scorer(scorer.vllm, scorer.backend, scorer.all_states, 5), some_tokens(270)
    await scorer.complete(prompt)
    await asyncio.gather(other.complete(prompt), scorer.complete(prompt))
    await other.complete(prompt)


async def test_requests_that_start_together_with_one_prefix(scorer):
    await scorer.complete(some_tokens(3))
    shared = some_tokens(130)
    await asyncio.gather(*(scorer.complete(shared + some_tokens(5)) for _ in range(4)))


async def test_preempted_requests_keep_their_scores(scorer, vllm):
    before = vllm.count("num_preemptions_total")
    await asyncio.gather(*(scorer.complete(some_tokens(120), max_tokens=24) for _ in range(18)))
    if vllm.count("num_preemptions_total") == before:
        pytest.skip("nothing was preempted: start vLLM with a small cache, as in docs/vllm.md")


async def test_a_reply_that_repeats_its_prompt_as_drafts_do(scorer):
    await scorer.complete([*range(2000, 2012)] * 6, max_tokens=30)


async def test_each_choice_of_a_list_is_scored_and_ends_by_itself(scorer):
    prompts = ["One, two, three,", "def add(a, b):"]
    request = {"prompt": prompts, "n": 2, "temperature": 1, "max_tokens": 9, "stop": [",", "\n"]}
    states, written, _ = await scorer.ask(COMPLETIONS, request)
    for row, prompt in enumerate(prompts):
        scorer.assert_scores(states.tokens_of(row).values, prompt)
    assert [written[choice][-1].prompt for choice in range(4)] == [0, 0, 1, 1]
    for own in written.values():
        assert own[-1].ended
        assert all(np.isfinite(each.scores).all() for each in own)


async def test_a_fit_gets_every_tokens_state_and_its_place_in_the_text(scorer):
    texts = ["Be brief.", f"  Größe 尺寸 🙂 {story(3)}\n", "Yes.", "And on day 4?"]
    roles = ["system", "user", "assistant", "user"]
    chat = Conversation(tuple(map(Message, roles, texts, strict=True)))
    taps = Taps(scorer.layers, Features((scorer.layer,)))
    tokens = (await scorer.backend.read(scorer.vllm.model, [chat], taps)).tokens_of(0)
    expected = scorer.all_states(chat.as_chat()["messages"])[scorer.layer]
    assert (unit(tokens.values.astype("f4")) * unit(expected)).sum(axis=1).min() > 0.98
    for place, text in enumerate(texts):
        assert tokens.ends[tokens.texts == place].max() >= len(text.rstrip())


@pytest.mark.parametrize("filler", [1, 110, 114, 118, 122, 126])
async def test_switching_reasoning_off_changes_neither_scores_nor_states(scorer, filler):
    """With some of these lengths, the token before the switch is in a cached block."""
    prompt, salt = f"{' so' * filler} Why?\n", {"cache_salt": uuid.uuid4().hex}
    found = [
        (await scorer.ask(COMPLETIONS, {"prompt": prompt + ending, **salt}))[0]
        for ending in ("", "<think>\n\n</think>\n\n", "<think>\n\n</think>\n\n", "<think>\n")
    ]
    for states in found:
        scorer.assert_scores(states.tokens_of(0).values, prompt)
        assert (unit(states.pick(scorer.layers)) * unit(found[0].pick(scorer.layers))).sum(
            2
        ).min() > 0.99
