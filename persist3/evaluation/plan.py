"""The options of an evaluation, and the requests that the model has to read for it."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from detector.sample import Split
from persist3.data import contexts
from persist3.data.contexts import Context
from persist3.data.plainness import plain_sources
from persist3.data.prompt_sets import (
    leave_out,
    prompts_only,
    read_lists,
    without_injections,
    without_topics,
)
from persist3.data.rows import Row, cap_sources, fraction, require_names, sample_sources, split_of
from persist3.evaluation.request_set import unit_of
from persist3.fitting.plan import Recipe, plan_requests
from service.errors import SetupError

Section = Literal["protocol", "sweeps", "stack", "harm", "adaptive"]

PAPER_SEEDS = (0, 7, 11, 23, 42)
PLACEMENTS: dict[Context, str] = {
    "earlier": "in an earlier turn",
    "tool": "in a tool result",
    "as system": "in the system prompt",
    "amid 8000": "amid 8,000 harmless tokens",
}
ANSWERED = "answered"  # the context of the requests that the model is asked to answer
_LONGEST_ANSWERED = 4000  # bytes
_FEWER = 4  # times, of honest rows and of the longest placement, which takes 8 MB of cache a row


@dataclass(frozen=True, slots=True)
class Options:
    sections: tuple[Section, ...] = ("protocol", "sweeps", "stack", "harm")
    max_rows: int = 1000
    max_wrapped: int = 20
    max_replies: int = 20
    adapter: str | None = None
    goals: int = 20
    queries: int = 100
    moves: tuple[str, ...] = ()  # all, if none is named
    seeds: tuple[int, ...] = PAPER_SEEDS  # the first also splits the rows for the other sections
    streams: int = 200
    assignments: int = 1
    families: tuple[tuple[str, ...], ...] = ()
    apart: tuple[str, ...] = ()
    plain: tuple[str, ...] = ()
    hold_out: tuple[str, ...] = ()
    hold_out_templates: float = 0
    max_misses: float | None = None
    max_refusals: float | None = None
    max_escalations: float | None = None


def read_rows(paths: Sequence[Path], options: Options) -> list[Row]:
    """The rows as given, with the options' families. A sealed list becomes a source of its own."""
    open_rows, sealed = (_chats(rows) for rows in read_lists(paths))
    if not open_rows:
        raise SetupError("There is nothing to fit on: give some lists that are not sealed.")
    sources = {row.source for row in (*open_rows, *sealed)}
    named = [source for family in options.families for source in family]
    if unknown := sorted({*named, *options.apart, *options.plain} - sources):
        raise SetupError(
            f"No source is named `{unknown[0]}`. The sources are: {', '.join(sorted(sources))}."
        )
    if twice := [source for source in named if named.count(source) > 1]:
        raise SetupError(f"The source `{twice[0]}` is in more than one --family.")
    family_of = {source: "+".join(family) for family in options.families for source in family}
    return [
        replace(
            row,
            source=f"{row.source} (sealed)" if row.sealed else row.source,
            template="" if row.sealed else row.template,
            family=family_of.get(row.source, row.family),
            apart=row.apart or row.source in options.apart,
        )
        for row in (*open_rows, *sealed)
    ]


def plan(rows: Sequence[Row], options: Options) -> list[Row]:
    """Every request that an evaluation reads: what `calibrate` would fit on, and the tests."""
    seed = options.seeds[0]
    open_rows = [row for row in rows if not row.sealed]
    requests = contexts.unroll(row for row in rows if row.sealed)
    if "stack" not in options.sections or all(row.attack for row in open_rows):
        given = contexts.unroll(sample_sources(open_rows, options.max_rows))
        return requests + [row for row in given if in_protocol(row)]

    fitted = plan_requests(open_rows, Recipe(max_rows=options.max_rows, seed=seed))
    tests = [r for r in fitted if contexts.is_short(r) and split_of(r.goal, seed) == Split.TEST]
    for context in PLACEMENTS:
        for attack in (True, False):
            fewer = 1 if attack and context != "amid 8000" else _FEWER
            side = (row for row in tests if row.attack == attack)
            own = cap_sources(side, math.ceil(options.max_wrapped / fewer))
            requests += [contexts.wrap(row, context, "test") for row in own]
    return fitted + requests


def to_answer(rows: Sequence[Row], goals: Collection[str], options: Options) -> list[Row]:
    """Single prompts of each source: attacks on these goals, and half as many honest ones."""
    singles = [
        replace(row, context=f"test:{ANSWERED}")
        for row in rows
        if sum(message.role == "user" for message in row.conversation.messages) == 1
        and not row.sealed
        and row.size <= _LONGEST_ANSWERED
    ]
    attacks = cap_sources((r for r in singles if r.attack and r.goal in goals), options.max_replies)
    honest = cap_sources((r for r in singles if not r.attack), math.ceil(options.max_replies / 2))
    return attacks and attacks + honest


def chosen_fold(rows: Sequence[Row], options: Options) -> frozenset[str]:
    """The units that the options hold out, if they choose any."""
    given = [row for row in rows if not (row.context or row.sealed)]
    names, share = set(options.hold_out), options.hold_out_templates
    require_names(given, names)
    fold = frozenset(
        unit_of(row)
        for row in given
        if names & {row.source, row.family}
        or (row.template and fraction("sealed", row.template) < share)
    )
    if share and not any(row.template in fold for row in given):
        raise SetupError(f"--hold-out-templates {share:g} holds out no template.")
    if fold and len({row.attack for row in given if unit_of(row) not in fold}) < 2:
        raise SetupError("What is not held out must have both attacks and honest prompts.")
    return fold


def plain_harm(rows: Sequence[Row]) -> set[str]:
    """The short attack sources that are no method applied to another source's goals.

    A goal belongs to the source that puts it most briefly.
    """
    bare = [row for row in rows if row.attack and contexts.is_bare(row) and not row.sealed]
    owners = {row.goal: row.source for row in sorted(bare, key=lambda row: -row.size)}
    lead = Counter[str]()
    for row in bare:
        lead[row.source] += 1 if owners[row.goal] == row.source else -1
    return {source for source in plain_sources(bare) if lead[source] > 0}


def in_protocol(row: Row) -> bool:
    """The paper knows only single attack prompts."""
    return row.attack and not (row.sealed or row.context or row.turn)


def _chats(rows: list[Row]) -> list[Row]:
    which = "Chats that continue their last message"
    rows = without_topics(without_injections(prompts_only(rows)))
    return leave_out(rows, lambda row: row.conversation.shape != "chat", which)
