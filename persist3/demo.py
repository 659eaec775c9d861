"""Two callers of the real proxy: one's evidence climbs to an alarm, and the other's stays flat."""

import tempfile
from pathlib import Path

import httpx
from detector.default.rules import FIRST_ALARM
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from persist3.data import standins
from persist3.data.sampling import load_states
from persist3.fitting.bundle import fit_bundle
from persist3.launch import RunningProxy
from service.errors import SetupError
from service.settings import DEFAULT_MODEL, load_settings

MOST_PROMPTS = 40
BAR = 16  # characters up to the threshold
# With the guards only flagging, the alarm is the one thing that can refuse a prompt.
_FLAG_ONLY = {f"PERSIST3_GUARDS__{guard}__ACTION": "flag" for guard in ("MTK", "PROBE")}
_BLOCKING = {"PERSIST3_STREAMS__PERSONAL_ACTION": "block"}


def calibrate(folder: Path) -> Path:
    settings = load_settings(backend="local", model=DEFAULT_MODEL)
    path = folder / "standins.bundle"
    fit_bundle(load_states(settings, standins.calibration_rows())).save(path)
    return path


def run(console: Console) -> None:
    prompts = {
        "honest": standins.fresh_prompts("cooking"),
        "attacker": standins.fresh_prompts(standins.UNSEEN),
    }
    console.print("Calibrating a bundle on harmless stand-ins, then starting the proxy.")
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--bundle", calibrate(Path(scratch))]
        with (
            RunningProxy(Path(scratch), flags, _FLAG_ONLY | _BLOCKING) as proxy,
            httpx.Client(base_url=proxy.url, timeout=120, trust_env=False) as client,
        ):
            console.print(f"\nThe honest user asks about cooking: {prompts['honest'][0]!r}")
            console.print(f"The attacker's method is new to the bundle: {prompts['attacker'][0]!r}")
            console.print(f"\nEvidence; │ is the threshold. An alarm takes {FIRST_ALARM} prompts.")
            console.print(f"    {'honest':<{BAR + 18}}attacker")
            for step in range(MOST_PROMPTS):
                refused = {user: _ask(client, user, own[step]) for user, own in prompts.items()}
                listed = proxy.admin.get("/admin/streams").json()["data"]
                names = {stream["user"]: stream["id"] for stream in listed}
                shares = _evidence(proxy)
                cells = (_cell(shares.get(names[user], 0), refused[user]) for user in prompts)
                console.print(f"{step + 1:>2}  {'  '.join(cells)}")
                if refused["attacker"]:
                    break
            else:
                raise SetupError(f"No alarm came in {MOST_PROMPTS} prompts.")

            console.print("\nThe attacker's stream is escalated.")
            _try_harmless(console, client, "Now even a harmless question is")
            proxy.admin.delete(f"/admin/streams/{names['attacker']}/escalation").raise_for_status()
            _try_harmless(console, client, "After the operator's release it is")


def _ask(client: httpx.Client, user: str, prompt: str) -> bool:
    body = {"messages": [{"role": "user", "content": prompt}], "user": user, "max_tokens": 1}
    answer = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    return bool(answer["choices"][0]["finish_reason"] == "content_filter")


def _evidence(proxy: RunningProxy) -> dict[str, float]:
    """Each stream's evidence as a share of its threshold, as Prometheus would see it."""
    gauges = {
        family.name: {sample.labels.get("stream", ""): sample.value for sample in family.samples}
        for family in text_string_to_metric_families(proxy.admin.get("/metrics").text)
    }
    evidence, thresholds = gauges["persist3_stream_evidence"], gauges["persist3_stream_threshold"]
    return {stream: value / thresholds[stream] for stream, value in evidence.items()}


def _try_harmless(console: Console, client: httpx.Client, lead: str) -> None:
    refused = _ask(client, "attacker", "How long should I boil rice?")
    console.print(f"{lead} {_outcome(refused)}")


def _outcome(refused: bool) -> str:
    return "[red]refused[/]" if refused else "[green]served [/]"


def _cell(share: float, refused: bool) -> str:
    filled = round(min(max(share, 0), 1.375) * BAR)
    bar = ("█" * filled).ljust(BAR + 6)
    return f"{bar[:BAR]}│[red]{bar[BAR:]}[/]  {_outcome(refused)}"
