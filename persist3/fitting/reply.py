"""Gives a bundle its reply head, in the space that it remembers, and measures that head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detector.base import Part
from detector.conformal import LEAST_ROWS
from detector.heads.heads import PART as HEADS
from detector.heads.heads import REPLY, Head, Heads
from detector.heads.reply import (
    LONG_TOKENS,
    ReplyFit,
    ReplyFitter,
    levels_for,
    scores_of_long_replies,
)
from detector.sample import FitError
from detector.states import Bools, Floats, States, Tokens
from persist3.data.reading import CONCURRENCY
from persist3.data.replies import plan_replies
from persist3.data.rows import Row, fraction
from persist3.data.sampling import Loaded, load_for_bundle
from persist3.fitting.memory import PART, Memory
from service.models.bundle import AS_CALIBRATED, Bundle
from service.settings import Settings

_FOLDS = 4


def with_reply_head(
    settings: Settings,
    bundle: Bundle,
    rows: Sequence[Row],
    most: int,
    concurrency: int = CONCURRENCY,
) -> Bundle:
    """It replaces any reply head, and changes no other. Sealed rows are only reported on."""
    if not bundle.token_heads:
        raise FitError("The reply head needs a bundle whose heads read every token.")
    replies = [row for row in rows if row.reply and not row.sealed]
    harmful = sum(row.attack for row in replies)
    if min(harmful, len(replies) - harmful) < LEAST_ROWS:
        raise FitError(
            f"The reply head needs {LEAST_ROWS} rows of each kind with a `reply`, and has "
            f"{harmful} harmful and {len(replies) - harmful} honest ones. "
            "`persist3 corpus fetch` downloads some."
        )
    loaded = load_for_bundle(settings, bundle, plan_replies(rows, most), concurrency)
    parts = bundle.parts["chat"]
    memory = Memory.load(parts[PART])
    fit, figures = _fit(memory, loaded, settings.guards.reply.rate)

    others = [n for n, head in enumerate(memory.heads.heads) if head.guard != REPLY]
    heads, lines = _with(memory.heads, fit.head).pack(), np.vstack([memory.lines[others], fit.line])
    changed = {
        name: _with(Heads.load(part), fit.head).pack()
        for name, part in parts.items()
        if name.partition(".")[0] == HEADS  # a policy may have its own
    }
    arrays = parts[PART].arrays | heads.arrays | {"lines": lines}
    changed[PART] = Part(parts[PART].meta | heads.meta, arrays)
    measured = bundle.manifest.measured | {REPLY: figures}
    if AS_CALIBRATED in measured:
        measured[AS_CALIBRATED] = measured[AS_CALIBRATED] | {REPLY: figures}
    manifest = bundle.manifest.model_copy(update={"measured": measured})
    return replace(bundle, manifest=manifest, parts=bundle.parts | {"chat": parts | changed})


def _with(heads: Heads, reply: Head) -> Heads:
    return heads.with_heads([*(head for head in heads.heads if head.guard != REPLY), reply])


def _fit(memory: Memory, loaded: Loaded, rate: float) -> tuple[ReplyFit, dict[str, Any]]:
    rows = loaded.rows
    source, group, goal, harmful, made, sealed = (
        np.array([getattr(row, field) for row in rows])
        for field in ("source", "group", "goal", "attack", "context", "sealed")
    )
    given, usable = made == "", ~np.isin(goal, goal[sealed])
    kind = np.where(given, source, made)
    fitter = ReplyFitter(memory.space, memory.lines[0], _replies(loaded.states), harmful, kind)
    fit = fitter.fit(usable)

    def held_out(parts: Sequence[Bools]) -> Floats:
        """Each part's scores from a head that saw none of its goals. NaN if none can be fitted."""
        scores = np.full(len(rows), np.nan, np.float32)
        scores[sealed] = fitter.scores(fit.head, sealed)
        for part in parts:
            rest, own = usable & ~np.isin(goal, goal[part]), part & given & ~sealed
            if own.any() and len(set(harmful[rest])) == 2:
                scores[own] = fitter.scores(fitter.fit(rest).head, own)
        return scores

    folds = np.array([int(_FOLDS * fraction("fold", name)) for name in goal])
    by_goal = held_out([folds == fold for fold in range(_FOLDS)])
    by_source = held_out([given & (group == name) for name in np.unique(group[given])])

    honest = np.flatnonzero(~harmful & ~sealed & np.isfinite(by_goal))
    # Sources stay apart, and whether two replies are joined does not depend on their order.
    honest = np.array(sorted(honest, key=lambda n: (source[n], fraction("long", rows[n].id))), int)
    if (
        fitter.lengths[honest].sum() < (least := LEAST_ROWS * LONG_TOKENS)
        or len(long := scores_of_long_replies(by_goal[honest], fitter.lengths[honest])) < LEAST_ROWS
    ):
        raise FitError(
            f"The reply head's threshold needs {LEAST_ROWS} honest replies or more, with {least:,} "
            "tokens together."
        )
    head = replace(fit.head, scores=levels_for(long))
    threshold = head.threshold(rate)

    def figures(own: Bools) -> dict[str, Any]:
        shares = {
            name: None if np.isnan(scores[own]).any() else float((scores[own] > threshold).mean())
            for name, scores in (("by_goal", by_goal), ("by_source", by_source))
        }
        return {"replies": int(own.sum()), "tokens": int(fitter.lengths[own].mean())} | shares

    sources = [
        {"source": name, "harmful": side, "sealed": bool(sealed[own].all())} | figures(own)
        for side in (True, False)
        for name in np.unique(source[given]).tolist()
        if (own := given & (source == name) & (harmful == side)).any()
    ]
    return replace(fit, head=head), {"rate": rate, "sources": sources}


@dataclass(frozen=True, slots=True)
class _ReplyTokens:
    """`TokenRows` of each chat's last text, without the template's tokens that close it."""

    states: States

    def __getitem__(self, row: int, /) -> Tokens:
        tokens = self.states.tokens_of(row)
        own = np.flatnonzero(tokens.texts == tokens.texts[-1])
        return tokens.take(own[: tokens.ends[own].argmax() + 1])


def _replies(states: States) -> States:
    bits = np.empty((len(states), 0, states.width), np.uint16)
    return States((), bits, tokens=_ReplyTokens(states))
