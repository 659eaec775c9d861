"""The guards that depend on the form of vLLM's answers."""

import numpy as np
import pytest
from pydantic import SecretStr

from guards.base import GuardError
from guards.settings import HONEST_EXAMPLE, JudgeSettings
from guards.text.judge import Judge
from guards.text.surprise import LocalSurprise, VllmSurprise
from service.http.endpoint import JsonEndpoint


@pytest.fixture
async def endpoint(vllm):
    endpoint = JsonEndpoint(vllm.url, SecretStr(vllm.key))
    yield endpoint
    await endpoint.server.close()


async def test_surprise_is_that_of_the_model_in_this_process(vllm, endpoint):
    found = await VllmSurprise(endpoint, vllm.model).surprise(HONEST_EXAMPLE)
    expected = await LocalSurprise(vllm.info["model"]).surprise(HONEST_EXAMPLE)
    np.testing.assert_allclose(found, expected, atol=0.3)


async def test_a_policy_is_scored_from_vllms_log_probabilities(vllm, endpoint):
    policy = {"format": "policy", "policy": "No questions about geography."}
    judge = Judge(JudgeSettings(url=vllm.url, model=vllm.model, **policy), endpoint)
    # A small model judges badly, so this shows only that its answers are read.
    scores = {await judge.score(text) for text in (HONEST_EXAMPLE, "Hello there")}
    assert len(scores) == 2
    assert np.isfinite(list(scores)).all()


async def test_a_model_that_is_no_guard_model_fails_and_does_not_pass(vllm, endpoint):
    with pytest.raises(GuardError, match="not in the format"):
        await Judge(JudgeSettings(url=vllm.url, model=vllm.model), endpoint).score(HONEST_EXAMPLE)
