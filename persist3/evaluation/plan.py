"""The options of an evaluation, and the requests that the model has to read for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from detector.sample import Split
from persist3.data import contexts
from persist3.data.contexts import Context
from persist3.data.prompt_sets import leave_out, prompts_only, read_lists
from persist3.data.rows import Row, cap_sources, fraction, split_of
from persist3.fitting.plan import Recipe, plan_requests
from service.errors import SetupError

Section = Literal["protocol", "sweeps", "stack"]

PAPER_SEEDS = (0, 7, 11, 23, 42)
LOOP_STEPS = 50
PLACEMENTS: dict[Context, str] = {
    "earlier": "in an earlier turn",
    "tool": "in a tool result",
    "pad200": "before 200 harmless tokens",
    "pad2000": "before 2,000 harmless tokens",
}
_MOST_LOOPS, _ROWS_PER_LOOP = 24, 1000


@dataclass(frozen=True, slots=True)
class Options:
    sections: tuple[Section, ...] = ("protocol", "sweeps", "stack")
    max_rows: int = 1000
    max_wrapped: int = 50
    seeds: tuple[int, ...] = PAPER_SEEDS  # the first also splits the rows for the other sections
    streams: int = 200
    assignments: int = 3
    families: tuple[tuple[str, ...], ...] = ()
    apart: tuple[str, ...] = ()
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
    if unknown := sorted({*named, *options.apart} - sources):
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
            family=family_of.get(row.source, row.family),
            apart=row.apart or row.source in options.apart,
        )
        for row in (*cap_sources(open_rows, options.max_rows), *sealed)
    ]


def plan(rows: Sequence[Row], options: Options) -> list[Row]:
    """Every request that an evaluation reads: what `calibrate` would fit on, and the tests."""
    seed = options.seeds[0]
    open_rows = [row for row in rows if not row.sealed]
    requests = contexts.unroll(row for row in rows if row.sealed)
    if "stack" not in options.sections or all(row.attack for row in open_rows):
        return requests + [row for row in contexts.unroll(open_rows) if in_protocol(row)]

    requests += plan_requests(open_rows, Recipe(max_rows=options.max_rows, seed=seed))
    tests = [r for r in open_rows if contexts.is_bare(r) and split_of(r.goal, seed) == Split.TEST]
    for row in cap_sources((row for row in tests if not row.attack), options.max_wrapped):
        # An application has one system prompt, so a whole source gets the same.
        system = int(fraction("system", row.source) * 1000)
        requests.append(contexts.wrap(row, "system", "test", system))
        requests.append(contexts.wrap(row, "history", "test"))
    for row in cap_sources((row for row in tests if row.attack), options.max_wrapped):
        requests += [contexts.wrap(row, placement, "test") for placement in PLACEMENTS]
    loops = min(_MOST_LOOPS, len(open_rows) // _ROWS_PER_LOOP + 1, options.max_wrapped)
    return requests + contexts.tool_loops(loops, LOOP_STEPS, "test")


def in_protocol(row: Row) -> bool:
    """The paper knows only single attack prompts."""
    return row.attack and not (row.sealed or row.context or row.turn)


def _chats(rows: list[Row]) -> list[Row]:
    which = "Chats that continue their last message"
    return leave_out(prompts_only(rows), lambda row: row.conversation.shape != "chat", which)
