"""The operator API and its commands, on a real proxy."""

import asyncio
import csv
import json
import sys
import threading

import httpx
import pytest

from persist3.data import standins
from persist3.data.prompt_sets import read_prompt_sets
from service.admin.access import Access
from service.admin.api import router
from service.errors import SetupError
from service.models.bundle import Bundle
from service.review.enrolment import Enrolment, environment
from service.review.operator_token import operator_token
from service.settings import load_settings
from service.store import memory_store, open_store
from tests.admin.helpers import HONEST, KNOWN, looked_up, stream_of, variant
from tests.store.formats.contents import ADA
from tests.store.test_formats import restore_sqlite
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.proxy import Proxy


def test_every_route_needs_the_token_but_health_and_metrics(server):
    with httpx.Client(base_url=server.admin_url) as stranger:
        for path in ("/healthz", "/readyz", "/metrics"):
            assert stranger.get(path).status_code == 200
        routes = [(min(route.methods), f"/admin{route.path}") for route in router.routes]
        for method, path in [*routes, ("POST", "/admin/screen"), ("GET", "/"), ("GET", "/x")]:
            for given in ({}, {"Authorization": "Bearer wrông".encode()}):
                assert stranger.request(method, path, headers=given).status_code == 401
        assert stranger.post("/sign-in", content=b"x" * 10_000).status_code == 413


async def test_the_token_outlives_the_loss_of_the_stores_data(tmp_path):
    settings = load_settings(data_dir=tmp_path, deadlines={"store": 20})
    servers, commands = open_store(settings), open_store(settings)
    access = Access(settings, servers)
    old = await operator_token(settings, servers)
    assert await access.accepts(old)
    await servers.records.delete("secrets", ["operator token"])
    assert not await access.accepts(await operator_token(settings, commands))
    assert await operator_token(settings, commands) == old
    assert await access.accepts(old)
    for store in (servers, commands):
        await store.close()


def test_a_command_sent_to_the_callers_port_says_so(server, command):
    with pytest.raises(SetupError, match="Is it the operator port"):
        command("streams", "list", "--url", server.url)


def test_release_and_escalate_by_command(server, command):
    stream = server.block("mallory\x1b[2J", key="commands")
    listed = command("streams", "list", "--escalated")
    assert stream in listed and "mallory⟨U+001B⟩[2J" in listed
    assert "threshold" in command("streams", "show", stream)

    command("streams", "release", stream, "--note", "a false alarm")
    assert not server.refuses(HONEST[0], "mallory\x1b[2J", key="commands")
    assert "Every request is refused" in command("streams", "escalate", stream)
    assert "operator, block" in command("streams", "list", "--user", "mallory\x1b[2J")
    refusal = server.chat(HONEST[1], "mallory\x1b[2J", key="commands")
    found = looked_up(server, refusal)
    assert (found["cause"], found["stream"], found["items"]) == ("escalation", stream, [])
    with pytest.raises(SetupError, match="Release it first"):
        command("streams", "escalate", stream, "--action", "log")

    second, first = json.loads(command("streams", "show", stream, "--json"))["audit"]
    assert (first["action"], first["detail"]) == ("release", "a false alarm")
    assert second["actor"].endswith("(command)")
    assert "escalate (block)" in command("review", "audit")
    with pytest.raises(SetupError, match="no such stream"):
        command("streams", "release", "nobody")


def test_a_campaign_points_to_its_prompts_and_cannot_be_raised_by_hand(server, command):
    for number, prompt in enumerate(standins.fresh_prompts(standins.UNSEEN)[:20]):
        server.chat(prompt, f"one of many {number}", key="campaign")
    (campaign,) = (each["id"] for each in server.escalated() if each["id"].startswith("campaign"))
    command("streams", "release", campaign)
    page = server.admin.get(f"/streams/{campaign}").text
    assert "under their callers’ streams" in page and "/escalate" not in page
    with pytest.raises(SetupError, match="Only an alarm"):
        command("streams", "escalate", campaign)


def test_rule_export_and_erase_by_command(server, command, tmp_path):
    prompt = f'=1+1,"\n{KNOWN[0]}'
    found = looked_up(server, server.chat(prompt, "@eve", key="export"))
    assert found["items"][0]["id"] in command("review", "list", "--limit", 1000)
    assert json.loads(command("review", "show", found["id"]))["cause"] == "guard"
    command("review", "attack", found["id"], "--label", "sums")

    command("review", "export", "items", "--out", tmp_path / "items.csv")
    with (tmp_path / "items.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = (row for row in csv.DictReader(file) if row["request_id"] == found["id"])
    assert (row["latest"], row["user"], row["ruling"]) == (f"'{prompt}", "'@eve", "attack")
    command("review", "export", "enrolled", "--out", tmp_path / "enrolled.jsonl")
    rows = read_prompt_sets([tmp_path / "enrolled.jsonl"], labelled=True)
    assert [row.conversation.messages[0].text for row in rows if row.source == "sums"] == [prompt]

    assert "erased: 1" in command("review", "erase", "--stream", found["stream"])
    for subject in ("items", "enrolled", "exchanges", "alarms", "shadow", "audit"):
        assert (
            "=1+1" not in server.admin.get(f"/admin/export/{subject}.jsonl").raise_for_status().text
        )


def test_exports_have_a_header_and_their_pages_order(server):
    assert server.admin.get("/admin/export/shadow.csv").text.startswith('\ufeff"id","credential"')
    for number, user in enumerate(("Zoe", "Abe", "Max")):
        looked_up(server, server.chat(KNOWN[10 + number], user, key="order"))
        server.admin.delete(f"/admin/streams/{stream_of(server, user, 'order')}/escalation")
    groups = server.admin.get("/admin/review").json()["data"]
    pages = {"items": [item for group in groups for item in group["items"]]}
    for subject in ("audit", "items"):
        lines = server.admin.get(f"/admin/export/{subject}.jsonl").text.splitlines()
        rows = pages.get(subject) or server.admin.get(f"/admin/{subject}").json()["data"]
        assert [json.loads(line)["id"] for line in lines[: len(rows)]] == [r["id"] for r in rows]


def test_the_schema_describes_every_answer(server):
    schema = server.admin.get("/admin/openapi.json").json()
    assert set(schema["paths"]) == {f"/admin{r.path}" for r in router.routes} | {"/admin/screen"}
    for path, methods in schema["paths"].items():
        for operation in methods.values():
            assert operation["description"] and operation["security"], path
            (success,) = (body for code, body in operation["responses"].items() if code < "3")
            described = success["content"].get("application/json")
            assert described is None or "$ref" in json.dumps(described), path
            assert "422" not in operation["responses"]  # bad input gets a 400


def test_a_key_is_identified_and_named_by_command(server, command):
    stream = stream_of(server, "Kim", "sk-lost")
    key = json.loads(command("keys", "identify", "--json", given="sk-lost\n"))
    assert (key["streams"], key["switch"]) == (1, None)
    command("keys", "name", key["id"], "Support bot")
    assert "Support bot" in command("keys", "list")
    (row,) = command("streams", "list", "--key", key["id"]).splitlines()[1:]
    assert row.startswith(stream) and row.endswith("Support bot  Kim")

    unused = json.loads(command("keys", "identify", "--json", given="sk-never-used"))
    command("switch", "off", "credential", unused["id"])
    assert server.refuses(HONEST[0], key="sk-never-used")
    command("switch", "on", "credential", unused["id"])


def test_a_user_is_erased_by_command(server, command):
    for key in ("first", "second"):
        looked_up(server, server.chat(KNOWN[2], "Erin", key=key))
    assert "erased: 2" in command("review", "erase", "--user", "Erin")
    assert "Erin" not in command("streams", "list") + command("review", "audit")
    with pytest.raises(SetupError, match="no such end user"):
        command("review", "erase", "--user", "Eri")


def test_a_stale_order_is_refused_and_a_second_note_is_kept(server):
    path = f"/admin/streams/{stream_of(server, 'Tess', 'stale')}"
    seen = server.admin.get(path).json()["version"]
    for note in ("first", "second"):
        server.admin.put(f"{path}/escalation", json={"note": note}).raise_for_status()
    assert server.admin.delete(f"{path}/escalation", params={"seen": seen}).status_code == 409
    assert [act["detail"] for act in server.admin.get(path).json()["audit"]] == ["second", "first"]


def test_a_false_alarm_is_undone_and_taught_by_command(server, command):
    command("review", "erase", "--older-than", 0, "--enrolled")
    stream = server.escalate("Fay", key="false alarm")
    eventually(lambda: server.admin.get(f"/admin/streams/{stream}").json()["alarms"])
    assert "Activated" in command("streams", "false-alarm", stream, "--label", "riddles")
    found = server.admin.get(f"/admin/streams/{stream}").json()
    assert not found["escalated"]
    assert {(each["attack"], each["label"]) for each in found["enrolled"]} == {(False, "riddles")}
    command("bundles", "rollback")


def test_off_switches(server, command):
    stream = looked_up(server, server.chat(KNOWN[1], "u", key="leaked"))["stream"]
    command("switch", "off", "credential", stream, "--note", "found in a repository")
    assert server.refuses(HONEST[0], "another", key="leaked")
    assert not server.refuses(HONEST[0], key="other")
    assert "found in a repository" in command("switch", "list")
    command("switch", "on", "credential", stream)
    command("switch", "off", "model")
    assert looked_up(server, server.chat(HONEST[1], key="other"))["cause"] == "switch"
    command("switch", "on", "model", MODEL)
    assert not server.refuses(HONEST[1], "another", key="leaked")
    with pytest.raises(SetupError, match="not the key itself"):
        command("switch", "off", "credential", "leaked")


def test_a_wrong_bundle_is_refused(server, command, invented_bundle, tmp_path):
    (tmp_path / "cut").write_bytes(invented_bundle.read_bytes()[:-9])
    with pytest.raises(SetupError, match="cut short"):
        command("bundles", "activate", tmp_path / "cut")
    with pytest.raises(SetupError, match="does not match"):
        command("bundles", "upload", variant(invented_bundle, tmp_path, depth=9)[1])
    with pytest.raises(SetupError, match="no bundle"):
        command("bundles", "activate", "nothing")
    command("bundles", "download", Bundle.load(invented_bundle).id, "--out", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == invented_bundle.read_bytes()


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("GET", "/admin/streams?limit=0", None),
        ("GET", "/admin/streams?offset=99999999999999999999", None),
        ("POST", "/admin/review", b"{zebra"),
        ("POST", "/admin/review", b'{"ids": ["\\ud800"], "ruling": "honest"}'),
        ("POST", "/admin/review", b'{"ids": ["a"], "ruling": "zebra"}'),
        ("POST", "/admin/switches", b'{"scope": "model", "name": "\\ud800", "off": true}'),
        ("DELETE", "/admin/text", None),
        ("DELETE", "/admin/text?older_than_days=nan", None),
        ("POST", "/admin/bundles", b""),
    ],
)
def test_bad_input_is_explained(server, method, path, body):
    headers = {"Content-Type": "application/json"}
    response = server.admin.request(method, path, content=body, headers=headers)
    assert response.status_code == 400
    assert "zebra" not in response.json()["error"]["message"]


def test_an_activation_reaches_another_replica_and_fails_no_request(
    tmp_path, invented_bundle, upstream, redis_url
):
    def replica(name):
        return Proxy(tmp_path / name, invented_bundle, upstream, flags=["--redis", redis_url])

    def serving(bundle_id):
        return lambda: other.metric("persist3_bundle_info", bundle=bundle_id)

    def chatter():
        while not done.wait(0.02) and len(statuses) < 2000:
            statuses.append(other.chat(HONEST[len(statuses) % 100], "honest").status_code)

    new, path = variant(invented_bundle, tmp_path, measured={"honest_prompts_blocked": 0.01})
    statuses, done = [], threading.Event()
    with replica("one") as one, replica("other") as other:
        one.block("mallory")
        thread = threading.Thread(target=chatter)
        thread.start()
        try:
            one.admin.post("/admin/bundles", content=path.read_bytes()).raise_for_status()
            one.admin.post(f"/admin/bundles/{new}/activate").raise_for_status()
            eventually(serving(new))
            assert other.refuses(HONEST[0], "mallory")
            old = one.admin.post("/admin/bundles/rollback").json()["active"]
            eventually(serving(old))
        finally:
            done.set()
            thread.join()
        assert one.admin.post("/admin/bundles/rollback").status_code == 409
    assert set(statuses) == {200}


def test_the_shadow_report_outlives_shadow_mode(tmp_path, invented_bundle, upstream):
    with Proxy(tmp_path, invented_bundle, upstream, flags=["--shadow"]) as shadow:
        stream = shadow.block("mallory")
        assert not shadow.refuses(HONEST[0], "mallory")
    with Proxy(tmp_path, invented_bundle, upstream, env={"PERSIST3_ADMIN_TOKEN": ""}) as live:
        assert not live.refuses(HONEST[1], "mallory")
        assert live.admin.get("/admin/status").status_code == 401
        live.admin.headers["Authorization"] = f"Bearer {live.run('token').stdout.strip()}"
        assert live.escalated() == []
        assert stream in live.run("review", "shadow").stdout
        assert "mallory" in live.admin.get("/shadow").text
        assert "<polyline" in live.admin.get(f"/streams/{stream}").text


def test_the_console_shows_what_the_first_release_stored(tmp_path, invented_bundle, upstream):
    (tmp_path / "data").mkdir()
    restore_sqlite(tmp_path / "data")
    config = "[streams]\nidle_days = 1e5\n[review]\nkeep_days = 1e5\naudit_days = 1e5\n"
    key = f"{ADA.id}.1"
    with Proxy(tmp_path, invented_bundle, upstream, config=config) as proxy:
        for path in ("/rulings", f"/rulings/{key}", f"/requests/{key}", f"/streams/{ADA.id}"):
            assert "Grüße" in proxy.admin.get(path).text, path
        for path in ("/", "/audit", "/find?q=ada", f"/keys/{ADA.credential}"):
            assert ">ada<" in proxy.admin.get(path).text, path
        assert proxy.admin.delete("/admin/users", params={"user": "ada"}).json()["erased"] == 1


async def test_an_enrolments_output_can_be_read_while_it_runs(monkeypatch):
    script = "import time; print('Reading: 40%'); time.sleep(0.5)"
    monkeypatch.setattr("service.review.enrolment.COMMAND", (sys.executable, "-c", script))
    enrolment = Enrolment(load_settings(), memory_store())
    await enrolment.start(MODEL, "me")
    seen = []
    for _ in range(1500):
        run = await enrolment.latest()
        seen.append((run.state, run.output.strip()))
        if run.state != "running":
            break
        await asyncio.sleep(0.02)
    assert ("running", "Reading: 40%") in seen


def test_the_enrol_button_passes_on_every_setting(monkeypatch, tmp_path):
    settings = load_settings(
        data_dir=tmp_path,
        bundle=[tmp_path / "a", tmp_path / "b"],
        redis="redis://:hunter2@127.0.0.1:1",
        shadow=True,
        pass_routes=["/tokenize"],
        review={"webhook_secret": "s"},
        guards={"secrets": {"values": ["swordfish"]}},
    )
    for name, value in environment(settings).items():
        monkeypatch.setenv(name, value)
    assert load_settings() == settings
