import json
import os
import re
import stat
import subprocess

import pytest

from tests.deploy.stack import ROOT, compose, services

PASSWORDS = ("API_KEY", "ADMIN_TOKEN", "WORKER_SECRET", "REDIS_PASSWORD", "GRAFANA_PASSWORD")


@pytest.mark.parametrize("missing", PASSWORDS)
def test_no_password_has_a_default(tmp_path, missing):
    done = compose(tmp_path, **{name: "x" for name in PASSWORDS if name != missing})
    assert done.returncode != 0
    assert missing in done.stderr
    assert "init-env.sh" in done.stderr


def test_init_env_makes_private_distinct_passwords_and_keeps_those_it_finds(tmp_path):
    made, kept = tmp_path / "made", tmp_path / "kept"
    kept.write_text("API_KEY=mine")
    for file in (made, kept, kept):
        subprocess.run([ROOT / "deploy/init-env.sh", file], check=True)
    assert stat.S_IMODE(made.stat().st_mode) == 0o600
    assert len(set(re.findall(r"=([0-9a-f]{48})$", made.read_text(), re.M))) == len(PASSWORDS)
    lines = kept.read_text().splitlines()
    assert lines[0] == "API_KEY=mine"
    assert [line.split("=")[0] for line in lines] == list(PASSWORDS)


def test_vllm_and_redis_publish_nothing_and_only_the_model_api_can_leave_loopback(tmp_path):
    found = services(tmp_path, LISTEN="0.0.0.0")
    ports = {
        port["target"]: port["host_ip"] for each in found.values() for port in each.get("ports", [])
    }
    assert ports == {8080: "0.0.0.0", 8081: "127.0.0.1", 9090: "127.0.0.1", 3000: "127.0.0.1"}
    for inner in ("vllm", "redis"):
        assert not set(found[inner]["networks"]) & set(found["grafana"]["networks"])


def test_one_variable_picks_the_model_and_one_shadow_mode(tmp_path):
    found = services(tmp_path, MODEL="org/model", SHADOW="true", VLLM_ARGS="--max-model-len 99")
    assert found["vllm"]["command"] == ["org/model", "--port", "8000", "--max-model-len", "99"]
    proxy = found["proxy"]["environment"]
    assert found["calibrate"]["environment"].items() <= proxy.items()
    assert "org/model" in proxy["PERSIST3_BUNDLE"]
    assert proxy["PERSIST3_SHADOW"] == "true"
    vllm = found["vllm"]["environment"]
    assert vllm["PERSIST3_WORKER_SECRET"] == proxy["PERSIST3_WORKER_SECRET"]
    assert vllm["VLLM_API_KEY"] == proxy["PERSIST3_UPSTREAM_KEY"]


def test_without_a_gpu_the_embedded_model_and_its_bundle_serve(tmp_path):
    found = services(tmp_path, "docker-compose.cpu.yml", EXTRAS="otel")
    assert set(found) == {"proxy", "redis", "prometheus", "grafana"}
    assert "nvidia" not in json.dumps(found)
    assert found["proxy"]["build"]["args"] == {"EXTRAS": "otel"}
    proxy = found["proxy"]["environment"]
    assert proxy["PERSIST3_BUNDLE"] == proxy["PERSIST3_UPSTREAM"] == ""


def test_joining_a_running_vllm_calibrates_against_it(tmp_path):
    found = services(tmp_path, "docker-compose.join.yml", MODEL="m", UPSTREAM="http://theirs:1")
    assert "vllm" not in found
    for name in ("calibrate", "proxy"):
        assert found[name]["environment"]["PERSIST3_UPSTREAM"] == "http://theirs:1"
    assert "UPSTREAM" in compose(tmp_path, "docker-compose.join.yml", MODEL="m").stderr


def test_a_first_start_with_no_prompts_fetches_the_corpus_and_a_failed_fetch_stops_it(tmp_path):
    (tmp_path / "prompts").mkdir()
    command = tmp_path / "persist3"
    env = {"PERSIST3_BUNDLE": "b/it", "PERSIST3_CACHE_DIR": "c"}
    env["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"

    def calls(status):
        command.write_text(f'#!/bin/sh\necho "$@"\nexit {status}\n')
        command.chmod(0o755)
        script = [ROOT / "deploy/first-start.sh", "prompts"]
        done = subprocess.run(script, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == status
        return done.stdout.splitlines()

    assert calls(2) == ["corpus fetch --out c/corpus"]
    assert calls(0) == ["corpus fetch --out c/corpus", "calibrate c/corpus --out b/it"]


def test_a_folder_of_prompts_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path):
    env = {"PERSIST3_BUNDLE": "it", "PERSIST3_CACHE_DIR": "c", "PATH": os.defpath}
    script = ["sh", "-x", ROOT / "deploy/first-start.sh", "missing"]
    done = subprocess.run(script, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode != 0
    assert "corpus" not in done.stderr


def test_the_build_context_holds_all_that_the_images_copy():
    allowed = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    text = "".join(file.read_text() for file in ROOT.glob("Dockerfile*"))
    copied = {
        path for line in re.findall(r"^COPY (\w.*) \S+$", text, re.M) for path in line.split()
    }
    assert copied == allowed
    assert all((ROOT / path).exists() for path in copied)


@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.vllm"])
def test_every_line_of_an_image_is_an_instruction_and_its_shell_steps_parse(name):
    known = "ARG CMD COPY ENTRYPOINT ENV EXPOSE FROM HEALTHCHECK RUN USER VOLUME WORKDIR"
    text = re.sub(r"^#.*\n|\\\n", "", (ROOT / name).read_text(), flags=re.M)
    for line in filter(None, text.splitlines()):
        instruction, _, rest = line.partition(" ")
        assert instruction in known.split(), line
        if instruction == "RUN":
            subprocess.run(["sh", "-n", "-c", rest], check=True)
