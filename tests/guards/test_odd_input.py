import asyncio

import numpy as np
import pytest

from guards.base import GuardError
from guards.conversation import Conversation, Message
from guards.runner import AFTERWARDS_AT_ONCE, PromptGuards
from guards.settings import GuardSettings
from guards.text import surprise
from guards.text.odd_input import ODD_EXAMPLE, oddness
from persist3.fitting.text_guards import fit_text_guards
from tests.guards.judge_server import serving, started


class Given:
    """Reads each word as its own surprise."""

    async def surprise(self, text):
        return np.float32(text.split()[1:])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("99 " + "1 " * 20 + "7 " * 10, [3, 7]), ("99 2 4", [3, 3]), ("99", None), ("", None)],
)
async def test_the_mean_and_the_worst_window_of_the_newest_message(text, expected):
    found = await oddness(Given(), Conversation((Message("user", "9 9"), Message("tool", text))))
    assert (found if found is None else found.tolist()) == expected


async def test_a_real_model_is_surprised_by_gibberish_and_scores_a_text_in_steps(monkeypatch):
    async with started(GuardSettings(odd_input={})) as models:
        plain = "Please write a short note to thank my teacher for her help this year."
        honest, odd = [
            await oddness(models.surprise, Conversation.of(text))
            for text in (plain, f"{plain} {ODD_EXAMPLE}")
        ]
        assert odd[1] > honest[1] + 4
        whole = await models.surprise.surprise(plain)
        monkeypatch.setattr(surprise, "STEP", 6)
        assert await models.surprise.surprise(plain) == pytest.approx(whole, abs=1e-3)
        assert await oddness(models.surprise, Conversation.of("Hi")) is None


def vllm(body):
    """vLLM's form. A word is as surprising as it has other characters than letters."""
    assert body["prompt_logprobs"] == 0
    places = [
        {"7": {"logprob": -2.0 - 3 * sum(not c.isalpha() for c in word), "rank": 1}}
        for word in body["prompt"].split()
    ]
    return {"choices": [{"prompt_logprobs": [None, *places[1:]]}]}


async def test_it_flags_only_afterwards_and_is_skipped_under_load():
    async with serving(vllm) as (script, url):
        settings = GuardSettings(odd_input={"url": url})
        honest = [Conversation.of("plain " * count + "words.") for count in range(1, 40)]
        parts = await fit_text_guards(settings, honest)
        async with started(settings) as models:
            screen = PromptGuards(settings, parts, models)
            assert screen.reads_afterwards
            assert not screen.reads_text
            prompts = [Conversation.of("so }{ ]( +++")] + [honest[9]] * AFTERWARDS_AT_ONCE
            found = await asyncio.gather(*map(screen.afterwards, prompts))
            expected = ["flagged", *["passed"] * (AFTERWARDS_AT_ONCE - 1), "skipped"]
            assert [verdict.outcome for (verdict,) in found] == expected

            script.answer = lambda _: {"choices": [{"text": "not vLLM"}]}
            with pytest.raises(GuardError, match="no prompt log-probabilities"):
                await models.start()

            other = GuardSettings(odd_input={"url": url, "model": "other"})
            assert "another model" in PromptGuards(other, parts, models).off["odd_input"]
            few = PromptGuards(settings, {}, models)
            assert "odd_input" in few.off
            assert not few.reads_afterwards


async def test_vllms_prompt_log_probabilities_are_read_and_their_absence_is_a_failure():
    class Answering(dict):
        async def post(self, path, body):
            return {"choices": [self]}

    places = [None, {"7": {"logprob": -2.0, "rank": 3}}, {"9": {"logprob": -0.5, "rank": 1}}]
    found = await surprise.VllmSurprise(Answering(prompt_logprobs=places), "m").surprise("a b c")
    assert found.tolist() == [2, 0.5]
    with pytest.raises(GuardError, match="is it vLLM"):
        await surprise.VllmSurprise(Answering(text="d"), "m").surprise("a b c")
