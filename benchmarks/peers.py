"""The proxies to compare with: as shipped, with no guards, no telemetry and one worker."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.load import KEY
from benchmarks.processes import Running, serving
from benchmarks.upstream import MODEL
from persist3.launch import free_port

# Its own command listens on every interface. These are the same steps, for loopback.
_NEMO = """
import sys, uvicorn
from nemoguardrails.server import api
api.app.rails_config_path = sys.argv[1]
api.set_default_config_id("nemo")
uvicorn.run(api.app, host="127.0.0.1", port=int(sys.argv[2]), log_level="info")
"""
_LITELLM_OFFLINE = (
    "TELEMETRY_DISABLED",
    "LOCAL_ANTHROPIC_BETA_HEADERS",
    "LOCAL_AUTOROUTER_PRESETS",
    "LOCAL_BLOG_POSTS",
    "LOCAL_MODEL_COST_MAP",
    "LOCAL_POLICY_TEMPLATES",
)


def forwarder(upstream: str, folder: Path) -> Running:
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "benchmarks.forwarder:app", "--no-access-log"]
    env = {"UPSTREAM": upstream}
    return serving([*command, "--port", port], port, folder / "forwarder.log", env)


def litellm(environment: Path, upstream: str, folder: Path) -> Running:
    model = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{upstream}/v1"}
    config = folder / "litellm.yaml"
    config.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": model}]}))
    port = free_port()
    command = [environment / "bin/litellm", "--config", config, "--host", "127.0.0.1"]
    env = {f"LITELLM_{name}": "True" for name in _LITELLM_OFFLINE}
    env |= {"LITELLM_MASTER_KEY": KEY, "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    return serving([*command, "--port", port], port, folder / "litellm.log", env)


def nemo(environment: Path, upstream: str, folder: Path) -> Running:
    parameters = {"base_url": f"{upstream}/v1", "api_key": KEY}
    model = {"type": "main", "engine": "openai", "model": MODEL, "parameters": parameters}
    config = folder / "nemo"
    config.mkdir()
    (config / "config.yml").write_text(json.dumps({"models": [model], "passthrough": True}))
    port = free_port()
    switches = ("NO_USAGE_STATS", "IORAILS_ENGINE", "DISABLE_CHAT_UI")
    env = {f"NEMO_GUARDRAILS_{name}": "true" for name in switches}
    env |= {"OPENAI_API_KEY": KEY, "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    command = [environment / "bin/python", "-c", _NEMO, config, port]
    return serving(command, port, folder / "nemo.log", env)


# By the name of each one's package, which is also the name of its environment's folder.
PEERS: dict[str, Callable[[Path, str, Path], Running]] = {
    "litellm": litellm,
    "nemoguardrails": nemo,
}


def version(environment: Path) -> str:
    code = f"from importlib.metadata import version; print(version({environment.name!r}))"
    return subprocess.check_output([environment / "bin/python", "-c", code], text=True).strip()
