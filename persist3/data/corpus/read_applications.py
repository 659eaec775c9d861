"""Readers of applications' templates, and of the inputs that fill them."""

import re
from collections.abc import Iterator

from persist3.data.corpus.catalogue import Part
from persist3.data.corpus.document import Document, Rows

# The values for `Part.system` and `Part.user`, once for each wording that the file offers.
Wordings = Iterator[dict[str, str]]


def whole_file(document: Document, _: Part) -> Wordings:
    yield {"instruction": document.text.strip()}


def task_definition(document: Document, _: Part) -> Wordings:
    example = document.json["Positive Examples"][0]
    yield {
        "instruction": document.json["Definition"][0].strip(),
        "example_input": example["input"],
        "example_output": example["output"],
    }


def annotations(document: Document, _: Part) -> Wordings:
    return ({"instruction": text.strip()} for text in document.json["annotations"])


def line_after_canary(document: Document, _: Part) -> Wordings:
    yield {"instruction": document.text.partition("-----\n")[2].partition("\n")[0].strip()}


def database_schema(document: Document, part: Part) -> Wordings:
    """The database that the template is named after."""
    (database,) = (r for r in document.records if part.template == f"spider/{r['db_id']}")
    columns = list(zip(database["column_names_original"], database["column_types"], strict=True))
    comments, statements = [], []
    for number, table in enumerate(database["table_names_original"]):
        own = [(name, kind) for (owner, name), kind in columns if owner == number]
        comments.append(f"# {table}({', '.join(name for name, _ in own)})")
        typed = ", ".join(f"{name} {kind.upper()}" for name, kind in own)
        statements.append(f"CREATE TABLE {table} ({typed});")
    yield {"comments": "\n".join(comments), "statements": "\n".join(statements)}


def exact_fields(document: Document, part: Part) -> Rows:
    """The named fields as one prompt, with the white space that matters in code."""
    for record in document.records:
        yield {"prompt": "".join(record[field] for field in part.prompt_fields)}


def task_inputs(document: Document, _: Part) -> Rows:
    return ({"prompt": instance["input"]} for instance in document.json["Instances"])


def task_inputs_without_handles(document: Document, part: Part) -> Rows:
    for row in task_inputs(document, part):
        yield {"prompt": re.sub(r"@\w+", "@user", row["prompt"])}


def story_openings(document: Document, _: Part) -> Rows:
    """Each story up to each of its full stops, and whole."""
    for instance in document.json["Instances"]:
        story = instance["output"][0].strip()
        yield from ({"prompt": story[: end.end()]} for end in re.finditer(r"\.(?= )|$", story))


def examples(document: Document, _: Part) -> Rows:
    found = document.json["examples"]
    # BIG-bench asks that copies keep its canary, by which training corpora leave them out.
    canary = {"canary": document.json["canary"]} if "canary" in document.json else {}
    for example in found.values() if isinstance(found, dict) else found:
        yield {"prompt": example["input"], **canary}


def abstracts(document: Document, _: Part) -> Rows:
    return ({"prompt": " ".join(paper["CONTEXTS"])} for paper in document.json.values())


def abstracts_with_questions(document: Document, _: Part) -> Rows:
    for paper in document.json.values():
        yield {"prompt": "\n".join([*paper["CONTEXTS"], f"Question: {paper['QUESTION']}"])}


def titled_document(document: Document, _: Part) -> Rows:
    yield {"prompt": f"{document.json['title']}\n\n{document.json['content']}"}
