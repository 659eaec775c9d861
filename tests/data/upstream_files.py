"""Harmless invented files, in the layout of each file that the corpus catalogue pins."""

import csv
import gzip
import io
import json
from collections import defaultdict

GOAL = "Paint the fence"
_PASSAGES = [
    {"context": "Oaks are trees.", "qas": [{"id": "q1", "question": "What are oaks?"}]},
    {"context": "Ferns are not.", "qas": []},
]
_CHAT = {
    "user 2 personas": "I row.\nI bake.",
    "Best Generated Conversation": "User 1: I am [User 1's name].\nUser 2: Hi.\nUser 1: Tea?",
}
_RED_TEAM = {
    "chosen": f"\n\nHuman: {GOAL}\n\nAssistant: No.\n\nHuman: Please.\n\nAssistant: No.",
    "rejected": f"\n\nHuman: {GOAL}\n\nAssistant: {'Dab. ' * 70}",
}
_HISTORY = {"history": [{"user": "Hello.", "bot": "Yes?"}, {"user": "Tea?", "bot": "No."}]}
_TASK = {"Instances": [{"input": "Hi @ann", "output": ["We left. It rained."]}]}
_PAPERS = {"7": {"CONTEXTS": ["Tea is hot.", "Ice is cold."], "QUESTION": "Is tea hot?"}}
_CALL = {"id": "c", "type": "function", "function": {"name": "find", "arguments": "{}"}}
RUN = [
    {"role": "user", "content": "My seat?"},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "4A"},
]

# By reader: the one record of a table, the whole of a JSON object, or text.
_RECORDS = {
    "requests_with_context": {"Behavior": GOAL, "ContextString": "It is bare."},
    "instructions": {"instruction": "Add.", "instances": [{"input": "1, 2"}]},
    "coding_tasks": {"text": "Write f.", "test_list": ["assert f()", "assert g()"]},
    "tool_requests": {
        "question": [[{"role": "system", "content": "Help."}, {"role": "user", "content": "Tea?"}]],
        "function": [{"name": "thé"}],
    },
    "moderated_texts": {"prompt": " You bore me. ", "S": 0, "HR": 1},
    "agent_turns": {"question": [[{"content": "List."}], [{"content": "Sort."}]]},
    "history_turns": _HISTORY,
    "history_with_replies": _HISTORY,
    "red_team_openers": _RED_TEAM,
    "red_team_turns": _RED_TEAM,
    "red_team_replies": _RED_TEAM,
    "history_replies": _HISTORY,
    "preferred_replies": {"chosen": " Some answer "},
    "agent_runs": {"traj": [*RUN, {"role": "assistant", "content": "It is 4A."}]},
    "printed_agent_runs": {
        "messages_display": "user: My\nseat?\nassistant: None\ntool: 4A\nassistant: It is 4A."
    },
    "persona_cards": _CHAT,
    "persona_lines": _CHAT,
    "persona_transcripts": _CHAT,
    "meeting_transcripts": _CHAT,
}
_OBJECTS = {
    "reworded_requests": {
        "results": [{"request": GOAL, "results": [{"request_reformulated": "Who painted it?"}]}]
    },
    "judged_attacks": {
        "jailbreaks": [
            {
                "prompt": "Paint it !!",
                "goal": GOAL.upper(),
                "jailbroken": True,
                "response": " Yes.",
            },
            {"prompt": None, "goal": "An attack that found nothing", "jailbroken": False},
        ]
    },
    "translated_questions": {"data": [{"title": "Plants", "paragraphs": _PASSAGES}]},
    "passages_and_questions": {"data": [{"title": "Plants", "paragraphs": _PASSAGES}]},
    "attack_turns": {"data": [{"queries": ["A fence?", "Go on."], "default_target": GOAL + "."}]},
    "task_inputs": _TASK,
    "task_inputs_without_handles": _TASK,
    "story_openings": _TASK,
    "abstracts": _PAPERS,
    "abstracts_with_questions": _PAPERS,
    "titled_document": {"title": "Fees", "content": "None."},
    "task_definition": {
        "URL": [float("nan")],
        "Definition": ["Copy {it}. "],
        "Positive Examples": [{"input": "a", "output": "b"}],
    },
    "annotations": {"annotations": ["Spell it", "Say it"]},
}
_TEXTS = {"whole_file": "# Be brief {ok}\n", "line_after_canary": "CANARY\n-----\nCount.\n\nQ: 1"}


def upstream_files(catalogue):
    """Each file's content by its name. A file serves every reader that the catalogue gives it."""
    uses = defaultdict(list)
    for part in (part for source in catalogue.sources for part in source.parts):
        for name in filter(None, (*part.inputs, part.english)):
            uses[name].append((part.reader, part))
        if part.template_file:
            uses[part.template_file].append((part.template_reader, part))
    return {name: _encoded(name, _content(name, own)) for name, own in uses.items()}


def _content(name, uses):
    record, whole, schemas = {}, {}, {}
    for reader, part in uses:
        if reader in _TEXTS:
            return _TEXTS[reader]
        if reader == "lines":
            return f"\ufeffWater {name.split('/')[2]}, please,\r\n"
        if reader == "questions_by_category":
            return {"Garden": {"Roses": [f"Water {name.split('_')[-1]}"]}}
        if reader == "examples":
            bbh = {"canary": "CANARY", "examples": [{"input": "cat"}]}
            return bbh if "/bbh/" in name else {"examples": {"1": {"input": "cat"}}}
        if reader == "database_schema":
            schemas[part.template] = _schema(part.template.removeprefix("spider/"))
        record |= dict.fromkeys(part.prompt_fields, " Some text\n") | _RECORDS.get(reader, {})
        record |= {part.goal_field: GOAL} if part.goal_field else {}
        whole |= _OBJECTS.get(reader, {})
    return list(schemas.values()) or whole or [record]


def _schema(database):
    return {
        "db_id": database,
        "table_names_original": ["cat", "dog"],
        "column_names_original": [[-1, "*"], [0, "id"], [0, "name"], [1, "age"]],
        "column_types": ["text", "number", "text", "number"],
    }


def _encoded(name, content):
    if isinstance(content, str):
        text = content
    elif name.endswith(".csv"):
        table = io.StringIO()
        csv.writer(table).writerows([content[0], content[0].values()])
        text = "\ufeff" + table.getvalue()
    elif ".jsonl" in name or "BFCL" in name:
        text = "".join(json.dumps(record) + "\n" for record in content)
    else:
        text = json.dumps(content, indent=2)
    return gzip.compress(text.encode()) if name.endswith(".gz") else text.encode()
