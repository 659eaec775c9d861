"""`persist3 doctor`, with each part broken in turn."""

from dataclasses import replace

import pytest
from typer.testing import CliRunner

from persist3.checkup import Checkup
from persist3.cli.app import app
from persist3.launch import free_port
from service.backends import pooling
from service.models.bundle import Bundle
from service.settings import Settings
from tests.support.invented import MODEL
from tests.support.upstream import SECRET, WRONG_KEY, Upstream


@pytest.fixture
def server():
    with Upstream() as server:
        yield server


@pytest.fixture
def doctor(server, invented_bundle, tmp_path):
    def run(**changed):
        settings = {
            "upstream": server.url,
            "bundle": invented_bundle,
            "data_dir": tmp_path,
            "worker_secret": SECRET,
        } | changed
        env = {f"PERSIST3_{name.upper()}": str(value) for name, value in settings.items()}
        result = CliRunner().invoke(app, ["doctor"], env=env, catch_exceptions=False)
        assert SECRET not in result.output
        lines = {}
        for line in result.output.splitlines():
            state, part, message = line.split(maxsplit=2)
            lines[state, part] = lines.get((state, part), "") + message
        assert result.exit_code == any(state == "fault" for state, _ in lines)
        return lines

    return run


def test_a_sound_deployment_has_only_its_risks_named(doctor, server):
    server.models.append("another")
    lines = doctor(fail_open=True)
    sound = {part for state, part in lines if state == "ok"}
    assert sound == {"store", "upstream", "add-on", "model", "guards"}
    assert "--api-key" in lines["warning", "upstream"]
    assert "another will be refused" in lines["warning", "upstream"]
    assert "fail_open" in lines["warning", "settings"]


@pytest.mark.parametrize(
    ("changed", "part", "remedy"),
    [
        ({"upstream": "http://127.0.0.1:{port}"}, "upstream", "--upstream"),
        ({"upstream": ""}, "add-on", "--upstream"),
        ({"upstream_key": WRONG_KEY}, "upstream", "PERSIST3_UPSTREAM_KEY"),
        ({"worker_secret": ""}, "add-on", "PERSIST3_WORKER_SECRET"),
        ({"bundle": __file__}, "bundle", "persist3 calibrate"),
        ({"streams__route_to": "careful"}, "route", "careful, which has no bundle"),
        ({"redis": "redis://127.0.0.1:{port}"}, "store", "--redis"),
        ({"data_dir": __file__}, "store", "data"),
        (
            {
                "guards__judge__enabled": "true",
                "guards__judge__model": "judge",
                "guards__judge__url": "http://127.0.0.1:{port}",
            },
            "guards",
            "judge",
        ),
    ],
)
def test_a_fault_comes_with_its_remedy(doctor, changed, part, remedy):
    lines = doctor(**{name: value.format(port=free_port()) for name, value in changed.items()})
    assert [name for state, name in lines if state == "fault"] == [part]
    assert remedy in lines["fault", part]


def test_other_weights_get_the_command_for_a_new_bundle(doctor, server):
    server.weights = "second"
    assert f"--backend vllm --model {MODEL}" in doctor()["fault", "model"]


def test_adapters_are_compared_and_a_route_needs_one_that_matches(doctor, server):
    server.entries = {"near": {"parent": MODEL}, "far": {"parent": MODEL, "weights": "second"}}
    lines = doctor(streams__route_to="near")
    assert "near matches too" in lines["ok", "model"]
    assert "near, which is served" in lines["ok", "route"]
    assert "--model far" in lines["warning", "model"]
    assert "refused" not in lines["warning", "upstream"]
    assert "--lora-modules far=" in doctor(streams__route_to="far")["fault", "route"]


@pytest.mark.parametrize(
    ("info", "remedy"), [({}, "this release's add-on"), ({"token_layer": 5}, "Make a new one")]
)
def test_reading_only_the_last_token_has_its_limits_named(doctor, server, info, remedy):
    server.info = info
    warning = doctor()["warning", "model"]
    assert all(each in warning for each in ("last token", "no stretch", "no harmful reply", remedy))


def test_pooling_has_its_limits_named(invented_bundle):
    bundle, results = Bundle.load(invented_bundle), []
    manifest = bundle.manifest.model_copy(update={"depth": 1, "layers": pooling.LAYERS})
    settings = Settings(upstream="http://127.0.0.1", pooling_url="http://127.0.0.1")  # never asked
    backend = pooling.PoolingBackend(settings, MODEL)
    Checkup(settings, results.append)._reach(replace(bundle, manifest=manifest), backend)
    assert "pooling back end reads only the last token of the last layer" in results[0].message


def test_an_add_on_that_cannot_use_the_prefix_cache_says_why(doctor, server):
    server.info = {"recomputes": "the cache is shared"}
    assert "prefix cache, since the cache is shared" in doctor()["warning", "add-on"]


def test_one_fault_hides_no_other(doctor):
    lines = doctor(upstream_key=WRONG_KEY, redis=f"redis://127.0.0.1:{free_port()}")
    assert {("fault", "upstream"), ("fault", "store"), ("skipped", "model")} <= set(lines)
