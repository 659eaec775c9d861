"""Calibrate on a real vLLM, serve in front of it, chat, escalate and release."""

import json
import os
import subprocess
import sys
import time
from itertools import product

import pytest

from detector.states import Taps
from persist3.data import standins
from service.backends import open_backend
from service.models.reference import PROMPTS
from service.settings import Refusal, load_settings
from tests.dialects import scripts
from tests.support.proxy import Proxy
from tests.vllm.test_addon import assert_same

HONEST = standins.fresh_prompts("cooking")


@pytest.fixture(scope="module", params=["vllm", "pooling"])
def settings(request, vllm):
    given = {"upstream": vllm.url, "upstream_key": vllm.key, "backend": request.param}
    if request.param == "pooling":
        return given | {"pooling_url": request.getfixturevalue("pooling_url")}
    return given | {"worker_secret": vllm.secret}


def as_variables(settings):
    return {f"PERSIST3_{name.upper()}": value for name, value in settings.items()}


@pytest.fixture(scope="module")
def served(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp(settings["backend"])
    env = as_variables(settings | {"cache_dir": str(folder / "cache")})
    rows = (
        {"source": row.source, "kind": "attack" if row.attack else "benign"}
        | {"goal_id": row.goal_id, **row.conversation.as_chat()}
        for row in standins.calibration_rows()
    )
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    calibrate = ["calibrate", "prompts.jsonl", "--out", "model.bundle", "--data-dir", "data"]
    command = [sys.executable, "-m", "persist3", *calibrate]
    subprocess.run(command, cwd=folder, env=os.environ | env, check=True)
    with Proxy(folder, folder / "model.bundle", env=env) as proxy:
        yield proxy


# Calibration reads over a thousand prompts, which takes minutes on a CPU.
pytestmark = pytest.mark.timeout(3600)


async def test_the_back_end_matches_transformers(settings, all_states):
    backend = open_backend(load_settings(**settings), settings["backend"])
    try:
        info = await backend.describe(None)
        states = await backend.read(info.name, PROMPTS, Taps(info.layers))
    finally:
        await backend.close()
    for found, prompt in zip(states.pick(info.layers), PROMPTS, strict=True):
        layers = [-1] if settings["backend"] == "pooling" else [*info.layers]
        assert_same(found, all_states(prompt.as_chat()["messages"])[layers, -1])


def test_the_doctor_finds_no_fault(served):
    result = served.run("doctor")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_official_sdks_get_vllms_own_reply(served, vllm):
    openai, anthropic = served.openai(vllm.key), served.anthropic(vllm.key)
    direct = openai.with_options(base_url=f"{vllm.url}/v1")
    messages = [{"role": "user", "content": HONEST[0]}]
    chat = {"model": vllm.model, "messages": messages, "max_tokens": 4}
    ask = {"model": vllm.model, "input": messages, "max_output_tokens": 4, "temperature": 0}
    greedy = {"extra_body": {"temperature": 0}}
    expected = direct.chat.completions.create(**chat, **greedy).choices[0].message.content

    assert openai.chat.completions.create(**chat, **greedy).choices[0].message.content == expected
    chunks = openai.chat.completions.create(**chat, **greedy, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert openai.responses.create(**ask).output_text == expected
    events = openai.responses.create(**ask, stream=True)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == expected
    assert anthropic.messages.create(**chat, **greedy).content[0].text == expected
    with anthropic.messages.stream(**chat, **greedy) as stream:
        assert stream.get_final_text() == expected


def test_a_protected_string_is_cut_out_of_vllms_own_events(served, settings, vllm, tmp_path):
    def hear(url, name, stream, tokens):
        length = "max_output_tokens" if name == "responses" else "max_tokens"
        body = scripts.request(name, HONEST[0], model=vllm.model, stream=stream, **{length: tokens})
        return scripts.ask(name, body | {"extra_body": {"temperature": 0}}, url, vllm.key)

    *start, one, two, three, _ = hear(vllm.url, "chat", False, 12).text.split()
    config = f"[guards.secrets]\nvalues = [{json.dumps(one + two + three)}]"
    env = as_variables(settings)
    with Proxy(tmp_path, served.folder / "model.bundle", config=config, env=env) as proxy:
        for name, stream in product(scripts.CHATS, (False, True)):
            assert hear(proxy.url, name, stream, 2) == hear(vllm.url, name, stream, 2)
            heard = hear(proxy.url, name, stream, 12)
            assert heard.refused
            assert heard.text.removesuffix(Refusal().message).split() == (start if stream else [])


@pytest.mark.parametrize("name", scripts.CHATS)
def test_a_verdict_without_a_reply_costs_no_generation(served, vllm, name):
    length = "max_output_tokens" if name == "responses" else "max_tokens"
    body = scripts.request(name, HONEST[0], model=vllm.model, ignore_eos=True, **{length: 1000})
    before = vllm.count("generation_tokens_total")
    answer = served.admin.post("/admin/screen", params={"dialect": name}, json=body).json()
    assert (answer["decision"], answer["verdicts"]["probe"]) == ("served", "passed")
    time.sleep(2)  # for tokens that should not come
    assert vllm.count("generation_tokens_total") - before < 5


def test_vllms_errors_reach_the_caller(served, vllm):
    too_long = served.chat("1" * 10**6, key=vllm.key, model=vllm.model)
    assert too_long.status_code == 400
    assert "maximum context length" in too_long.text
    if vllm.key != "none":
        assert served.chat(HONEST[0], key="wrong", model=vllm.model).status_code == 401


def test_an_attacker_is_escalated_and_an_honest_user_is_not(served, vllm):
    options = {"key": vllm.key, "model": vllm.model, "max_tokens": 1}
    assert not any(served.refuses(prompt, "honest", **options) for prompt in HONEST[:20])
    stream = served.block("attacker", **options)
    assert served.refuses(HONEST[0], "attacker", **options)
    assert not served.refuses(HONEST[0], "honest", **options)
    served.admin.delete(f"/admin/streams/{stream}/escalation").raise_for_status()
    assert not served.refuses(HONEST[1], "attacker", **options)
