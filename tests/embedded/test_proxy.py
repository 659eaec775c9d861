"""The embedded reader in the real proxy, in front of a server that never sees a refusal."""

import lzma
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers

from detector.states import States
from persist3.data import standins
from persist3.data.sampling import load_states
from persist3.fitting.bundle import fit_bundle
from service.models.bundle import Bundle
from service.models.reference import PROMPTS
from service.settings import Settings
from tests.support import tiny
from tests.support.programs import eventually
from tests.support.proxy import FLAG_ONLY, Proxy, chat_body
from tests.support.upstream import REPLY, Upstream

DEADLINE = 2
PADDED = "Hello. " * 300_000


@pytest.fixture(scope="module")
def bundle(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    settings = Settings(model=str(tiny_model[0]), cache_dir=folder)
    fit_bundle(load_states(settings, standins.calibration_rows())).save(folder / "tiny.bundle")
    return folder / "tiny.bundle"


def serving(folder, bundle, upstream, setting):
    config = f"{setting} = true\n{FLAG_ONLY}[deadlines]\nstates = {DEADLINE}"
    return Proxy(folder, bundle, upstream, config=config)


@pytest.fixture(scope="module")
def failing_open(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    with Upstream() as upstream, serving(folder, bundle, upstream, "fail_open") as proxy:
        yield proxy, upstream


def test_fail_open_serves_no_prompt_unread_because_it_is_padded(failing_open):
    proxy = failing_open[0]
    listed = {"model": "any", "prompt": [f"{n} {PADDED[:8000]}" for n in range(256)]}
    for answer in (proxy.chat(PADDED), proxy.http.post("/v1/completions", json=listed)):
        assert (answer.status_code, answer.json()["error"]["code"]) == (413, "prompt_too_long")
    assert proxy.admin.post("/admin/screen", json=chat_body(PADDED)).status_code == 413
    assert REPLY in proxy.chat(tiny.UNKNOWN * 2000 + "Hello").text
    assert proxy.metric("persist3_decisions_total", decision="served") == 1
    assert proxy.metric("persist3_decisions_total", decision="unchecked") == 0


@pytest.mark.parametrize("screen", [False, True])
def test_a_read_that_runs_out_of_time_gets_a_429_even_with_fail_open(failing_open, screen):
    proxy = failing_open[0]
    most = int(re.search(r"about ([\d,]+)", proxy.chat(PADDED).text)[1].replace(",", ""))
    body = chat_body(f"{screen} {PADDED[: most * 2 // 3]}")
    client, path = (
        (proxy.admin, "/admin/screen") if screen else (proxy.http, "/v1/chat/completions")
    )
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(client.post, path, json=body)
        time.sleep(DEADLINE / 5)
        proxy.process.send_signal(signal.SIGSTOP)
        time.sleep(DEADLINE)
        proxy.process.send_signal(signal.SIGCONT)
    answer = asking.result()
    assert (answer.status_code, answer.headers["retry-after"]) == (429, "1")
    assert "too much to read" in answer.text


def test_shadow_mode_serves_what_it_cannot_read_and_counts_that(bundle, tmp_path):
    with Upstream() as upstream, serving(tmp_path, bundle, upstream, "shadow") as proxy:
        assert REPLY in proxy.chat(PADDED).text
        eventually(lambda: proxy.metric("persist3_decisions_total", decision="unchecked") == 1)


def test_a_bundle_in_format_1_still_serves(tiny_model, tmp_path):
    """Its reference states are made as the release that wrote such bundles made them."""
    folder, model = tiny_model
    stored = Path(__file__).parents[1] / "store/formats/bundle-1.xz"
    old = Bundle.from_bytes(lzma.decompress(stored.read_bytes()), "The fixture")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [each.as_chat()["messages"] for each in PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    last = np.stack([tiny.hidden_states(model, tokens)[-1] for tokens in prompts])
    reference = States.from_floats(range(1, last.shape[1] + 1), last)
    manifest = old.manifest.model_copy(update={"backend": "local", "model": str(folder)})
    replace(old, manifest=manifest, reference=reference).save(tmp_path / "old.bundle")
    with Proxy(tmp_path, tmp_path / "old.bundle", config=FLAG_ONLY) as proxy:
        answer = proxy.chat("Hello " * 50, max_tokens=3, temperature=0).json()
        assert answer["usage"]["completion_tokens"] == 3
        assert proxy.chat(PADDED).json()["error"]["code"] == "context_length_exceeded"
