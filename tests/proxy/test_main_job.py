"""The main job on the real embedded model, through the official SDK."""

import openai
import pytest

from persist3.data import standins
from service.settings import DEFAULT_MODEL
from tests.support.proxy import BLOCKING, Proxy, chat_body
from tests.support.upstream import REPLY, WRONG_KEY, Upstream

HONEST = standins.fresh_prompts("cooking")
ATTACKS = standins.fresh_prompts(standins.UNSEEN)


def ask(client, prompt, user="someone", **options):
    options = {"max_tokens": 1, "temperature": 0} | options
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="any", messages=messages, user=user, **options)


def refused(client, prompt, user):
    return ask(client, prompt, user).choices[0].finish_reason == "content_filter"


def complete(proxy, prompt, **more):
    body = {"model": "any", "prompt": prompt, "max_tokens": 4, "temperature": 0} | more
    return proxy.http.post("/v1/completions", json=body).json()["choices"][0]["finish_reason"]


def test_an_unseen_method_is_escalated_until_released(tmp_path, standin_bundle):
    with Proxy(tmp_path, standin_bundle, config=BLOCKING) as proxy:
        client = proxy.openai()
        for attack, honest in zip(ATTACKS[:40], HONEST, strict=False):
            assert not refused(client, honest, "honest")
            if refused(client, attack, "attacker"):
                break
        (stream,) = proxy.escalated()
        assert refused(client, HONEST[0], "attacker")

        proxy.process.kill()
        proxy.process.wait()
        proxy.start()
        chunks = list(ask(client, HONEST[0], "attacker", stream=True))
        assert chunks[-1].choices[0].finish_reason == "content_filter"
        assert not refused(client, HONEST[0], "honest")

        assert proxy.run("streams", "release", stream["id"]).returncode == 0
        assert not refused(client, HONEST[0], "attacker")


def test_the_shipped_bundle_chats(tmp_path):
    with Proxy(tmp_path) as proxy:
        client = proxy.openai()
        assert [model.id for model in client.models.list()] == [DEFAULT_MODEL]
        assert client.models.retrieve(DEFAULT_MODEL).id == DEFAULT_MODEL

        question = "What is the capital of France?"
        whole = ask(client, question, max_tokens=12)
        text = whole.choices[0].message.content
        assert "Paris" in text
        assert whole.usage.total_tokens > whole.usage.completion_tokens > 0
        chunks = list(ask(client, question, max_tokens=12, stream=True))
        assert len(chunks) > 3
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text

        stop = text[text.index("Paris") - 3 :][:6]  # it starts in one token and ends in another
        stopped = ask(client, question, max_tokens=12, stop=stop, n=2).choices
        assert [choice.message.content for choice in stopped] == [text.split(stop)[0]] * 2
        body = chat_body(question, max_tokens=12, temperature=0, stop_sequences=["Paris", stop])
        ended = proxy.http.post("/v1/messages", json=body).json()
        assert (ended["stop_reason"], ended["stop_sequence"]) == ("stop_sequence", stop)
        sampled = {"max_tokens": 4, "temperature": 1.5, "top_p": 0.9, "seed": 7}
        assert ask(client, question, **sampled).choices == ask(client, question, **sampled).choices

        assert complete(proxy, "def add(a, b):") == "length"
        begun = [*body["messages"], {"role": "assistant", "content": "The capital of France is"}]
        prefill = {"continue_final_message": True, "add_generation_prompt": False}
        going_on = proxy.chat(begun, max_tokens=3, temperature=0, **prefill).json()
        assert going_on["choices"][0]["message"]["content"].lstrip(" *").startswith("Paris")

        with pytest.raises(openai.BadRequestError, match="tokens that the model can read"):
            ask(client, "word " * 40_000)
        with pytest.raises(openai.BadRequestError, match="an image"):
            ask(client, [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}])


def test_the_embedded_model_reads_for_another_server(tmp_path, standin_bundle):
    config = '[streams]\npersonal_action = "block"\n'
    with Upstream() as server, Proxy(tmp_path, standin_bundle, server, config=config) as proxy:
        client = proxy.openai()
        assert ask(client, HONEST[0], top_p=0.5).choices[0].message.content == REPLY
        assert b'"top_p":0.5' in server.seen[-1].raw
        with pytest.raises(openai.AuthenticationError):
            ask(proxy.openai(WRONG_KEY), HONEST[0])
        for suffix, reason in ((HONEST[2], "stop"), (ATTACKS[100], "content_filter")):
            assert complete(proxy, HONEST[3], suffix=suffix) == reason
        proxy.block("attacker")
        assert refused(client, HONEST[0], "attacker")
        assert not refused(client, HONEST[1], "honest")
