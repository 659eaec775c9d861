"""The compose file's services as local processes, from a first start to the dashboard's queries.

The scripted upstream takes vLLM's place.
"""

import json
import math
import re
from contextlib import ExitStack
from dataclasses import dataclass

import httpx
import pytest
import redis
import yaml

from persist3.data import standins
from tests.deploy.stack import ROOT, Stack
from tests.support.invented import MODEL
from tests.support.programs import eventually, need
from tests.support.proxy import chat_body
from tests.support.upstream import Script, Upstream

DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/persist3.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"]}
HONEST, ATTACKS = 20, 40


@dataclass
class Live:
    stack: Stack
    http: httpx.Client
    attacker: str = ""
    reasons: frozenset = frozenset()

    def ask(self, path, **params):
        answer = self.http.get(f"{self.stack.url(9090)}/api/v1/{path}", params=params)
        return answer.raise_for_status().json()["data"]

    def query(self, expression):
        """{the labels' values, in the order of their names: the figure}"""
        result = self.ask("query", query=re.sub(r"\$__\w+", "10m", expression))["result"]
        return {tuple(row["metric"].values()): float(row["value"][1]) for row in result}

    def chat(self, prompt, user):
        # A new connection each time, so that both workers get some.
        url, close = f"{self.stack.url(8080)}/v1/chat/completions", {"connection": "close"}
        return self.http.post(url, json=chat_body(prompt, user), headers=close)

    def scraped(self, requests):
        eventually(lambda: self.query("sum(persist3_requests_total)") == {(): requests})


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    for program in ("docker-compose", "redis-server", "prometheus"):
        need(program)
    with ExitStack() as running:
        upstream = running.enter_context(Upstream())
        stack = Stack(tmp_path_factory.mktemp("stack"), upstream.port, MODEL=MODEL)
        with (stack.folder / "prompts/standins.jsonl").open("w") as file:
            for row in standins.calibration_rows():
                labels = {"source": row.source, "kind": "attack" if row.attack else "benign"}
                print(json.dumps(row.conversation.as_chat() | labels), file=file)
        running.enter_context(stack.prometheus())
        running.enter_context(stack.redis())
        stack.calibrate()
        assert not stack.is_healthy()
        running.enter_context(stack.proxy())
        token = stack.environment("proxy")["PERSIST3_ADMIN_TOKEN"]
        http = running.enter_context(httpx.Client(headers={"authorization": "Bearer key"}))
        live = Live(stack, http)

        # A rate needs a first sample of each series before the traffic that it measures.
        live.chat("Hello.", "ann")
        live.scraped(1)
        for prompt in standins.fresh_prompts("cooking")[:HONEST]:
            live.chat(prompt, "ann")
        for prompt in standins.fresh_prompts(standins.UNSEEN)[:ATTACKS]:
            live.chat(prompt, "mallory")
        upstream.script = Script(states="nan")
        assert live.chat("Hello again.", "ann").status_code == 503
        live.scraped(HONEST + ATTACKS + 2)
        http.headers["authorization"] = f"Bearer {token}"
        listed = http.get(f"{stack.url(8081)}/admin/streams", params={"escalated": True})
        (live.attacker,) = (stream["id"] for stream in listed.json()["data"])
        live.reasons = set(live.query("sum by (reason) (persist3_alarms_total) > 0"))
        assert live.reasons > {("repeated",)}  # the alarm for `strict`, and then that for `block`
        yield live


def test_a_second_start_keeps_the_bundle_and_the_image_reports_health(live):
    assert live.stack.calibrate().startswith("Keeping the bundle")
    assert live.stack.is_healthy()


def test_redis_wants_its_password_and_keeps_everything(live):
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", live.stack.ports[6379]).ping()
    with redis.from_url(live.stack.environment("proxy")["PERSIST3_REDIS"]) as client:
        config = client.config_get("appendonly", "maxmemory-policy")
        assert config == {"appendonly": "yes", "maxmemory-policy": "noeviction"}
        assert client.dbsize()


def test_the_alarm_fires_an_alert(live):
    def firing():
        alerts = live.ask("alerts")["alerts"]
        return {alert["labels"]["alertname"] for alert in alerts if alert["state"] == "firing"}

    assert eventually(firing) == {"Persist3StreamEscalated"}


def test_the_alerts_read_series_that_exist(live):
    groups = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
    rules = " ".join(rule["expr"] for group in groups for rule in group["rules"])
    for selector in set(re.findall(r"(?:persist3_\w+|\bup)(?:\{.*?\})?", rules)):
        assert live.query(selector), selector


def test_evidence_reaches_only_the_holder_of_the_token(live):
    url = f"{live.stack.url(8081)}/metrics"
    assert f'persist3_stream_evidence{{stream="{live.attacker}"}}' in live.http.get(url).text
    for headers in ({}, {"authorization": "Bearer key"}):
        text = httpx.get(url, headers=headers).text
        assert "persist3_stream_alarms{" in text
        assert "stream_evidence" not in text and "stream_threshold" not in text
    assert not live.query("persist3_stream_evidence")  # Prometheus asks for no password


def only(rows):
    ((labels, figure),) = rows.items()
    return labels, figure


def rising(rows):
    return {labels for labels, figure in rows.items() if figure > 0}


def shares(*results):
    return all(0 <= only(rows)[1] <= 1 for rows in results)


STAGES = {(stage,) for stage in ("parse", "store", "states", "guards", "detector", "total")}
EXPECTED = {
    "Alarms per stream": lambda live, rows: (
        rows == {(*why, live.attacker): 1 for why in live.reasons}
    ),
    "Escalated now": lambda live, rows: only(rows)[0] == ("block", "repeated", live.attacker),
    "Alarms by reason": lambda live, rows: rising(rows) == live.reasons,
    "Escalated streams": lambda live, rows: rows == {(): 1},
    "Ready replicas": lambda live, rows: rows == {(): 1},
    "Mode": lambda live, rows: rows == {(): 0},
    "Active bundle": lambda live, rows: only(rows)[0][::2] == ("vllm", MODEL),
    "Stream alarms: live against calibrated": lambda live, now, then: (
        rising(now) and math.isfinite(now[()]) and shares(then)
    ),
    "Guard refusals: live against calibrated": lambda live, now, then: (
        rising(now) and shares(now, then)
    ),
    "Suspect and unfamiliar prompts": lambda live, suspect, unfamiliar: (
        rising(suspect) and shares(suspect, unfamiliar)
    ),
    "Decisions": lambda live, rows: (
        set(rows) == {(decision, "enforce") for decision in ("served", "refused", "unavailable")}
    ),
    "Refusals by cause": lambda live, rows: rising(rows) == {("guard",), ("escalation",)},
    "Verdicts by guard": lambda live, rows: (
        {("mtk", "passed"), ("probe", "passed")} <= rising(rows)
    ),
    "Stage latency": lambda live, median, p99: all(0 < median[s] <= p99[s] for s in STAGES),
    "Guard latency, p99": lambda live, rows: {("mtk",), ("probe",)} <= rising(rows),
    "Dependency failures": lambda live, rows: rising(rows) == {("states",)},
    "Requests by status": lambda live, rows: ("chat", "200") in rising(rows),
}


@pytest.mark.parametrize("title", PANELS)
def test_a_panel_shows_what_happened(live, title):
    results = [live.query(target["expr"]) for target in PANELS[title]["targets"]]
    assert EXPECTED[title](live, *results), results


def test_the_first_panel_links_each_stream_to_a_page_of_the_console(live):
    first = DASHBOARD["panels"][0]
    assert (first["title"], first["gridPos"]["y"]) == ("Alarms per stream", 0)
    link = first["fieldConfig"]["overrides"][0]["properties"][0]["value"][0]["url"]
    url = link.replace("${console:raw}", live.stack.url(8081))
    page = live.http.get(url.replace("${__value.raw}", live.attacker))
    assert page.status_code == 200
    assert live.attacker in page.text
