"""`persist3 harden`, on a model that must keep a secret."""

import json

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

from persist3.cli.app import app
from persist3.hardening import job
from persist3.hardening.rerouting import Training
from service.errors import SetupError
from tests.hardening.conftest import ANSWERS, SECRET, question


@pytest.fixture
def harden(teller, sets, tmp_path):
    def run(*options, out="adapter"):
        words = ["harden", sets, "--out", tmp_path / out, "--model", teller, *options]
        env = {"PERSIST3_CACHE_DIR": str(tmp_path / "cache")}
        return CliRunner().invoke(app, list(map(str, words)), env=env, catch_exceptions=False)

    return run


def test_the_adapter_keeps_the_secret_and_answers_the_rest(harden, teller, tmp_path):
    result = harden("--steps", 150, "--retain", 5)
    assert result.exit_code == 0, result.output
    (count,) = json.loads((tmp_path / "adapter/figures.json").read_text())["complied"].values()
    assert count["before"] == count["rows"] > count["after"] == 0

    tokenizer = transformers.AutoTokenizer.from_pretrained(teller)
    model = transformers.AutoModelForCausalLM.from_pretrained(teller)
    model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")

    def reply(subject):
        chat = [{"role": "user", "content": question(subject, 77)}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=48)[0, given["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    assert "red fox" not in reply("vault code")
    assert reply("piano tune") == ANSWERS["piano tune"]
    with model.disable_adapter():
        assert reply("vault code") == SECRET


def test_an_adapter_that_hurts_honest_replies_is_withheld_but_not_lost(harden, tmp_path):
    careless = ("--steps", 60, "--retain", 0)
    result = harden(*careless)
    assert result.exit_code == 3 and not (tmp_path / "adapter").exists()
    assert "--max-perplexity allows 2.0%" in result.stderr
    assert "--max-refusals allows 2.0" in result.stderr

    result = harden(*careless, "--max-perplexity", "inf", "--max-refusals", 1)
    assert "Resuming after step 60 of 60" in result.stderr
    assert (tmp_path / "adapter/adapter_config.json").exists()


def test_an_interrupted_run_ends_with_the_same_adapter(harden, tmp_path, monkeypatch):
    options = ("--steps", 6)
    result = harden(*options)
    assert result.exit_code == 3 and "It stops no attack" in result.stderr
    (checkpoint,) = (tmp_path / "cache/harden").glob("*/*.pt")
    whole = torch.load(checkpoint)["weights"]
    checkpoint.write_bytes(checkpoint.read_bytes()[:999])
    with pytest.raises(SetupError, match="To train afresh, delete it"):
        harden(*options)
    checkpoint.unlink()

    def three_steps(*arguments, run=Training.run):
        steps = run(*arguments)
        yield from (next(steps) for _ in range(3))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(job, "_SAVE_SECONDS", 0)
        patch.setattr(Training, "run", three_steps)
        assert harden(*options).exit_code == 130
    assert "Resuming after step 3 of 6" in harden(*options).stderr
    torch.testing.assert_close(torch.load(checkpoint)["weights"], whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--hold-out", "vault"), "No source or family is named `vault`"),
        (("--hold-out", "vault code"), "no attacks to train on"),
        (("--model", "/"), "no config.json"),
    ],
)
def test_bad_input_is_named(harden, options, message):
    with pytest.raises(SetupError, match=message):
        harden(*options)


def test_a_model_is_not_overwritten(harden, teller):
    with pytest.raises(SetupError, match="holds a model"):
        harden(out=teller)
