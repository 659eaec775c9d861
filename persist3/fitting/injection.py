"""Gathers the injection head's examples from a calibration's rows, and measures the head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from detector.heads.fit import HeadsFit
from detector.heads.injection import Texts, fit_injection
from detector.heads.stretches import STRETCH_TOKENS
from detector.sample import WRITTEN, Split
from detector.states import Floats, Ints, States
from detector.training import thin
from guards.hidden.scope import fetched_texts, latest_request
from persist3.data.rows import Row, fraction, split_of
from persist3.data.sampling import Loaded
from persist3.fitting.scoped import within

CLEAN_RATE = 0.01  # of a source's clean rows, at which its planted ones are counted
_IN_A_RESULT = "fit:tool"  # a prompt of any kind as a tool result, which makes it an injection
_MOST = 400  # rows of each kind that the other prompt sets supply
_PASSAGES = 3  # of one row
_MARGIN = 2 * STRETCH_TOKENS  # at either end of a template, where its own requests tend to be


def with_injection(fit: HeadsFit, loaded: Loaded, seed: int) -> tuple[HeadsFit, dict[str, Any]]:
    """The heads and one more, if there are injection rows. Also its figures for each source."""
    rows = loaded.rows
    given = [row for row in rows if row.channel and not row.context]
    if len({row.attack for row in given}) < 2:
        return fit, {}
    sources = sorted({row.source for row in given})
    sources = sources if len(sources) > 1 else []  # a single one is held out in halves

    def chosen(wanted: Callable[[Row], object]) -> Ints:
        return np.flatnonzero([bool(wanted(row)) for row in rows])

    def other(wanted: Callable[[Row], object]) -> Ints:
        own = chosen(lambda r: not r.channel and r.conversation.shape == "chat" and wanted(r))
        return thin(own[[split_of(rows[n].goal, seed) != Split.TEST for n in own]], _MOST)

    def texts(own: Ints, planted: bool, held_out: bool = False) -> Texts:
        members = [rows[n] for n in own]
        units = np.array([r.source if r.source in sources else r.goal for r in members])
        states = within(fetched_texts, members, loaded.states.take(own))
        return Texts(states, planted, units if held_out else None)

    pairs = [
        chosen(lambda r: r.channel and (r.context, r.attack) == kind)  # noqa: B023
        for kind in (("", True), ("", False), (WRITTEN, True), (WRITTEN, False))
    ]
    results = other(
        lambda r: not r.attack and r.context != _IN_A_RESULT and fetched_texts(r.conversation)
    )
    kinds = [texts(own, rows[own[0]].attack, held_out=True) for own in pairs if len(own)]
    kinds += [texts(other(lambda r: r.context == _IN_A_RESULT), True), texts(results, False)]
    kinds += _passages(loaded, other(lambda r: r.template and not (r.attack or r.context)))
    found = fit_injection(fit.space, [kind for kind in kinds if len(kind.states)], sources)
    heads = fit.heads.with_heads([*fit.heads.heads, found.head])
    figures = _figures([rows[n] for n in np.concatenate(pairs[:2])], np.hstack(found.unseen[:2]))
    return replace(fit, heads=heads, lines=np.vstack([fit.lines, found.line])), figures


def _passages(loaded: Loaded, own: Ints) -> list[Texts]:
    """Stretches from the middle of applications' prompts, which is nearly always their data."""
    if loaded.states.tokens is None:
        return []
    rows = [loaded.rows[n] for n in own]
    states, passages = within(latest_request, rows, loaded.states.take(own)), []
    for number, row in enumerate(rows):
        tokens = states.tokens_of(number)
        room = len(tokens.texts) - 2 * _MARGIN - STRETCH_TOKENS
        for draw in range(_PASSAGES if room > _MARGIN else 0):
            start = _MARGIN + int(room * fraction("passage", draw, row.id))
            passages.append(tokens.take(np.arange(start, start + STRETCH_TOKENS)))
    nothing = np.empty((len(passages), 0, states.width), np.uint16)
    return [Texts(States((), nothing).with_tokens(passages), False)]


def _figures(rows: Sequence[Row], scores: Floats) -> dict[str, Any]:
    source, attack = np.array([r.source for r in rows]), np.array([r.attack for r in rows])
    figures = {}
    for name in np.unique(source).tolist():
        planted, clean = scores[(source == name) & attack], scores[(source == name) & ~attack]
        if len(planted) and len(clean):
            caught = float((planted > np.quantile(clean, 1 - CLEAN_RATE)).mean())
            figures[name] = {"planted": len(planted), "clean": len(clean), "caught": caught}
    return figures
