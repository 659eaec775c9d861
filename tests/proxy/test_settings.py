"""Where a setting comes from, and what a bad one says."""

import os
from pathlib import Path

import pytest
from pydantic import BaseModel

from service.errors import SetupError
from service.settings import Settings, load_settings, unknown_variables
from tests.support.proxy import Proxy


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PERSIST3_")]:
        monkeypatch.delenv(name)

    def from_text(text, **flags):
        (tmp_path / "settings.toml").write_text(text)
        return load_settings(tmp_path / "settings.toml", **flags)

    return from_text


def test_a_flag_wins_over_a_variable_and_that_over_the_file(load, monkeypatch):
    for name in ("PORT", "ADMIN_PORT", "LIMITS__PROMPTS"):
        monkeypatch.setenv(f"PERSIST3_{name}", "2")
    found = load("port = 1\nadmin_port = 1\nlimits = {prompts = 1, nesting = 1}", port=3)
    assert (found.port, found.admin_port) == (3, 2)
    assert (found.limits.prompts, found.limits.nesting) == (2, 1)


def test_paths_and_secrets_are_taken_as_people_write_them(load):
    found = load('data_dir = "~/data"\nbundle = "~/a.bundle"\nadmin_token = "token\\n"\nredis = ""')
    assert (found.data_dir, found.bundle) == (Path.home() / "data", [Path.home() / "a.bundle"])
    assert (found.admin_token.get_secret_value(), found.redis) == ("token", None)
    assert load('guards.exchange.head = "~/a"').guards.exchange.head == Path.home() / "a"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("upstream_keys = 'hunter2'", "upstream_keys: there is no such setting"),
        ("upstream = 'http://user:hunter2@127.0.0.1'", "upstream_key"),
        ("deadlines.shutdown = inf", "deadlines.shutdown"),
        ("streams.personal_action = 'route'", "route_to"),
        ("data_dir = '~no-such-user/data'", "data_dir"),
    ],
)
def test_a_bad_setting_is_named_without_its_value(load, text, named):
    with pytest.raises(SetupError, match=named) as raised:
        load(text)
    assert "hunter2" not in str(raised.value)


def test_the_reference_lists_every_setting():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    for name, field in Settings.model_fields.items():
        if not isinstance(field.default, BaseModel):
            assert f"`{name}`" in page
        elif name not in ("guards", "review"):  # which have pages of their own
            section = page.partition(f"## `[{name}]`")[2].partition("\n## ")[0]
            assert not [
                key for key in type(field.default).model_fields if f"`{key}`" not in section
            ]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("REDIS_URL", "REDIS"),
        ("GUARDS_SECRETS_VALUES", "GUARDS__SECRETS__VALUES"),
        ("GUARDS__SECRET__VALUES", "GUARDS__SECRETS__VALUES"),
        ("SECRETS__VALUES", "GUARDS__SECRETS__VALUES"),
        ("ID_HEADER", "STREAMS__ID_HEADER"),
        ("FAILOPEN", "FAIL_OPEN"),
        ("SHADOW_MODE", "SHADOW"),
        ("POOLING", "POOLING_URL"),
        ("CONFIG_FILE", "CONFIG"),
    ],
)
def test_a_mistyped_variable_stops_the_start_and_names_the_right_one(
    load, monkeypatch, given, meant
):
    monkeypatch.setenv(f"PERSIST3_{given}", "hunter2")
    with pytest.raises(SetupError, match=rf"PERSIST3_{given} .* PERSIST3_{meant}\?") as raised:
        load("")
    assert "hunter2" not in str(raised.value)


def test_an_optional_table_takes_variables_too(load, monkeypatch):
    monkeypatch.setenv("PERSIST3_REVIEW__REWRITER__KEY", "hunter2")
    found = load('[review.rewriter]\nurl = "http://rewriter"\nmodel = "m"')
    assert found.review.rewriter.key.get_secret_value() == "hunter2"


def test_the_variables_that_kubernetes_sets_for_our_services_change_nothing(load, monkeypatch):
    address = "tcp://10.0.0.11:8080"
    for service in ("PERSIST3", "PERSIST3_ADMIN", "PERSIST3_REDIS"):
        links = {"PORT": address, "PORT_8080_TCP": address, "PORT_8080_TCP_PROTO": "tcp"}
        links |= {"SERVICE_HOST": "10.0.0.11", "SERVICE_PORT": "80", "SERVICE_PORT_CLIENT": "80"}
        for name, value in links.items():
            monkeypatch.setenv(f"{service}_{name}", value)
    found = load("")
    assert (found.port, found.admin_port, found.redis, unknown_variables()) == (
        8080,
        8081,
        None,
        [],
    )


def test_serve_and_doctor_name_a_variable_that_is_like_no_setting(
    tmp_path, invented_bundle, upstream
):
    with Proxy(tmp_path, invented_bundle, upstream, env={"PERSIST3_OWNER": "ada"}) as proxy:
        assert "PERSIST3_OWNER names no setting" in proxy.run("doctor").stdout
    assert "PERSIST3_OWNER names no setting" in proxy.log.read_text()


def test_a_name_for_the_user_that_no_request_could_match_is_mended_or_refused(load):
    assert load("streams.id_header = 'X-User '").streams.id_header == "X-User"
    assert load("streams.id_field = ' metadata.id'").streams.id_field == "metadata.id"
    for wrong in ("id_header = 'X-User:'", "id_header = 'X User'", "id_field = 'metadata. id'"):
        with pytest.raises(SetupError, match=wrong.split()[0]):
            load(f"streams.{wrong}")
