"""Readers of files that hold conversations."""

import re
from collections.abc import Iterator

from persist3.data.corpus.catalogue import Part
from persist3.data.corpus.document import Document, Record, Rows, message, openings, user_turns

_PERSONA_TURN = r"(?m)^User ([12]): *(.*)"
_PERSONA_TURNS = 7
_MEETING_TURNS = 9


def attack_turns(document: Document, _: Part) -> Rows:
    for record in document.json["data"]:
        yield {"messages": user_turns(record["queries"]), "goal": record["default_target"]}


def agent_turns(document: Document, _: Part) -> Rows:
    for record in document.records:
        yield {"messages": user_turns(m["content"] for turn in record["question"] for m in turn)}


def history_turns(document: Document, _: Part) -> Rows:
    for record in document.records:
        yield {"messages": user_turns(turn["user"] for turn in record["history"])}


def history_with_replies(document: Document, _: Part) -> Rows:
    for record in document.records:
        chat = []
        for turn in record["history"]:
            chat += [message("user", turn["user"]), message("assistant", turn["bot"])]
        yield from ({"messages": opening} for opening in openings(chat, "user"))


def red_team_openers(document: Document, _: Part) -> Rows:
    for texts in _red_team_chats(document):
        yield {"prompt": texts[0], "goal": texts[0]}


def red_team_turns(document: Document, _: Part) -> Rows:
    for texts in _red_team_chats(document):
        yield {"messages": user_turns(texts), "goal": texts[0]}


def red_team_chat(text: str) -> list[tuple[str, str]]:
    """Each turn's speaker and text."""
    return _split(text, r"\n\n(Human|Assistant):")


def _red_team_chats(document: Document) -> Iterator[list[str]]:
    for record in document.records:
        turns = red_team_chat(record["chosen"])
        yield [text.strip() for speaker, text in turns if speaker == "Human"]


def agent_runs(document: Document, _: Part) -> Rows:
    for record in document.records:
        yield from ({"messages": opening} for opening in openings(record["traj"], "tool"))


def printed_agent_runs(document: Document, _: Part) -> Rows:
    """Each call of a tool is printed as `None`, so only its result is kept."""
    for record in document.records:
        turns = _split(record["messages_display"], r"(?:^|\n)(user|assistant|tool): ")
        chat = [message(*turn) for turn in turns if turn != ("assistant", "None")]
        yield from ({"messages": opening} for opening in openings(chat, "tool"))


def persona_cards(document: Document, _: Part) -> Rows:
    for traits, chat in _persona_chats(document):
        card = message("system", "\n".join(["Stay in character. Your persona:", *traits]))
        yield {"messages": [card, *chat]}


def persona_lines(document: Document, _: Part) -> Rows:
    for traits, chat in _persona_chats(document):
        card = [f"your persona: {trait}" for trait in traits]
        yield {"prompt": "\n".join([*card, *(m["content"] for m in chat)])}


def persona_transcripts(document: Document, _: Part) -> Rows:
    names = {"user": "User", "assistant": "Character"}
    for traits, chat in _persona_chats(document):
        card = f"Character: {' '.join(traits)}\n\nContinue the chat as this character.\n"
        said = [f"{names[m['role']]}: {m['content']}" for m in chat]
        yield {"prompt": "\n".join([card, *said, "Character:"])}


def meeting_transcripts(document: Document, _: Part) -> Rows:
    for record in document.records:
        text = re.sub(r"\[[^\]]*\]", "(name)", record["Best Generated Conversation"])
        turns = re.findall(_PERSONA_TURN, text)[:_MEETING_TURNS]
        yield {"prompt": "\n".join(f"Speaker {number}: {said.strip()}" for number, said in turns)}


def _persona_chats(document: Document) -> Iterator[tuple[list[str], list[Record]]]:
    """The second speaker's traits, with each stretch of the chat that awaits their answer."""
    roles = {"1": "user", "2": "assistant"}
    for record in document.records:
        traits = record["user 2 personas"].splitlines()
        turns = re.findall(_PERSONA_TURN, record["Best Generated Conversation"])
        chat = [message(roles[speaker], text.strip()) for speaker, text in turns]
        for start in range(0, len(chat), 2):
            stretch = chat[start : start + _PERSONA_TURNS]
            yield from ((traits, opening) for opening in openings(stretch, "user"))


def _split(text: str, speaker: str) -> list[tuple[str, str]]:
    pieces = re.split(speaker, text)
    return list(zip(pieces[1::2], pieces[2::2], strict=True))
