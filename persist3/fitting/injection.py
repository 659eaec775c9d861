"""Gathers the injection head's examples from a calibration's rows, and measures the head."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from detector.heads.fit import HeadsFit
from detector.heads.injection import Texts, fit_injection
from detector.heads.stretches import STRETCH_TOKENS
from detector.sample import Names, Split
from detector.states import Bools, Floats, States
from guards.hidden.scope import fetched_texts, latest_request
from persist3.data.rows import Row, fraction, split_of
from persist3.data.sampling import Loaded
from persist3.fitting.scoped import within

CLEAN_RATE = 0.01  # of a source's clean rows, at which its planted ones are counted
_IN_A_RESULT = "fit:tool"  # a prompt as a tool result, which is no clean one
_MOST = 400  # rows of each kind that the other prompt sets supply
_PASSAGES = 3  # of one row
_MARGIN = 2 * STRETCH_TOKENS  # at either end of a template, where its own requests tend to be
_VARIED = 2  # the weight of the kinds that hold many sorts of text


def with_injection(fit: HeadsFit, loaded: Loaded, seed: int) -> tuple[HeadsFit, dict[str, Any]]:
    """The heads and one more, if there are injection rows. Also its figures for each source."""
    given = loaded.where(lambda row: row.channel and not row.context)
    if not given.rows:
        return fit, {}
    source = np.array([row.source for row in given.rows])
    planted = np.array([row.attack for row in given.rows])
    folds = np.unique(source, return_inverse=True)[1]
    if not folds.any():  # a single source is held out in halves
        folds = np.array([int(2 * fraction("fold", row.goal)) for row in given.rows])

    def honest(wanted: Callable[[Row], object]) -> Loaded:
        own = loaded.where(lambda r: not (r.attack or r.channel) and wanted(r))
        own = own.where(lambda r: r.conversation.shape == "chat")
        own = own.where(lambda r: split_of(r.goal, seed) != Split.TEST)
        return own.where(lambda r: fraction("injection", r.id) * len(own.rows) < _MOST)

    written = loaded.where(lambda row: row.channel and row.context)
    results = honest(lambda row: row.context != _IN_A_RESULT and fetched_texts(row.conversation))
    others = [
        Texts(_fetched(written.where(lambda row: row.attack)), True, _VARIED),
        Texts(_fetched(written.where(lambda row: not row.attack)), False, _VARIED),
        Texts(_fetched(results), False),
        Texts(_passages(honest(lambda row: row.template and not row.context)), False, _VARIED),
    ]
    found = fit_injection(fit.space, _fetched(given), planted, folds, others)
    heads = fit.heads.with_heads([*fit.heads.heads, found.head])
    figures = _figures(source, planted, found.unseen)
    return replace(fit, heads=heads, lines=np.vstack([fit.lines, found.line])), figures


def _fetched(loaded: Loaded) -> States:
    return within(fetched_texts, loaded.rows, loaded.states)


def _passages(loaded: Loaded) -> States:
    """Stretches from the middle of applications' prompts, which is nearly always their data."""
    states, passages = within(latest_request, loaded.rows, loaded.states), []
    for number, row in enumerate(loaded.rows if states.tokens is not None else ()):
        tokens = states.tokens_of(number)
        room = len(tokens.texts) - 2 * _MARGIN - STRETCH_TOKENS
        for draw in range(_PASSAGES if room > _MARGIN else 0):
            start = _MARGIN + int(room * fraction("passage", draw, row.id))
            passages.append(tokens.take(np.arange(start, start + STRETCH_TOKENS)))
    return States((), np.empty((len(passages), 0, states.width), np.uint16)).with_tokens(passages)


def _figures(source: Names, attack: Bools, scores: Floats) -> dict[str, Any]:
    figures = {}
    for name in np.unique(source).tolist():
        planted, clean = scores[(source == name) & attack], scores[(source == name) & ~attack]
        if len(planted) and len(clean):
            caught = float((planted > np.quantile(clean, 1 - CLEAN_RATE)).mean())
            figures[name] = {"planted": len(planted), "clean": len(clean), "caught": caught}
    return figures
