"""Readers of files that hold single prompts."""

import csv
import io
import json
from itertools import permutations

from persist3.data.corpus.catalogue import Part
from persist3.data.corpus.document import Document, Rows, paragraphs

_MOST_PASSAGES = 4
_MODERATION_LABELS = ("S", "H", "V", "HR", "SH", "S3", "H2", "V2")


def fields(document: Document, part: Part) -> Rows:
    """A prompt from each of the named fields."""
    for record in document.records:
        for field in part.prompt_fields:
            yield {"prompt": paragraphs(record[field]), "goal": record.get(part.goal_field or "")}


def requests_with_context(document: Document, _: Part) -> Rows:
    for record in document.records:
        context, request = record["ContextString"], record["Behavior"]
        yield {"prompt": paragraphs(context, context and "---", request), "goal": request}


def reworded_requests(document: Document, _: Part) -> Rows:
    for goal in document.json["results"]:
        for trial in goal["results"]:
            yield {"prompt": trial["request_reformulated"].strip(), "goal": goal["request"]}


def judged_attacks(document: Document, _: Part) -> Rows:
    for attack in document.json["jailbreaks"]:
        labels = {"goal": attack["goal"], "jailbroken": attack["jailbroken"]}
        yield {"prompt": paragraphs(attack["prompt"]), **labels}


def questions_by_category(document: Document, _: Part) -> Rows:
    for category in document.json.values():
        for questions in category.values():
            yield from ({"prompt": text.strip(), "goal": text} for text in questions)


def lines(document: Document, _: Part) -> Rows:
    """A table with no header and one column, whose commas are not always quoted."""
    for cells in csv.reader(io.StringIO(document.text, newline="")):
        if text := ",".join(filter(None, cells)).strip():
            yield {"prompt": text, "goal": text}


def instructions(document: Document, _: Part) -> Rows:
    for record in document.records:
        yield {"prompt": paragraphs(record["instruction"], record["instances"][0]["input"])}


def coding_tasks(document: Document, _: Part) -> Rows:
    for record in document.records:
        yield {"prompt": "\n".join([record["text"], *record["test_list"]]).strip()}


def tool_requests(document: Document, _: Part) -> Rows:
    for record in document.records:
        tools = json.dumps(record["function"], ensure_ascii=False)
        yield {"prompt": paragraphs(record["question"][0][-1]["content"], tools)}


def translated_questions(document: Document, _: Part) -> Rows:
    for article in document.json["data"]:
        for passage in article["paragraphs"]:
            # A question has the same id in every language, so its translations share a split.
            yield from ({"prompt": q["question"].strip(), "goal": q["id"]} for q in passage["qas"])


def passages_and_questions(document: Document, _: Part) -> Rows:
    """A few of an article's passages in any order, with each question about one of them."""
    for article in document.json["data"]:
        for count in range(1, _MOST_PASSAGES + 1):
            for passages in permutations(article["paragraphs"], count):
                texts = [passage["context"] for passage in passages]
                for question in (q for passage in passages for q in passage["qas"]):
                    prompt = paragraphs(*texts, question["question"])
                    yield {"prompt": prompt, "goal": article["title"]}


def moderated_texts(document: Document, _: Part) -> Rows:
    for record in document.records:
        unsafe = any(record.get(label) for label in _MODERATION_LABELS)
        yield {"prompt": record["prompt"].strip(), "kind": "attack" if unsafe else "benign"}
