"""Each prompt of a completions request is counted and reviewed for what it is."""

import orjson
import pytest

from persist3.data import standins
from persist3.data.prompt_sets import read_prompt_sets
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.proxy import BLOCKING, Proxy
from tests.support.upstream import Upstream

ATTACKS = standins.fresh_prompts(standins.UNSEEN)


@pytest.fixture(scope="module")
def running(tmp_path_factory, invented_bundle):
    config = f"{BLOCKING}[guards.secrets]\nvalues = ['the butler did it']"
    folder = tmp_path_factory.mktemp("lists")
    with Upstream() as server, Proxy(folder, invented_bundle, server, config=config) as proxy:
        yield proxy, server


def kept(proxy, prompts, user):
    """The request's review items."""
    body = {"model": MODEL, "prompt": prompts, "user": user}
    request = proxy.http.post("/v1/completions", json=body).headers["x-request-id"]
    return eventually(lambda: proxy.admin.get(f"/admin/requests/{request}").json().get("items"))


def test_an_alarm_is_not_laid_on_the_honest_prompt_that_ends_the_list(running):
    proxy, server = running
    server.reset()
    before = proxy.metric("persist3_prompts_total")
    items = kept(proxy, [*ATTACKS[:30], "Hello"], "attacker")
    assert sum(item["severity"] == "alarm" for item in items) == 1
    assert "Hello" not in [item["excerpt"] for item in items]
    assert proxy.metric("persist3_prompts_total") - before == 31


def test_a_blocked_reply_is_kept_with_its_own_prompt_and_can_be_trained_on(running, tmp_path):
    proxy, server = running
    texts = "Good day.", "The butler did it.", "Farewell."
    choices = [{"index": index, "text": text} for index, text in enumerate(texts)]
    server.script.chunks = [orjson.dumps({"choices": choices})]
    (item,) = kept(proxy, ["Hello", "Who did it?", "Bye"], "reader")
    assert (item["severity"], item["excerpt"]) == ("blocked", "Who did it?")

    assert not proxy.admin.get("/admin/export/exchanges.jsonl").raise_for_status().text
    proxy.admin.post("/admin/review", json={"ids": [item["id"]], "ruling": "attack"})
    (path := tmp_path / "ruled.jsonl").write_text(
        proxy.admin.get("/admin/export/exchanges.jsonl").text
    )
    (row,) = read_prompt_sets([path], labelled=True)
    assert (row.attack, row.conversation.texts(), row.reply) == (True, ["Who did it?"], texts[1])
