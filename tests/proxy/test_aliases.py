"""A model's other names and its LoRA adapters."""

import json

import numpy as np
import pytest

from detector.states import States
from service.errors import SetupError
from service.models.aliases import bases
from service.models.reference import PROMPTS, same_model
from tests.support import invented
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.proxy import FLAG_ONLY, Proxy
from tests.support.upstream import Upstream

ROUTED = FLAG_ONLY + "[streams]\npersonal_action = 'route'\nroute_to = 'careful'\n"
ENTRIES = {
    "alias": {"root": f"/models/{MODEL}", "parent": None},
    "careful": {"root": "/adapters/careful", "parent": "alias"},
    "far": {"root": "/adapters/far", "parent": MODEL, "weights": "second"},
}


@pytest.fixture(scope="module")
def running(tmp_path_factory, invented_bundle):
    with Upstream([MODEL, "unrelated"]) as server:
        server.entries = dict(ENTRIES)
        folder = tmp_path_factory.mktemp("aliases")
        with Proxy(folder, invented_bundle, server, config=ROUTED).traced() as proxy:
            yield proxy, server


def test_the_list_says_which_bundle_a_name_may_use():
    listed = {
        "first": {"root": "weights"},
        "second": {"root": "weights"},
        "adapter": {"root": "folder", "parent": "first"},
        "own": {"root": "elsewhere", "parent": "first"},
        "other": {"root": "other weights"},
        "its adapter": {"root": "weights", "parent": "other"},
        "bare": {},
        "bare too": {},
    }
    found = bases(listed, ["second", "own", "bare"])
    assert found == dict.fromkeys(("first", "adapter", "own"), "second")


def test_noise_in_every_prompt_or_a_jump_in_one_is_still_the_same_model():
    expected = invented.states_of(PROMPTS)
    values = expected.pick(expected.layers)
    noise = np.random.default_rng(0).standard_normal(values.shape) * values.std()
    noisy = values + 0.2 * noise
    noisy[0] += 0.5 * noise[0]
    assert same_model(expected, States.from_floats(expected.layers, noisy))
    assert not same_model(expected, States.from_floats(expected.layers, values + 0.6 * noise))
    noisy[0, 0, 0] = np.nan
    assert not same_model(expected, States.from_floats(expected.layers, noisy))


def test_other_names_are_checked_and_counted_as_their_base(running):
    proxy, server = running
    for name in ("alias", "careful"):
        assert not proxy.refuses(f"Hello, {name}", "ana", model=name)
        assert json.loads(server.seen[-1].raw)["model"] == name
    eventually(lambda: proxy.metric("persist3_prompts_total", model=MODEL) >= 2)
    assert "careful" not in proxy.admin.get("/metrics").text


def test_an_escalated_stream_is_routed_to_an_adapter(running):
    proxy, server = running
    proxy.escalate("mallory", model="alias")
    assert not proxy.refuses("Hello", "mallory")
    assert json.loads(server.seen[-1].raw)["model"] == "careful"


def test_an_adapter_that_does_not_match_fails_alone(running):
    proxy, _ = running
    answer = proxy.chat("Hello", model="far")
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "model_not_calibrated")
    assert "--model far" in proxy.log.read_text()
    assert proxy.admin.get("/readyz").status_code == 200


def test_unknown_names_cause_no_request(running):
    proxy, server = running
    server.reset()
    for name in ("unrelated", *(f"made-up-{number}" for number in range(20))):
        assert proxy.chat("Hello", model=name).status_code == 404
    assert not server.seen
    assert set(server.compared) <= {MODEL, *ENTRIES, "late"}


def test_an_adapter_is_followed_as_it_is_loaded_replaced_and_unloaded(running):
    proxy, server = running

    def comes_to(status):
        eventually(lambda: proxy.chat("Hello", model="late").status_code == status)

    server.entries["late"] = {"root": "/adapters/1", "parent": MODEL}
    comes_to(200)
    server.entries["late"] = {"root": "/adapters/2", "parent": MODEL, "weights": "second"}
    comes_to(400)
    del server.entries["late"]
    comes_to(404)


def test_a_switch_on_the_base_covers_its_other_names(running):
    proxy, _ = running
    switch = {"scope": "model", "name": MODEL}
    proxy.admin.post("/admin/switches", json=switch | {"off": True}).raise_for_status()
    try:
        assert all(proxy.refuses("Hello", model=name) for name in ENTRIES)
    finally:
        proxy.admin.post("/admin/switches", json=switch | {"off": False}).raise_for_status()
    assert not proxy.refuses("Hello", model="careful")


def test_a_route_that_is_not_served_stops_the_start(tmp_path, invented_bundle):
    with Upstream() as server, pytest.raises(SetupError, match="careful, which has no bundle"):
        Proxy(tmp_path, invented_bundle, server, config=ROUTED).start()
