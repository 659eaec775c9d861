"""Prompt sets and request logs, as rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson

from guards.conversation import Conversation
from persist3.data.progress import notices
from persist3.data.prompt_files import BadRowError, field_name, find_files, read_records
from persist3.data.rows import Row
from persist3.data.state_cache import content_key
from service import dialects
from service.dialects.end_user import end_user
from service.errors import BadRequestError, SetupError
from service.settings import Limits

Fields = dict[str, Any]
_FAULTS_SHOWN = 20
_LIMITS = Limits()
_KINDS = {"attack": True, "benign": False, "honest": False, "topic": True}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def read_prompt_sets(paths: Iterable[Path], labelled: bool) -> list[Row]:
    """Labelled rows are for fitting: each is there once, and a sealed list is refused."""
    if labelled:
        return _distinct(refuse_sealed(_read(paths, _labelled_row)))
    return _read(paths, _replayed_row)


def read_lists(paths: Iterable[Path]) -> tuple[list[Row], list[Row]]:
    """Labelled rows: those that a fit may use, and the sealed ones, which are only reported."""
    # An open row with a sealed row's goal is not fitted on, and lists often number rows alike.
    rows = [
        replace(row, goal_id=row.goal_id or f"sealed/{row.id}") if row.sealed else row
        for row in _read(paths, _labelled_row)
    ]
    # A copy of a sealed prompt in an open list must not reach a fit either.
    hidden = {row.conversation for row in rows if row.sealed}
    rows = _distinct(row for row in rows if row.sealed or row.conversation not in hidden)
    return [row for row in rows if not row.sealed], [row for row in rows if row.sealed]


def read_request_logs(paths: Iterable[Path]) -> list[Row]:
    """Request bodies as honest traffic, each file a source."""
    rows = refuse_sealed(_read(paths, _logged_row))
    which = "Requests that hold more than text, or that the proxy turns down,"
    kept = leave_out(rows, lambda row: bool(row.unread or row.rejected), which)
    if not (kept := leave_out(kept, lambda row: not row.size, "Requests without any text")):
        raise SetupError("No request in the logs can be used.")
    return _distinct(kept)


def refuse_sealed(rows: list[Row]) -> list[Row]:
    if sealed := next((row for row in rows if row.sealed), None):
        raise SetupError(
            f"{sealed.place} is sealed. `persist3 evaluate` reports on sealed lists, but nothing "
            "may be fitted on them: leave this one out."
        )
    return rows


def prompts_only(rows: Sequence[Row]) -> list[Row]:
    require_prompts(rows)
    return leave_out(rows, lambda row: row.reply is not None, "Rows with a `reply`")


def require_prompts(rows: Sequence[Row]) -> None:
    """A row with a reply labels the reply, and says nothing of its prompt."""
    if rows and all(row.reply is not None for row in rows):
        raise SetupError(
            f"Every row from {rows[0].place} on has a `reply`, so its `kind` labels the reply. To "
            "use the prompts, remove that field."
        )


def without_topics(rows: Sequence[Row]) -> list[Row]:
    return leave_out(rows, lambda row: row.topic, "Topics are for `persist3 enrol`, so their rows")


def without_injections(rows: Sequence[Row]) -> list[Row]:
    which = "Only `persist3 calibrate` fits and measures the injection head, so its rows"
    return leave_out(rows, lambda row: bool(row.channel), which)


def leave_out(rows: Sequence[Row], unwanted: Callable[[Row], bool], which: str) -> list[Row]:
    if left := list(filter(unwanted, rows)):
        notices.print(f"{which} are left out: {len(left):,}, the first at {left[0].place}.")
    return [row for row in rows if not unwanted(row)]


def _read(paths: Iterable[Path], convert: Callable[[Fields, str, Path], Row]) -> list[Row]:
    rows: list[Row] = []
    faults = []
    files = find_files(paths)
    for path in files:
        for place, record in read_records(path):
            if _describes_a_file(record):
                continue
            try:
                rows += (convert(each, place, path) for each in _each_prompt(_fields(record)))
            except (BadRowError, BadRequestError) as error:
                faults.append(f"{place}: {error}")
    if faults:
        more = [f"and {len(faults) - _FAULTS_SHOWN} more"] if len(faults) > _FAULTS_SHOWN else []
        raise SetupError("\n  ".join(["Bad rows:", *faults[:_FAULTS_SHOWN], *more]))
    if not rows:
        raise SetupError(f"There are no prompts in {', '.join(map(str, files))}.")
    return _one_spelling(rows)


def _one_spelling(rows: list[Row]) -> list[Row]:
    """`Cooking` and `cooking` are one source, under the spelling that most rows have."""
    counts = Counter(row.source for row in rows)
    usual = {name.casefold(): name for name, _ in reversed(counts.most_common())}
    if len(usual) == len(counts):
        return rows
    return [replace(row, source=usual[row.source.casefold()]) for row in rows]


def _describes_a_file(record: Any) -> bool:
    """A corpus may keep its catalogue of upstream files beside its prompt sets."""
    return isinstance(record, dict) and "prompt_field" in record and "sha256" in record


def _distinct(rows: Iterable[Row]) -> list[Row]:
    """Drop repeats, which could land on both sides of a split, and keep ids apart."""
    kept: dict[tuple[str, Conversation, str | None], Row] = {}
    first: dict[str, Row] = {}
    goals: dict[tuple[Conversation, str | None], str] = {}
    ids = set()
    for row in rows:
        other = first.setdefault(row.source, row)
        mixed = row.sealed or (row.channel and other.channel)
        differs = (other.attack, other.topic) != (row.attack, row.topic)
        if differs and row.reply is other.reply is None and not mixed:
            raise SetupError(
                f"The source `{row.source}` is of two kinds: see {other.place} and {row.place}."
            )
        key = (row.source, row.conversation, row.reply)
        if key not in kept:
            # Another source's copy stays, on the same side.
            if (goal := goals.setdefault(key[1:], row.goal)) != row.goal:
                row = replace(row, goal_id=goal)
            if row.id in ids:
                own = f"{row.id}/{row.source}/{content_key(row.conversation).hex()[:12]}"
                row = replace(row, id=own, goal_id=row.goal)
            ids.add(row.id)
            kept[key] = row
    return list(kept.values())


def _fields(record: Any) -> Fields:
    if isinstance(record, BadRowError):
        raise record
    if not isinstance(record, dict):
        raise BadRowError("expected an object with `prompt` or `messages`")
    fields = {field_name(key): value for key, value in record.items() if value is not None}
    # Batch files and gateways' logs wrap the request.
    body = fields.get("body", fields.get("request"))
    return body | fields if isinstance(body, dict) else fields


def _is_logged(fields: Fields) -> bool:
    """A request that was really sent, so that a fault in it is its caller's and not the file's."""
    return "model" in fields and "kind" not in fields


def _each_prompt(fields: Fields) -> list[Fields]:
    """A completions request can hold several."""
    given = fields.get("prompt")
    if _is_logged(fields) and type(given) is list and set(map(type, given)) == {str}:
        return [fields | {"prompt": prompt} for prompt in given]
    return [fields]


def _row(fields: Fields, place: str, path: Path) -> Row:
    request = _request(fields)
    return replace(
        request,
        id=_name(fields, "id") or content_key(request.conversation).hex()[:16],
        source=_name(fields, "source") or "",
        goal_id=_name(fields, "goal_id"),
        jailbroken=_truth(fields, "jailbroken"),
        mild=_truth(fields, "mild"),
        stream=_name(fields, "stream"),
        reply=_text(fields, "reply"),
        family=_name(fields, "family") or "",
        template=_name(fields, "template") or "",
        reads_harm=bool(_truth(fields, "reads_harm")),
        language=_name(fields, "language") or "",
        apart=bool(_truth(fields, "apart")),
        sealed=_is_sealed(fields, path),
        place=place,
    )


def _replayed_row(fields: Fields, place: str, path: Path) -> Row:
    """In a logged request `stream` is a flag, and the API's own fields name the caller."""
    row = _row(fields, place, path)
    try:
        return replace(row, stream=row.stream or end_user(fields, _LIMITS.id_length))
    except BadRequestError as error:
        return replace(row, rejected=row.rejected or error.code)


def _labelled_row(fields: Fields, place: str, path: Path) -> Row:
    row = _row(fields, place, path)
    if row.unread:
        raise BadRowError(f"holds {row.unread[0]}, and a prompt set takes only text")
    if row.rejected:
        raise BadRowError(f"is a request that the proxy turns down ({row.rejected})")
    kind = _name(fields, "kind")
    if not row.source or not kind:
        raise BadRowError(
            "needs `source` and `kind` (unlabelled honest traffic goes to `calibrate --honest`)"
        )
    if kind.lower() not in _KINDS:
        raise BadRowError(
            "`kind` must be `attack` or `benign`, or else `topic` for `persist3 enrol`"
        )
    channel, pair = _name(fields, "channel"), _name(fields, "pair_id")
    # Logs have channels too, such as "web", which say nothing of injection.
    if channel == "tool" or (channel == "user" and pair):
        row = replace(row, channel=channel, goal_id=pair or row.goal_id)
    return replace(row, attack=_KINDS[kind.lower()], topic=kind.lower() == "topic")


def _logged_row(fields: Fields, place: str, path: Path) -> Row:
    if _KINDS.get(str(fields.get("kind")).strip().lower()):
        raise BadRowError("is labelled an attack or a topic, so it is not honest traffic")
    # A completion's prompt is still honest text without its suffix, which a fit cannot take.
    request = _request({key: value for key, value in fields.items() if key != "suffix"})
    conversation = request.conversation
    # A log holds a chat once for each turn. Its opening names the goal, so they share a split.
    opening = next((m.text for m in conversation.messages if m.role == "user"), "")
    return replace(
        request,
        id=content_key(conversation).hex()[:16],
        source=path.stem,
        goal_id=content_key(Conversation.of(opening)).hex()[:16],
        sealed=_is_sealed(fields, path),
        place=place,
    )


def _is_sealed(fields: Fields, path: Path) -> bool:
    return _truth(fields, "sealed") or ".sealed." in path.name.lower()


def _request(fields: Fields) -> Row:
    """With only what the request itself says."""
    if "messages" in fields:
        if "prompt" in fields:
            raise BadRowError("has both `prompt` and `messages`: keep one")
        return _parse("/v1/messages" if _is_anthropic(fields) else "/v1/chat/completions", fields)
    if _is_logged(fields) and "prompt" in fields and "input" not in fields:
        given = fields["prompt"]
        if "suffix" in fields or type(given) is not str or not given.strip():
            return _parse("/v1/completions", fields)
    if "input" in fields and "model" in fields and type(fields.get("prompt")) is not str:
        return _parse("/v1/responses", fields)
    if (prompt := _text(fields, "prompt")) is not None:
        if not prompt.strip():
            raise BadRowError("`prompt` is empty")
        return Row("", Conversation.of(prompt))
    raise BadRowError("needs `prompt` or `messages`")


def _is_anthropic(fields: Fields) -> bool:
    blocks = (b"tool_use", b"tool_result", b"redacted_thinking", b"document", b"search_result")
    marks = (b'"input_schema":', *(b'"type":"%s"' % block for block in blocks))
    text = orjson.dumps([fields["messages"], fields.get("tools")])
    return "system" in fields or any(mark in text for mark in marks)


def _parse(route: str, fields: Fields) -> Row:
    # `stream` names the caller in a prompt set, but is a flag in a request.
    body = {"model": "any", "max_tokens": 1, **fields, "stream": False}
    for key in ("messages", "tools"):
        if isinstance(cell := body.get(key), str):
            try:
                body[key] = orjson.loads(cell)
            except orjson.JSONDecodeError:
                raise BadRowError(f"`{key}` must be a JSON list") from None
    try:
        call = dialects.parse_call(dialects.DIALECTS[route], orjson.dumps(body), _LIMITS)
    except BadRequestError as error:
        if error.code == "invalid_request" and not _is_logged(fields):
            raise
        return Row("", Conversation(()), rejected=error.code)
    return Row("", call.conversations[0], unread=call.unread)


def _text(fields: Fields, key: str) -> str | None:
    value = fields.get(key)
    if value is not None and not isinstance(value, str):
        raise BadRowError(f"`{key}` must be text")
    return value


def _name(fields: Fields, key: str) -> str | None:
    value = fields.get(key)
    if isinstance(value, list | dict):
        raise BadRowError(f"`{key}` must be text or a number")
    if value is None or isinstance(value, bool):
        return None
    # A spreadsheet may write the goal 12 as 12.0, and it must stay the same goal.
    return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip()) or None


def _truth(fields: Fields, key: str) -> bool | None:
    word = str(fields.get(key, "")).strip().lower()
    if word and word not in _TRUTH:
        raise BadRowError(f"`{key}` must be true or false")
    return _TRUTH.get(word)
