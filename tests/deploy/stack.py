"""Runs the services of docker-compose.yml as local processes, with their own commands and
variables. Only the addresses and the container's paths are changed."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.processes import ROOT, run, serving
from persist3.launch import free_port
from tests.support.programs import need


def compose(folder, *files, **variables):
    """`docker compose config`, in a folder that holds no .env of the developer's."""
    command = [need("docker-compose"), "--project-directory", folder]
    for name in ("docker-compose.yml", *files):
        command += ["--file", ROOT / name]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
    return subprocess.run(
        [*command, "config", "--format", "json"], env=env, capture_output=True, text=True
    )


def services(folder, *files, **variables):
    subprocess.run([ROOT / "deploy/init-env.sh", folder / ".env"], check=True)
    done = compose(folder, *files, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


class Stack:
    def __init__(self, folder, vllm_port, **variables):
        self.folder = folder
        self.services = services(folder, **variables)
        self.ports = {port: free_port() for port in (6379, 8080, 8081, 9090)} | {8000: vllm_port}
        for volume in ("data", "prompts", "prometheus"):
            (folder / volume).mkdir(exist_ok=True)

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[port]}"

    def local(self, text):
        text = re.sub(r"(vllm|redis|proxy|0\.0\.0\.0)(?=:\d{4}|$)(?<!^vllm)", "127.0.0.1", text)
        text = re.sub(r"(?:(?<=:)|^)\d{4}$", lambda port: str(self.ports[int(port[0])]), text)
        return re.sub(r"(^|=)(?=/(data|prompts|prometheus|etc)\b)", rf"\1{self.folder}", text)

    def environment(self, service):
        image = re.findall(r"\b(PERSIST3_\w+)=(\S+)", (ROOT / "Dockerfile").read_text())
        given = dict(image) | self.services[service]["environment"]
        scripts = [Path(sys.executable).parent, ROOT / "deploy", os.environ["PATH"]]
        return {name: self.local(value) for name, value in given.items()} | {
            "PATH": os.pathsep.join(map(str, scripts)),
            "PERSIST3_PORT": str(self.ports[8080]),
            "PERSIST3_ADMIN_PORT": str(self.ports[8081]),
        }

    def command(self, service, key="command"):
        return [self.local(word) for word in self.services[service][key]]

    def calibrate(self):
        log = self.folder / "calibrate.log"
        run(self.command("calibrate", "entrypoint"), log, self.environment("calibrate"))
        return log.read_text()

    def redis(self):
        need("redis-server")
        command = [*self.command("redis"), "--bind", "127.0.0.1"]
        return serving(command, self.ports[6379], self.folder / "redis.log")

    def proxy(self):
        lines = re.findall(r"^(?:ENTRYPOINT|CMD) (.*)", (ROOT / "Dockerfile").read_text(), re.M)
        command = [word for line in lines for word in json.loads(line)]
        ready = (self.ports[8081], "/readyz")
        log = self.folder / "proxy.log"
        return serving(command, self.ports[8080], log, self.environment("proxy"), ready)

    def is_healthy(self):
        """What the image's HEALTHCHECK says."""
        dockerfile = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
        check = re.search(r"^HEALTHCHECK .*? CMD (.*)", dockerfile, re.M)[1]
        done = subprocess.run(check, shell=True, env=self.environment("proxy"), capture_output=True)
        return done.returncode == 0

    def prometheus(self):
        """As configured, but scraping five times a second."""
        folder = shutil.copytree(ROOT / "deploy/prometheus", self.folder / "etc/prometheus")
        config = folder / "prometheus.yml"
        text = config.read_text().replace("proxy:8081", self.local("proxy:8081"))
        config.write_text(text.replace("15s", "200ms"))
        command = [need("prometheus"), *self.command("prometheus")]
        port = self.ports[9090]
        return serving(command, port, self.folder / "prometheus.log", ready=(port, "/-/ready"))
