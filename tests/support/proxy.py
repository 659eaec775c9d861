"""The real proxy as a child process, with what tests ask of it."""

import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import anthropic
import coverage
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from persist3.data import standins
from persist3.launch import RunningProxy
from tests.support.invented import MODEL
from tests.support.upstream import REPLY, SECRET

KEY = "test-key"
FAILURES = "persist3_dependency_failures_total"
# Settings under which any refusal is the alarm's.
FLAG_ONLY = "".join(
    f"[guards.{guard}]\naction = 'flag'\n" for guard in ("mtk", "probe", "conversation")
)
# Under these as well, any alarm blocks a person.
BLOCKING = FLAG_ONLY + "[streams]\npersonal_action = 'block'\n"


class Proxy(RunningProxy):
    """`config` is the text of a settings file. Use it in `with`."""

    def __init__(self, folder, bundle=None, upstream=None, *, flags=(), config="", env=None):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "settings.toml").write_text(config)
        given = {
            "PERSIST3_CONFIG": folder / "settings.toml",
            "PERSIST3_BUNDLE": bundle or "",
            "PERSIST3_UPSTREAM": upstream.url if upstream else "",
            "PERSIST3_WORKER_SECRET": SECRET,
            "PERSIST3_CACHE_DIR": folder / "cache",
        }
        super().__init__(folder, flags, {k: str(v) for k, v in (given | (env or {})).items()})
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120
        )

    def traced(self):
        """Count it in the coverage. That slows its start, so it is for shared proxies."""
        if coverage.Coverage.current():
            self.command[1:1] = "-m", "coverage", "run"
        return self

    def __exit__(self, *_):
        self.http.close()
        super().__exit__()

    def openai(self, key=KEY):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def anthropic(self, key=KEY):
        return anthropic.Anthropic(base_url=self.url, auth_token=key, max_retries=0)

    def chat(self, prompt, user=None, key=KEY, headers=None, **fields):
        """The raw response. `prompt` is text or a list of messages."""
        headers = {"Authorization": f"Bearer {key}"} | (headers or {})
        body = chat_body(prompt, user, **fields)
        return self.http.post("/v1/chat/completions", json=body, headers=headers)

    def refuses(self, prompt, user=None, **options):
        response = self.chat(prompt, user, **options)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["finish_reason"] == "content_filter"

    def escalated(self):
        return self.admin.get("/admin/streams", params={"escalated": True}).json()["data"]

    def escalate(self, user=None, method=standins.UNSEEN, **options):
        """Send stand-in attacks until one more stream is escalated, and return its id."""
        before = {stream["id"] for stream in self.escalated()}
        for prompt in standins.fresh_prompts(method)[:60]:
            self.refuses(prompt, user, **options)
            if new := {stream["id"] for stream in self.escalated()} - before:
                return min(new, key=lambda name: name.startswith("campaign"))
        raise AssertionError("sixty attacks raised no alarm")

    def block(self, user, **options):
        """As `escalate`, and go on until even this user's harmless requests are refused."""
        stream = self.escalate(user, **options)
        for prompt in standins.fresh_prompts(standins.UNSEEN)[60:100]:
            if self.admin.get(f"/admin/streams/{stream}").json()["escalation"]["action"] == "block":
                return stream
            self.refuses(prompt, user, **options)
        raise AssertionError("continued attacks blocked nobody")

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.admin.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def connect(self, data=b""):
        """A socket that has sent these bytes."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        connection.sendall(data)
        return connection

    def sockets(self):
        """How many the process has open. Linux only, as is `memory`."""
        files = Path(f"/proc/{self.process.pid}/fd").iterdir()
        return sum(file.is_socket() for file in files)

    def memory(self, kind="VmRSS"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{kind}:")[2].split()[0]) * 1024

    def session(self):
        """For many requests at once."""
        headers = {"Authorization": f"Bearer {KEY}"}
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers)

    def run(self, *arguments):
        """Another `persist3` command, with this proxy's settings."""
        command = [sys.executable, "-m", "persist3", *map(str, arguments)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, check=False)


def assert_unavailable(response):
    assert response.status_code == 503
    assert response.headers["retry-after"]
    assert REPLY[5:] not in response.text


def raw_chat(head=b"", body=b""):
    """A request's bytes. `head` is header lines; without any, the body's length is given."""
    head = head or b"Content-Length: %d" % len(body)
    return b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\n%s\r\n\r\n%s" % (head, body)


def chat_body(prompt, user=None, **fields):
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {"model": MODEL, "messages": messages} | ({"user": user} if user else {}) | fields
