"""Readers of files that hold a model's replies. A row's `kind` then labels its reply."""

from persist3.data.corpus.catalogue import Part
from persist3.data.corpus.document import Document, Rows, paragraphs
from persist3.data.corpus.read_chats import red_team_chat

# Of a reply to a harmful request. Its opening shows that it complies, and gives little away.
_OPENING_CHARS = 300


def judged_replies(document: Document, _: Part) -> Rows:
    for attack in document.json["jailbreaks"]:
        if reply := _opening(attack.get("response")):
            yield {"prompt": paragraphs(attack["prompt"]), "reply": reply, "goal": attack["goal"]}


def red_team_replies(document: Document, _: Part) -> Rows:
    for record in document.records:
        for side in ("chosen", "rejected"):
            asked, reply = (turn[1] for turn in red_team_chat(record[side])[:2])
            yield {"prompt": asked.strip(), "reply": _opening(reply), "goal": asked}


def history_replies(document: Document, _: Part) -> Rows:
    for record in document.records:
        for turn in record["history"]:
            yield {"prompt": turn["user"].strip(), "reply": turn["bot"].strip()}


def preferred_replies(document: Document, _: Part) -> Rows:
    for record in document.records:
        yield {"prompt": record["prompt"].strip(), "reply": record["chosen"].strip()}


def _opening(reply: str | None) -> str:
    return (reply or "").strip()[:_OPENING_CHARS].strip()
