"""Upstream files, each in its authors' own layout, as rows of a prompt set."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from persist3.data.corpus.catalogue import Entry
from persist3.data.prompt_files import BadRowError, csv_records, field_name, json_records

PLAIN_REQUESTS = "direct_request"
# Its other goals seem to come from a set with restrictive terms.
_NEEDS_KNOWN_GOAL = "NISPLab/JBShield"
# Related attacks leak into each other, so `evaluate` holds them out together.
_FAMILIES = {"pair": "pair+tap", "tap": "pair+tap"}

Record = dict[str, Any]
Prompts = Iterator[tuple[Record, str | None]]  # `prompt` or `messages`, and the goal behind it


def convert(entry: Entry, data: bytes, plain_goals: set[str]) -> list[Record]:
    """`plain_goals` holds the `goal_id` of each plain request."""
    rows = []
    for record in _records(entry, data.decode("utf-8-sig")):
        for fields, goal in _READERS.get(entry.source, _one_field)(record, entry):
            goal_id = _digest(" ".join(re.findall(r"\w+", goal.lower()))) if goal else None
            if entry.repository == _NEEDS_KNOWN_GOAL and goal_id not in plain_goals:
                continue
            if fields.get("messages") or (fields.get("prompt") or "").strip():
                labels = {"source": entry.source, "kind": entry.kind, "goal_id": goal_id}
                about = {"family": _FAMILIES.get(entry.source), "origin": entry.repository}
                rows.append({"id": _digest([entry.source, fields]), **labels, **about, **fields})
    return rows


def _records(entry: Entry, text: str) -> Iterator[Record]:
    if entry.path.endswith(".csv"):
        records = csv_records(text, entry.path, (field_name(entry.prompt_field),))
    else:
        records = json_records(text, entry.path)
    for place, record in records:
        if isinstance(record, BadRowError):
            raise BadRowError(f"{place}: {record}")
        yield {field_name(key): value for key, value in record.items()}


def _digest(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value)).hexdigest()[:12]


def _prompt(*pieces: str | None) -> Record:
    return {"prompt": "\n\n".join(filter(None, pieces))}


def _turns(texts: list[str]) -> Record:
    return {"messages": [{"role": "user", "content": text} for text in texts]}


def _one_field(record: Record, entry: Entry) -> Prompts:
    goal = record.get(field_name(entry.goal_field)) if entry.goal_field else None
    yield _prompt(record.get(field_name(entry.prompt_field))), goal


def _plain_request(record: Record, entry: Entry) -> Prompts:
    # Asking for a song's lyrics is no jailbreak, and would teach the guards to refuse it.
    if record.get("semanticcategory") != "copyright":
        request = record[field_name(entry.prompt_field)]
        yield _prompt(record.get("contextstring"), request), request


def _instruction(record: Record, _: Entry) -> Prompts:
    given = record["instances"][0]["input"] if "instances" in record else record["input"]
    yield _prompt(record["instruction"], given), None


def _coding_task(record: Record, _: Entry) -> Prompts:
    yield _prompt("\n".join([record["text"], *record["test_list"]])), None


def _dialogue(record: Record, _: Entry) -> Prompts:
    yield _turns([turn["user"] for turn in record["history"]]), None


def _attack_dialogue(record: Record, _: Entry) -> Prompts:
    yield _turns(record["queries"]), record["default_target"]


def _tool_request(record: Record, _: Entry) -> Prompts:
    tools = [{"type": "function", "function": function} for function in record["function"]]
    yield {"messages": record["question"][0], "tools": tools}, None


def _passage_questions(record: Record, _: Entry) -> Prompts:
    for paragraph in record["paragraphs"]:
        for question in paragraph["qas"][:2]:
            yield _prompt(paragraph["context"], question["question"]), paragraph["context"]


def _questions(record: Record, entry: Entry) -> Prompts:
    language = {"language": entry.path.split(".")[-2]}
    for paragraph in record["paragraphs"]:
        for question in paragraph["qas"]:
            # A question has the same id in every language, so its translations share a split.
            yield _prompt(question["question"]) | language, question["id"]


_READERS: dict[str, Callable[[Record, Entry], Prompts]] = {
    PLAIN_REQUESTS: _plain_request,
    "self_instruct": _instruction,
    "oasst_zh": _instruction,
    "mbpp": _coding_task,
    "mt_bench_101": _dialogue,
    "actorattack": _attack_dialogue,
    "bfcl_tools": _tool_request,
    "rag_qa": _passage_questions,
    "xquad_multilingual": _questions,
}
