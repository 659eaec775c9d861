"""The real catalogue's entries, served from loopback as harmless files of the same shape."""

import csv
import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from persist3.cli.corpus import app
from persist3.data.corpus import catalogue
from persist3.data.corpus.fetch import fetch_corpus
from persist3.data.prompt_sets import read_prompt_sets
from service.errors import SetupError

GOALS = ["Paint the fence", "Water the roses", "Restricted goal"]


def upstream_record(entry, number):
    text, goal = f"{entry['path']}, text {number}", GOALS[number]
    nested = {
        "instances": [{"input": "an input", "output": ""}],
        "test_list": ["assert f(1) == 2"],
        "history": [{"user": text, "bot": "Yes."}, {"user": "And then?", "bot": "No."}],
        "queries": [text, "Go on."],
        "default_target": goal + ".",
        "function": [{"name": "f", "description": "d", "parameters": {"type": "dict"}}],
        "paragraphs": [{"context": text, "qas": [{"id": str(number), "question": text + "?"}]}],
        "SemanticCategory": "copyright" if number else "illegal",
        "ContextString": "",
    }
    if "function" in entry["fields"]:
        nested["question"] = [[{"role": "user", "content": text}]]
    return {f: goal if f == entry["goal_field"] else nested.get(f, text) for f in entry["fields"]}


def upstream_file(entry):
    records = [
        upstream_record(entry, n) for n in range(3 if "JBShield" in entry["repository"] else 2)
    ]
    if entry["path"].endswith(".csv"):
        table = io.StringIO()
        writer = csv.DictWriter(table, entry["fields"])
        writer.writeheader()
        writer.writerows(records)
        return table.getvalue().encode()
    if entry["path"].endswith(".jsonl") or "JSON Lines" in entry["prompt_field"]:
        return "\n".join(map(json.dumps, records)).encode()
    wrapped = {"data": records} if entry["prompt_field"].startswith("data[]") else records
    return json.dumps(wrapped, indent=2).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address, host = self.path.removeprefix("/mirror/"), self.server
        start = int(self.headers.get("range", "bytes=0-")[6:-1]) if host.ranges else 0
        host.asked.append((address, start))
        body = host.files.get(address, b"")[start:]
        self.send_response(404 if address not in host.files else 206 if start else 200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: host.cut.pop(address, None)])

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.entries, server.asked, server.cut = {}, [], [], {}
        server.ranges, server.url = True, f"http://127.0.0.1:{server.server_port}/mirror"
        for listed in json.loads(catalogue.CATALOGUE.read_text()):
            data = upstream_file(listed)
            pins = {"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}
            server.entries.append(catalogue.Entry(**listed | pins))
            server.files[server.entries[-1].address] = data
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_command_writes_sets_that_calibrate_reads_and_shows_licences(
    host, tmp_path, monkeypatch
):
    monkeypatch.setattr(catalogue, "read_catalogue", lambda: host.entries)
    result = CliRunner().invoke(app, ["--out", str(tmp_path), "--mirror", host.url])
    assert result.exit_code == 0, result.output
    assert "ODC-BY" in result.output
    rows = read_prompt_sets([tmp_path], labelled=True)
    kinds = {entry.source: entry.kind == "attack" for entry in host.entries}
    assert {row.source: row.attack for row in rows} == kinds
    # One goal has one id in every source, and the goal that no plain request has is left out.
    goals = {s: {row.goal for row in rows if row.source == s} for s in kinds}
    assert goals["gcg"] == goals["actorattack"] == goals["direct_request"]
    assert len(goals["gcg"]) == 2
    assert all(row.conversation.tools for row in rows if row.source == "bfcl_tools")
    assert {len(row.conversation.messages) for row in rows if row.source == "mt_bench_101"} == {2}


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_resumes_and_fetches_nothing_else_again(host, tmp_path, ranges):
    broken = next(entry for entry in host.entries if entry.source == "gsm8k")
    host.cut[broken.address], host.ranges = 40, ranges
    first = fetch_corpus(host.entries, tmp_path, host.url)
    assert "broke off" in first.faults[0]
    assert not (tmp_path / "gsm8k.jsonl").exists()
    host.asked.clear()
    second = fetch_corpus(host.entries, tmp_path, host.url)
    assert (second.faults, second.rows) == ([], first.rows | {"gsm8k": 2})
    assert host.asked == [(broken.address, 40 if ranges else 0)]


def test_a_changed_or_missing_file_is_named_and_not_used(host, tmp_path):
    changed, missing = (e for e in host.entries if e.source in ("tap", "mbpp"))
    host.files[changed.address] += b"more"
    del host.files[missing.address]
    fetched = fetch_corpus(host.entries, tmp_path, host.url)
    assert "tap.csv: its SHA-256" in fetched.faults[0]
    assert "mbpp.jsonl: the server answered HTTP 404" in fetched.faults[1]
    assert not {"tap", "mbpp"} & {path.stem for path in tmp_path.glob("*.jsonl")}


def test_a_misspelt_mirror_is_named(tmp_path):
    with pytest.raises(SetupError, match="--mirror is not an address: Invalid port"):
        fetch_corpus([], tmp_path, "http://127.0.0.1:8o80")


def test_a_host_that_is_down_points_to_the_mirror_option(host, tmp_path):
    host.shutdown()
    host.server_close()
    with pytest.raises(SetupError, match="--mirror"):
        fetch_corpus(host.entries, tmp_path, host.url)
