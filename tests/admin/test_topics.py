"""A topic, and a policy's own examples, from the command to what a caller is told."""

import json

import pytest
from typer.testing import CliRunner

from persist3.cli.app import app
from persist3.data import standins
from service.errors import SetupError
from tests.support.policies import digest
from tests.support.programs import eventually
from tests.support.proxy import Proxy

CONFIG = f"""
[guards.topic]
messages.travel = "Please ask a travel agent."
[policies.kitchen]
keys = ["{digest("kitchen")}"]
"""
TRAVEL, CODING = standins.fresh_prompts("travel"), standins.fresh_prompts("coding")


def test_a_topic_is_enrolled_refused_with_its_message_and_exported(
    upstream, invented_bundle, tmp_path
):
    def enrol(kind, prompts, *flags):
        path = tmp_path / f"{kind}.json"
        path.write_text(
            json.dumps([{"prompt": p, "kind": kind, "source": name} for name, p in prompts])
        )
        words = ["enrol", str(path), "--activate", *flags]
        result = CliRunner().invoke(app, words, env=proxy.env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def answer(prompt):
        return proxy.chat(prompt, "ana").json()["choices"][0]["message"]["content"]

    with Proxy(tmp_path / "proxy", invented_bundle, upstream, config=CONFIG) as proxy:
        examples = [("travel", p) for p in TRAVEL[:20]] + [("code", p) for p in CODING[:20]]
        assert "`travel`: 20 of its 20" in enrol("topic", examples)
        eventually(lambda: proxy.refuses(TRAVEL[20], "ana"))

        assert {answer(prompt) for prompt in TRAVEL[20:35]} == {"Please ask a travel agent."}
        assert answer(CODING[20]) == "This service does not help with that topic."
        assert not proxy.refuses(standins.fresh_prompts("cooking")[0], "ana")
        assert not proxy.escalated()
        lines = proxy.admin.get("/admin/export/enrolled.jsonl").text.splitlines()
        assert {(row["kind"], row["source"]) for row in map(json.loads, lines)} == {
            ("topic", "travel"),
            ("topic", "code"),
        }
        page = proxy.admin.get("/rulings").raise_for_status().text
        assert page.count('class="tag topic"') > 1

        with pytest.raises(SetupError, match=r"a policy that the settings have \(kitchen\)"):
            enrol("benign", [("tills", CODING[30])], "--policy", "kitchn")
        enrol("benign", [("tills", CODING[30])], "--policy", "kitchen")
        eventually(lambda: not proxy.refuses(CODING[30], key="kitchen"))
        assert proxy.refuses(CODING[30], "ana")
