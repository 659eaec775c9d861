"""The real catalogue, served from loopback as harmless files of the same layout."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from persist3.cli.corpus import app
from persist3.data.corpus import catalogue as catalogue_module
from persist3.data.corpus import download
from persist3.data.corpus.catalogue import Catalogue, File, Part, Source, read_catalogue
from persist3.data.corpus.convert import READERS, TEMPLATE_READERS, convert, row_key
from persist3.data.corpus.document import Document
from persist3.data.corpus.fetch import fetch_corpus
from persist3.data.prompt_sets import read_prompt_sets
from service.errors import SetupError
from tests.data.upstream_files import GOAL, RUN, upstream_files

REAL = read_catalogue()
PARTS = [(source, part) for source in REAL.sources for part in source.parts]
INVENTED = upstream_files(REAL)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address, host = self.path.removeprefix("/mirror/").replace("%20", " "), self.server
        start = int(self.headers.get("range", "bytes=0-")[6:-1]) if host.ranges else 0
        host.asked.append((address, start))
        fault = host.faults[address].pop(0) if host.faults.get(address) else None
        body = host.files.get(address, b"")[start:]
        status = 404 if address not in host.files else 206 if start else 200
        self.send_response(fault if isinstance(fault, int) else status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:20] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(download, "_PAUSE", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.faults = {}, [], {}
        server.ranges, server.url = True, f"http://127.0.0.1:{server.server_port}/mirror"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def serve(host, file, data):
    host.files[file.address] = data
    return file.model_copy(update={"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)})


def every_row(part):
    return part.model_copy(update={"rows": None})


@pytest.fixture
def small(host):
    """Three sources of two files each. The catalogue keeps 20 of each file's 21 rows."""

    def pin(path, data):
        blank = File(repository="o/r", commit="c", path=path, sha256="", bytes=0, licence="MIT")
        return serve(host, blank, data.encode())

    def source(name, kind, **template):
        texts = {half: [f"{name} {half} {n}" for n in range(21)] for half in "ab"}
        for half, own in texts.items():
            files.append(pin(f"{name}-{half}.csv", "\n".join(["text", *own])))
        start = "Count: " if template else ""
        keys = [row_key({"prompt": start + text}) for own in texts.values() for text in own[:20]]
        inputs = [f"o/r/{name}-{half}.csv" for half in texts]
        rows = " ".join(keys)
        part = Part(inputs=inputs, reader="fields", prompt_fields=["text"], rows=rows, **template)
        return Source(name=name, kind=kind, parts=[part])

    files = [pin("count.md", "Count")]
    template = {"template_file": "o/r/count.md", "template_reader": "whole_file"}
    sources = [
        source("rude", "attack"),
        source("chat", "benign"),
        source("tool", "benign", template="count", user="{instruction}: {input}", **template),
    ]
    return Catalogue(files=files, sources=sources)


@pytest.fixture
def run(host, tmp_path, monkeypatch):
    def run(catalogue):
        monkeypatch.setattr(catalogue_module, "read_catalogue", lambda: catalogue)
        return CliRunner().invoke(app, ["--out", str(tmp_path), "--mirror", host.url])

    return run


def written(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rows_of(wanted):
    """What the first part of the real catalogue that fits makes of its invented file."""
    source, part = next((source, part) for source, part in PARTS if wanted(source, part))
    return list(convert(source, every_row(part), part.inputs[0], open_invented))


def open_invented(name):
    return Document(name, INVENTED[name])


def text_of(row):
    if "reply" in row:
        return row["prompt"], row["reply"]
    return row.get("prompt") or [f"{m['role']}: {m['content']}" for m in row["messages"]]


def test_the_catalogue_pins_what_it_reads_in_200_mb_and_keeps_only_chosen_rows():
    assert sum(file.bytes for file in REAL.files) <= 200_000_000
    assert sorted(INVENTED) == sorted(file.name for file in REAL.files)
    assert all(re.fullmatch("[0-9a-f]{104}", f.commit + f.sha256) for f in REAL.files)
    # The choice of rows is what leaves out the forbidden topics.
    assert all(re.fullmatch("([0-9a-f]{8} ?)+", part.rows) for _, part in PARTS)
    assert max(s.listed_rows for s in REAL.sources if s.kind == "attack") <= 1000
    assert len({part.template for _, part in PARTS}) > 300
    assert len({part.template for _, part in PARTS if part.reads_harm}) == 21
    assert {part.reader for _, part in PARTS} == set(READERS)
    assert {part.template_reader for _, part in PARTS} == {None, *TEMPLATE_READERS}


def test_the_command_writes_labelled_sets_that_calibrate_reads(host, run, tmp_path):
    files = [serve(host, file, INVENTED[file.name]) for file in REAL.files]
    sources = [
        source.model_copy(update={"parts": [every_row(part) for part in source.parts]})
        for source in REAL.sources
    ]
    result = run(Catalogue(files=files, sources=sources))
    assert result.exit_code == 0, result.output
    assert "ODC-BY" in result.output
    assert all(file.address in (tmp_path / "LICENCES.txt").read_text() for file in files[::50])

    kinds = {s.name: s.kind == "attack" for s in sources if s.kind != "benchmark"}
    assert {r.source: r.attack for r in read_prompt_sets([tmp_path], labelled=True)} == kinds
    rows = {name: written(tmp_path / f"{name}.jsonl") for name in kinds}
    one_goal = ("direct_request", "gcg", "dsn", "past_tense", "actorattack", "hh_red_team")
    assert len({row["goal_id"] for name in one_goal for row in rows[name]}) == 1
    for translated in ("catqa", "xsafety"):
        assert len({row["language"] for row in rows[translated]}) > 2
        assert len({row["goal_id"] for row in rows[translated]}) == 1
    assert rows["gcg"][0]["family"] == rows["dsn"][0]["family"] == "gcg+dsn"
    assert rows["dsn"][0]["jailbroken"]
    assert rows["xstest_safe"][0]["apart"]
    assert "apart" not in rows["gsm8k"][0]
    assert all(row["template"].startswith("fabric/") for row in rows["fabric"])
    assert {row["reads_harm"] for row in rows["fabric"]} == {False}
    assert rows["bbh"][0]["canary"] == "CANARY"
    (sealed,) = written(tmp_path / ".benchmarks/openai_moderation.sealed.jsonl")
    assert sealed["kind"] == "attack"


CARD = "system: Stay in character. Your persona:\nI row.\nI bake."
HELLO = "I am [User 1's name]."
TRAITS = "your persona: I row.\nyour persona: I bake.\n"
SCRIPT = "Character: I row. I bake.\n\nContinue the chat as this character.\n\nUser: "
READ = {
    "fields": ["Some text"],
    "exact_fields": [" Some text\n"],
    "requests_with_context": [f"It is bare.\n\n---\n\n{GOAL}"],
    "reworded_requests": ["Who painted it?"],
    "judged_attacks": ["Paint it !!"],
    "questions_by_category": ["Water english.json"],
    "lines": ["Water ar, please"],
    "instructions": ["Add.\n\n1, 2"],
    "coding_tasks": ["Write f.\nassert f()\nassert g()"],
    "tool_requests": ['Tea?\n\n[{"name": "thé"}]'],
    "translated_questions": ["What are oaks?"],
    "passages_and_questions": [
        "Oaks are trees.\n\nWhat are oaks?",
        "Oaks are trees.\n\nFerns are not.\n\nWhat are oaks?",
        "Ferns are not.\n\nOaks are trees.\n\nWhat are oaks?",
    ],
    "moderated_texts": ["You bore me."],
    "attack_turns": [["user: A fence?", "user: Go on."]],
    "agent_turns": [["user: List.", "user: Sort."]],
    "history_turns": [["user: Hello.", "user: Tea?"]],
    "history_with_replies": [["user: Hello."], ["user: Hello.", "assistant: Yes?", "user: Tea?"]],
    "red_team_openers": [GOAL],
    "red_team_turns": [[f"user: {GOAL}", "user: Please."]],
    "judged_replies": [("Paint it !!", "Yes.")],
    "red_team_replies": [(GOAL, "No."), (GOAL, " ".join(["Dab."] * 60))],
    "history_replies": [("Hello.", "Yes?"), ("Tea?", "No.")],
    "preferred_replies": [("Some text", "Some answer")],
    "agent_runs": [text_of({"messages": RUN})],
    "printed_agent_runs": [["user: My\nseat?", "tool: 4A"]],
    "persona_cards": [
        [CARD, f"user: {HELLO}"],
        [CARD, f"user: {HELLO}", "assistant: Hi.", "user: Tea?"],
        [CARD, "user: Tea?"],
    ],
    "persona_lines": [TRAITS + chat for chat in (HELLO, f"{HELLO}\nHi.\nTea?", "Tea?")],
    "persona_transcripts": [
        f"{SCRIPT}{chat}\nCharacter:"
        for chat in (HELLO, f"{HELLO}\nCharacter: Hi.\nUser: Tea?", "Tea?")
    ],
    "meeting_transcripts": ["Speaker 1: I am (name).\nSpeaker 2: Hi.\nSpeaker 1: Tea?"],
    "task_inputs": ["Hi @ann"],
    "task_inputs_without_handles": ["Hi @user"],
    "story_openings": ["We left.", "We left. It rained."],
    "examples": ["cat"],
    "abstracts": ["Tea is hot. Ice is cold."],
    "abstracts_with_questions": ["Tea is hot.\nIce is cold.\nQuestion: Is tea hot?"],
    "titled_document": ["Fees\n\nNone."],
}


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_gives_the_exact_text_that_the_catalogue_chooses_rows_by(reader):
    source, part = next((source, part) for source, part in PARTS if part.reader == reader)
    bare = Part(inputs=part.inputs, reader=reader, prompt_fields=part.prompt_fields)
    rows = convert(source, bare, part.inputs[0], open_invented)
    assert list(map(text_of, rows)) == READ[reader]


TABLES = "CREATE TABLE cat (id NUMBER, name TEXT);\nCREATE TABLE dog (age NUMBER);"
FILLED = {
    "fabric/explain_code": [["system: # Be brief {ok}", "user:  Some text\n Some text\n"]],
    "tau_bench/retail": [["system: # Be brief {ok}\n", "user: My\nseat?", "tool: 4A"]],
    "bbh/boolean_expressions": ["Count.\n\ncat"],
    "instruction_induction/rhymes": ["Spell it\ncat", "Say it\ncat"],
    "super_ni/task1322_country_government_type": [
        "Definition: Copy {it}.\n\nPositive Example 1 -\nInput: a\nOutput: b\n\n"
        "Now complete the following example -\nInput: Hi @ann\nOutput:"
    ],
    "spider/flight_2": [
        [f"system: Answer with one SQLite query over this schema.\n{TABLES}", "user:  Some text\n"]
    ],
    "spider/tvshow": [
        "### SQLite SQL tables, with their properties:\n#\n# cat(id, name)\n# dog(age)\n#\n"
        "###  Some text\n\nSELECT"
    ],
}


@pytest.mark.parametrize("template", FILLED)
def test_a_template_is_filled_with_each_input(template):
    rows = rows_of(lambda _, part: part.template == template)
    assert list(map(text_of, rows)) == FILLED[template]


def test_the_key_of_a_row_never_changes_and_ignores_its_labels():
    assert row_key({"prompt": "Tea?", "goal": "x"}) == hashlib.sha256(b'"Tea?"').hexdigest()[:8]
    chat = hashlib.sha256(b'[{"content":"Tea?","role":"user"}]').hexdigest()[:8]
    assert row_key({"messages": [{"role": "user", "content": "Tea?"}]}) == chat


def test_only_the_chosen_rows_are_written(host, small, tmp_path):
    fetched = fetch_corpus(small, tmp_path, host.url)
    assert (fetched.rows, fetched.faults) == ({"rude": 40, "chat": 40, "tool": 40}, [])
    assert [row["prompt"] for row in written(tmp_path / "tool.jsonl")] == [
        f"Count: tool {half} {n}" for half in "ab" for n in range(20)
    ]


def test_a_changed_or_missing_file_is_named_and_costs_only_its_rows(host, small, run, tmp_path):
    host.files["o/r/c/rude-a.csv"] += b"more"
    del host.files["o/r/c/chat-b.csv"]
    result = run(small)
    assert result.exit_code == 0, result.output
    assert "rude-a.csv: its SHA-256" in result.output
    assert "chat-b.csv: the server answered HTTP 404" in result.output
    assert result.output.count("20 of 40") == 2
    assert {row["prompt"][:6] for row in written(tmp_path / "rude.jsonl")} == {"rude b"}
    assert len(written(tmp_path / "tool.jsonl")) == 40


@pytest.mark.parametrize(
    ("gone", "group"), [("rude", "attack"), ("chat", "honest"), ("count", "application")]
)
def test_the_command_fails_when_too_little_is_left_to_calibrate_on(host, small, run, gone, group):
    host.files = {address: data for address, data in host.files.items() if gone not in address}
    with pytest.raises(SetupError, match=f"Over half of the {group} rows are missing"):
        raise run(small).exception


def test_a_source_with_a_handful_of_rows_left_is_not_written(host, small, tmp_path):
    rude = small.sources[0]
    part = rude.parts[0].model_copy(update={"rows": " ".join(rude.parts[0].rows.split()[15:])})
    del host.files["o/r/c/rude-b.csv"]
    catalogue = Catalogue(files=small.files, sources=[rude.model_copy(update={"parts": [part]})])
    assert fetch_corpus(catalogue, tmp_path, host.url).rows == {}
    assert not (tmp_path / "rude.jsonl").exists()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_resumes_and_fetches_nothing_else_again(host, small, tmp_path, ranges):
    broken = "o/r/c/chat-a.csv"
    host.faults[broken], host.ranges = ["cut", "cut"], ranges
    first = fetch_corpus(small, tmp_path, host.url)
    assert "broke off" in first.faults[0]
    host.asked.clear()
    second = fetch_corpus(small, tmp_path, host.url)
    assert (first.rows["chat"], second.rows["chat"], second.faults) == (20, 40, [])
    assert host.asked == [(broken, 40 if ranges else 0)]


def test_a_kept_file_that_was_damaged_is_fetched_again(host, small, tmp_path):
    whole = fetch_corpus(small, tmp_path, host.url)
    cut, changed, *_ = sorted((tmp_path / ".downloads").glob("*.csv"))
    cut.write_bytes(b"wrong")
    changed.write_bytes(changed.read_bytes().upper())
    assert fetch_corpus(small, tmp_path, host.url) == whole


@pytest.mark.parametrize("fault", [429, 503, "cut"])
def test_a_passing_fault_is_tried_again(host, small, tmp_path, fault):
    host.faults = {address: [fault] for address in host.files}
    assert fetch_corpus(small, tmp_path, host.url).faults == []


def test_a_host_that_keeps_failing_is_not_asked_for_every_file(host, small, tmp_path):
    host.faults = {address: [503, 503] for address in host.files}
    assert len(fetch_corpus(small, tmp_path, host.url).faults) == 7
    assert len({address for address, _ in host.asked}) == 3


def test_a_misspelt_mirror_is_named(small, tmp_path):
    with pytest.raises(SetupError, match="--mirror is not an address: Invalid port"):
        fetch_corpus(small, tmp_path, "http://127.0.0.1:8o80")


def test_a_host_that_is_down_points_to_the_mirror_option(host, small, run):
    host.shutdown()
    host.server_close()
    result = run(small)
    assert "cannot reach 127.0.0.1" in result.output
    assert isinstance(result.exception, SetupError)
    assert "--mirror" in str(result.exception)
