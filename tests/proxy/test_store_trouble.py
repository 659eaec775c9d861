"""Real proxies over a store that is full, comes back empty, or meets a new bundle."""

import json
from dataclasses import replace

import pytest

from persist3.data import standins
from persist3.fitting.deployment import bundle_to_teach
from service.models.bundle import Bundle
from service.settings import Settings
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.proxy import Proxy, assert_unavailable
from tests.support.redis import RedisServer
from tests.support.upstream import Upstream

PATIENT = "[deadlines]\nstore = 30\n"
ATTACKS = standins.fresh_prompts(standins.UNSEEN)[:12]


def test_a_redis_that_is_full_and_then_empty(tmp_path, invented_bundle):
    def switch_off(stream):
        order = {"scope": "credential", "name": stream, "off": True}
        proxy.admin.post("/admin/switches", json=order).raise_for_status()

    with (
        RedisServer(tmp_path / "redis", append_only=False) as redis,
        Upstream() as server,
        Proxy(
            tmp_path, invented_bundle, server, flags=["--redis", redis.url], config=PATIENT
        ) as proxy,
    ):
        eventually(lambda: "`appendonly no`" in proxy.log.read_text())
        leaked, pardoned = proxy.escalate("a", key="leaked"), proxy.block("pardoned")
        blocked = proxy.block("attacker")

        redis.client.config_set("maxmemory", 1)
        assert_unavailable(proxy.chat("Hello", "honest"))
        eventually(lambda: "Redis is full" in proxy.admin.get("/readyz").text)
        eventually(lambda: proxy.metric("persist3_ready") == proxy.metric("persist3_store_up") == 0)
        switch_off(leaked)
        proxy.admin.delete(f"/admin/streams/{pardoned}/escalation").raise_for_status()
        # Its count may be 0, since the proxy itself drops review records from a full store.
        proxy.admin.delete("/admin/text", params={"older_than_days": 0}).raise_for_status()
        assert proxy.admin.post("/sign-in", data={"token": proxy.token}).status_code == 303
        doctor = proxy.run("doctor", "--redis", redis.url)
        assert doctor.returncode == 1
        assert "Redis is full" in doctor.stdout and "`appendonly no`" in doctor.stdout

        redis.kill()
        redis.start()
        assert proxy.refuses("Hello", "attacker")
        eventually(lambda: redis.client.keys("*{bundles}*") and redis.client.keys("*{controls}*"))
        eventually(lambda: blocked in [each["id"] for each in proxy.escalated()])
        assert proxy.metric("persist3_store_losses_total")
        assert "The store has lost data" in proxy.log.read_text()
        proxy.stop()
        proxy.start()
        assert proxy.refuses("Hello", "attacker")
        assert proxy.refuses("Hello", "someone", key="leaked")
        assert not proxy.refuses("Hello", "pardoned")


@pytest.mark.parametrize(("engine", "next_model"), [("redis", MODEL), ("sqlite", "successor")])
def test_what_was_taught_carries_over_to_a_new_bundle(
    tmp_path, invented_bundle, request, engine, next_model
):
    def status():
        return proxy.admin.get("/admin/status").json()

    def active():
        rows = proxy.admin.get("/admin/bundles").json()["data"]
        (only,) = (row for row in rows if row["active"])
        return only

    def restart_with(path):
        proxy.stop()
        proxy.env["PERSIST3_BUNDLE"] = str(path)
        proxy.start()

    first, new_file, lessons = Bundle.load(invented_bundle), tmp_path / "new", tmp_path / "a.jsonl"
    changes = {"model": next_model, "recipe": first.manifest.recipe | {"max_rows": 999}}
    replace(first, manifest=first.manifest.model_copy(update=changes)).save(new_file)
    rows = ({"prompt": text, "source": "new", "kind": "attack"} for text in ATTACKS)
    lessons.write_text("\n".join(map(json.dumps, rows)))
    env = {"PERSIST3_REDIS": request.getfixturevalue("redis_url")} if engine == "redis" else {}
    with (
        Upstream([MODEL, "successor"]) as server,
        Proxy(tmp_path, invented_bundle, server, env=env, config=PATIENT) as proxy,
    ):
        done = proxy.run("enrol", lessons, "--activate")
        assert done.returncode == 0, done.stdout + done.stderr

        restart_with(new_file)
        if (meanwhile := status())["bundles_waiting"]:  # only the same model's bundle can serve
            assert meanwhile["enrolled"] == len(ATTACKS) * (next_model == MODEL)
        eventually(lambda: not proxy.metric("persist3_bundle_waiting"), 120)
        eventually(lambda: active()["manifest"]["recipe"]["max_rows"] == 999)
        eventually(lambda: active()["actor"] == "enrol")
        taught = active()["id"]
        eventually(lambda: status()["bundles"] == {next_model: taught})
        assert status()["enrolled"] == status()["rulings"] == len(ATTACKS)
        if next_model == MODEL:
            restart_with(invented_bundle)
            assert status()["bundles"] == {MODEL: taught}
        else:  # the store has two models, and a command need not be told which
            assert bundle_to_teach(Settings(data_dir=tmp_path / "data")).id == taught
