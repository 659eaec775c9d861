import re
import subprocess

import yaml

from tests.deploy.stack import ROOT
from tests.support.programs import need

FOLDER = ROOT / "deploy/prometheus"


def test_the_rules_pass_their_unit_tests():
    command = [need("promtool"), "test", "rules", FOLDER / "alerts.test.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_fires_in_a_unit_test_and_has_a_runbook_entry():
    groups = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
    alerts = {rule["alert"] for group in groups for rule in group["rules"]}
    fired = {
        check["alertname"]
        for test in yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
        for check in test.get("alert_rule_test", [])
        if check.get("exp_alerts")
    }
    entries = set(re.findall(r"^## (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M))
    assert alerts == fired == entries
