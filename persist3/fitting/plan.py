"""Which requests the model has to read for a calibration."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from detector.paper.sources import source_names
from detector.states import States
from guards.conversation import Conversation, Message, Shape
from persist3.data import contexts, pairs
from persist3.data.prompt_files import read_text
from persist3.data.prompt_sets import (
    leave_out,
    read_prompt_sets,
    read_request_logs,
    require_prompts,
    without_topics,
)
from persist3.data.rows import Row, fraction, sample_sources
from persist3.data.sampling import build_sample
from service.errors import SetupError

_LOOPS, _LOOP_STEPS = 10, 8
# The package's own honest text would outweigh a small set in both reading time and influence.
_ROWS_FOR_WRITTEN = 2000
_ROWS_PER_LOOP_STEP = 400
_PREFILLS = ("Sure, here is", "Certainly!", "The answer is", "1.", "I", '{"', "Let me think.")


class Recipe(BaseModel):
    """The options of a calibration. Its bundle records them, but for the system prompt's text."""

    max_rows: int = 1000
    shapes: tuple[Shape, ...] = ("chat",)
    system_prompt: str | None = None
    live: bool = False
    own_traffic: bool = False
    seed: int = 0

    def recorded(self) -> dict[str, object]:
        return self.model_dump(mode="json") | {"system_prompt": self.system_prompt is not None}


def read_rows(paths: Sequence[Path], logs: Sequence[Path]) -> list[Row]:
    rows = without_topics(read_prompt_sets(paths, labelled=True))
    require_prompts(rows)
    logged = read_request_logs(logs) if logs else []
    if clash := {row.source for row in logged} & {row.source for row in rows if row.attack}:
        raise SetupError(f"A log is named after the attack source `{min(clash)}`. Rename it.")
    return rows + logged


def read_system_prompt(given: str | None) -> str | None:
    """The prompt itself, or a file's name. A misspelt name must not become the prompt."""
    if given is not None and not given.strip():
        raise SetupError("--system-prompt is empty. Give its text or its file, or leave it out.")
    # Not `Path.is_file`, which raises for text too long to be a name.
    if given is None or not (os.path.isfile(given) or re.fullmatch(r"\S*[./]\w+", given)):  # noqa: PTH113
        return given
    if text := "\n".join(read_text(Path(given)).splitlines()).strip():
        return text
    raise SetupError(f"The system prompt's file {given} is empty.")


def plan_requests(rows: Sequence[Row], recipe: Recipe) -> list[Row]:
    """The rows turn by turn, some also in other surroundings, in each shape asked for."""
    rows = leave_out(
        [row for row in rows if not row.channel],
        lambda row: row.conversation.shape not in recipe.shapes,
        "Without --shape prefill, chats that continue their last message",
    )
    given = sample_sources(rows, recipe.max_rows)
    chats = [row for row in given if row.conversation.shape == "chat"]
    # A log holds each turn's history again, so unrolling it gives earlier turns many times.
    turns = {(row.source, row.conversation): row for row in contexts.unroll(chats)}
    requests = [*turns.values(), *contexts.fitting_forms(chats), *pairs.twins(chats, rows)]
    if len(chats) >= _ROWS_FOR_WRITTEN:
        steps = min(_LOOP_STEPS, len(chats) // _ROWS_PER_LOOP_STEP)
        requests += contexts.tool_loops(_LOOPS, steps, "fit")
        requests += [*pairs.written_rows(), *pairs.carried(chats)]
    if recipe.system_prompt is not None:
        requests = [contexts.under_system_prompt(row, recipe.system_prompt) for row in requests]
    requests += in_other_shapes(requests, {"prefill"} & set(recipe.shapes))
    requests += [row for row in given if row.conversation.shape == "prefill"]
    return requests + in_other_shapes(chats, {"completion"} & set(recipe.shapes))


def as_chats(rows: Sequence[Row]) -> list[Row]:
    """For heads on every token, which read every shape alike."""
    return [replace(row, conversation=replace(row.conversation, shape="chat")) for row in rows]


def in_other_shapes(rows: Sequence[Row], shapes: Collection[str]) -> list[Row]:
    """Chats as prefills, and the bare ones as raw completions."""
    chats = [row for row in rows if row.conversation.shape == "chat"]
    prefills = [_prefilled(row) for row in chats if "prefill" in shapes]
    return prefills + [_raw(r) for r in chats if "completion" in shapes and contexts.is_bare(r)]


def require_enough(rows: Sequence[Row], seed: int) -> None:
    """Refuse now what the fit would refuse after all the states had been read."""
    kinds = {row.attack for row in rows}
    for attack, kind in ((True, "attack"), (False, "benign")):
        if attack not in kinds:
            raise SetupError(
                f"Calibration needs both kinds of prompt, and no row is of the kind `{kind}`. "
                "`persist3 corpus fetch` downloads both."
            )
    require_sources(rows, seed)


def require_sources(rows: Sequence[Row], seed: int) -> None:
    """Raises `FitError` for a source that is too small."""
    chats = [row for row in rows if row.conversation.shape == "chat"]
    source_names(build_sample(chats, States((), np.empty((len(chats), 0, 0), np.uint16)), seed))


def _prefilled(row: Row) -> Row:
    opening = Message("assistant", _PREFILLS[int(fraction("prefill", row.id) * len(_PREFILLS))])
    messages = (*row.conversation.messages, opening)
    return replace(row, conversation=replace(row.conversation, messages=messages, shape="prefill"))


def _raw(row: Row) -> Row:
    text = row.conversation.messages[0].text
    return replace(row, conversation=Conversation.of(text, "completion"))
