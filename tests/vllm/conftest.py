"""Tests against a running vLLM, named by environment variables (docs/vllm.md)."""

import os
from dataclasses import dataclass

import httpx
import pytest

# Read on import, before any fixture can clear the PERSIST3_* variables.
URL = os.environ.get("PERSIST3_TEST_VLLM", "").rstrip("/").removesuffix("/v1")
POOLING_URL = os.environ.get("PERSIST3_TEST_POOLING", "")
SECRET = os.environ.get("PERSIST3_WORKER_SECRET", "")
KEY = os.environ.get("PERSIST3_UPSTREAM_KEY", "none")


@dataclass(frozen=True)
class Vllm:
    url: str
    secret: str
    key: str
    model: str
    info: dict

    def count(self, metric):
        lines = httpx.get(f"{self.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{metric}{{"))


@pytest.fixture(scope="session")
def vllm():
    if not URL:
        pytest.skip("needs a running vLLM: see `make test-vllm` in docs/vllm.md")
    answer = httpx.get(f"{URL}/persist3/info", headers={"x-persist3-secret": SECRET})
    assert answer.status_code == 200, f"the add-on at {URL} answered: {answer.text}"
    models = httpx.get(f"{URL}/v1/models", headers={"authorization": f"Bearer {KEY}"})
    return Vllm(URL, SECRET, KEY, models.raise_for_status().json()["data"][0]["id"], answer.json())


@pytest.fixture(scope="session")
def pooling_url(vllm):
    if not POOLING_URL:
        pytest.skip("needs a pooling server: set PERSIST3_TEST_POOLING")
    return POOLING_URL


@pytest.fixture(scope="session")
def all_states(vllm):
    """transformers, in float32: from messages, text or token ids to [layers, tokens, width]."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(vllm.info["model"])
    model = AutoModel.from_pretrained(vllm.info["model"], dtype=torch.float32)

    def states(prompt, **template):
        if isinstance(prompt, str):
            prompt = tokenizer(prompt)["input_ids"]
        elif isinstance(prompt[0], dict):
            template = template or {"add_generation_prompt": True}
            prompt = tokenizer.apply_chat_template(prompt, **template)["input_ids"]
        with torch.inference_mode():
            layers = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states
        return torch.stack([layer[0] for layer in layers]).numpy()

    return states


@pytest.fixture(scope="session")
def reference(vllm, all_states):
    """The last token's, in the layers that the add-on reads."""
    return lambda prompt: all_states(prompt)[vllm.info["layers"], -1]
