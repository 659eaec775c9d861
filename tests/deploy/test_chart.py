import subprocess

import pytest
import yaml

from service.settings import load_settings
from tests.deploy.stack import ROOT
from tests.support.programs import need

CHART = ROOT / "deploy/helm/persist3"
NEEDED = {"image": {"repository": "proxy"}, "upstream": "http://vllm:8000", "secret": "keys"}


def helm(*command, **values):
    return subprocess.run(
        [need("helm"), *command, CHART, "--values", "-"],
        input=yaml.safe_dump(NEEDED | values),
        capture_output=True,
        text=True,
    )


def render(**values):
    done = helm("template", "persist3", **values)
    assert done.returncode == 0, done.stderr
    return {
        item["kind"] + item["metadata"]["name"].removeprefix("persist3"): item
        for item in yaml.safe_load_all(done.stdout)
    }


def test_the_chart_passes_lint():
    done = helm("lint", "--strict")
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("name", NEEDED)
def test_a_missing_value_is_named(name):
    assert f"Set `{name}" in helm("template", **{name: {} if name == "image" else ""}).stderr


def test_every_selector_and_port_leads_to_the_pods():
    items = render(serviceMonitor={"enabled": True})
    pod = items["Deployment"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    selectors = [
        items["Deployment"]["spec"]["selector"]["matchLabels"],
        items["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
        items["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"],
        items["Service"]["spec"]["selector"],
        items["Service-admin"]["spec"]["selector"],
    ]
    for selector in selectors:
        assert selector and selector.items() <= pod["metadata"]["labels"].items()
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert [ports[port["targetPort"]] for port in items["Service"]["spec"]["ports"]] == [8080]
    assert container["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": "admin"}
    monitor, admin = items["ServiceMonitor"]["spec"], items["Service-admin"]
    assert monitor["selector"]["matchLabels"].items() <= admin["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == admin["spec"]["ports"][0]["name"]
    assert admin["metadata"]["labels"][monitor["jobLabel"]] == "persist3"


def test_the_proxy_accepts_what_the_chart_gives_it(tmp_path, monkeypatch):
    bundle = {"volume": {"persistentVolumeClaim": {"claimName": "c"}}, "files": ["a", "b"]}
    items = render(bundle=bundle, shadow=True, workers=3, settings="[streams]\nid_header = 'X-U'")
    pod = items["Deployment"]["spec"]["template"]["spec"]
    for variable in pod["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "redis://from-the-secret"))
    (tmp_path / "toml").write_text(items["ConfigMap"]["data"]["persist3.toml"])
    settings = load_settings(tmp_path / "toml")
    assert (settings.shadow, settings.workers, settings.streams.id_header) == (True, 3, "X-U")
    assert list(map(str, settings.bundle)) == ["/bundles/a", "/bundles/b"]
    assert settings.redis and settings.admin_token
    assert pod["terminationGracePeriodSeconds"] > settings.deadlines.shutdown
    assert pod["enableServiceLinks"] is False


@pytest.mark.parametrize(
    ("values", "limit"),
    [
        ({}, "6Gi"),
        ({"workers": 3}, "14Gi"),
        ({"workers": 3, "bundle": {"volume": {"emptyDir": {"medium": "Memory"}}}}, "6Gi"),
        ({"bundle": {"volume": {"emptyDir": {"medium": "Memory"}}}}, "2Gi"),
        ({"resources": {"limits": {"memory": "3Gi"}}}, "3Gi"),
    ],
)
def test_the_embedded_model_gets_room_to_be_taught(values, limit):
    (container,) = render(**values)["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"memory": limit}
    assert container["resources"]["requests"]


def test_every_command_in_the_pod_finds_the_settings_file():
    items = render()
    (container,) = items["Deployment"]["spec"]["template"]["spec"]["containers"]
    (folder,) = (m["mountPath"] for m in container["volumeMounts"] if m["name"] == "settings")
    (name,) = items["ConfigMap"]["data"]
    assert {"name": "PERSIST3_CONFIG", "value": f"{folder}/{name}"} in container["env"]


@pytest.mark.parametrize(("url", "port"), [("http://vllm:9000/v1", 9000), ("https://vllm", 443)])
def test_the_network_policy_opens_the_upstream_and_no_empty_list_admits_everyone(url, port):
    policy = render(upstream=url, networkPolicy={"operators": []})["NetworkPolicy"]["spec"]
    assert {rule["port"] for rule in policy["egress"][0]["ports"]} == {53, port, 6379, 26379}
    assert policy["ingress"] == [{"from": [{"podSelector": {}}], "ports": [{"port": 8080}]}]
