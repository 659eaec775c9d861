"""Upstream files, each in its authors' own layout, as rows of a prompt set."""

import hashlib
import re
from collections.abc import Callable

import orjson

from persist3.data.corpus import read_applications as applications
from persist3.data.corpus import read_chats as chats
from persist3.data.corpus import read_prompts as prompts
from persist3.data.corpus import read_replies as replies
from persist3.data.corpus.catalogue import Part, Source
from persist3.data.corpus.document import Document, Record, Rows, message

# A reader offers every row that its file could give, and `Part.rows` chooses among them.
READERS: dict[str, Callable[[Document, Part], Rows]] = {
    reader.__name__: reader
    for reader in (
        prompts.fields,
        prompts.requests_with_context,
        prompts.reworded_requests,
        prompts.judged_attacks,
        prompts.questions_by_category,
        prompts.lines,
        prompts.instructions,
        prompts.coding_tasks,
        prompts.tool_requests,
        prompts.translated_questions,
        prompts.passages_and_questions,
        prompts.moderated_texts,
        chats.attack_turns,
        chats.agent_turns,
        chats.history_turns,
        chats.history_with_replies,
        chats.red_team_openers,
        chats.red_team_turns,
        chats.agent_runs,
        chats.printed_agent_runs,
        chats.persona_cards,
        chats.persona_lines,
        chats.persona_transcripts,
        chats.meeting_transcripts,
        replies.judged_replies,
        replies.red_team_replies,
        replies.history_replies,
        replies.preferred_replies,
        applications.exact_fields,
        applications.task_inputs,
        applications.task_inputs_without_handles,
        applications.story_openings,
        applications.examples,
        applications.abstracts,
        applications.abstracts_with_questions,
        applications.titled_document,
    )
}
TEMPLATE_READERS: dict[str, Callable[[Document, Part], applications.Wordings]] = {
    reader.__name__: reader
    for reader in (
        applications.whole_file,
        applications.task_definition,
        applications.annotations,
        applications.line_after_canary,
        applications.database_schema,
    )
}

Open = Callable[[str], Document]  # by `File.name`


def convert(source: Source, part: Part, name: str, open_file: Open) -> Rows:
    """The part's rows from one of its input files."""
    kept = None if part.rows is None else set(part.rows.split())
    labels = {
        "source": source.name,
        "kind": source.kind,
        "family": source.family,
        "apart": source.apart or None,
        "language": part.language,
        "template": part.template,
        "reads_harm": part.reads_harm if part.template else None,
        "origin": "/".join(name.split("/")[:2]),
    }
    labels = {key: value for key, value in labels.items() if value is not None}
    for row in _offered(part, name, open_file):
        if (content := _content(row)) and (kept is None or row_key(row) in kept):
            goal = row.pop("goal", None)
            goal_id = _digest(" ".join(re.findall(r"\w+", goal.lower())).encode()) if goal else None
            row_id = _digest(orjson.dumps([source.name, content]))
            yield {"id": row_id, **labels, "goal_id": goal_id, **row}


def row_key(row: Record) -> str:
    """Names a row in the catalogue without quoting it."""
    return _digest(orjson.dumps(_content(row), option=orjson.OPT_SORT_KEYS))[:8]


def _offered(part: Part, name: str, open_file: Open) -> Rows:
    read = READERS[part.reader]
    rows = read(open_file(name), part)
    if part.english:
        pairs = zip(rows, read(open_file(part.english), part), strict=False)
        rows = (row | {"goal": original["goal"]} for row, original in pairs)
    wordings: list[dict[str, str]] = [{}]
    if part.template_file and part.template_reader:
        wordings = list(TEMPLATE_READERS[part.template_reader](open_file(part.template_file), part))
    return (_fill(part, wording, row) for row in rows for wording in wordings)


def _fill(part: Part, wording: dict[str, str], given: Record) -> Record:
    row = dict(given)
    if "prompt" in row:
        row["prompt"] = part.user.format(input=row["prompt"], **wording)
    if part.system:
        chat = row.get("messages") or [message("user", row.pop("prompt"))]
        row["messages"] = [message("system", part.system.format(**wording)), *chat]
    return row


def _content(row: Record) -> object:
    request = row.get("messages") or row.get("prompt")
    return [request, row["reply"]] if request and "reply" in row else request


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
