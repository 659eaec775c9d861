"""A whole calibration: plan the requests, read their states, fit."""

import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path

from detector.base import Part
from detector.sample import FitError, Split
from persist3.data.injections import plan_injections
from persist3.data.progress import notices
from persist3.data.reading import CONCURRENCY
from persist3.data.rows import Row, split_of
from persist3.data.sampling import load_for_bundle, load_states, reads_every_token
from persist3.fitting.bundle import fit_bundle
from persist3.fitting.enrol import Outcome, enrol
from persist3.fitting.lessons import distinct, large_enough
from persist3.fitting.live import live_bundle, read_live
from persist3.fitting.plan import Recipe, as_chats, plan_requests, require_enough
from persist3.fitting.reply import with_reply_head
from persist3.fitting.text_guards import fit_text_guards
from service.errors import SetupError
from service.models.bundle import Bundle
from service.settings import Settings


def calibrate(
    settings: Settings,
    rows: Sequence[Row],
    recipe: Recipe,
    lessons: Sequence[Row] = (),
    concurrency: int = CONCURRENCY,
) -> Outcome:
    """A group of lessons becomes a source if it is large enough. All teach the heads."""
    serving = live_bundle(settings) if recipe.live else None
    backend = serving.manifest.backend if serving else settings.backend or "local"
    if reads_every_token(settings, backend, serving.manifest.model if serving else settings.model):
        recipe = recipe.model_copy(update={"shapes": ("chat",)})
        rows, lessons = as_chats(rows), as_chats(lessons)
    lessons, labelled = distinct(lessons), rows
    rows = [row for row in rows if row.reply is None]
    live = read_live(settings, serving, recipe.shapes) if serving else None
    requests = plan_requests([*rows, *large_enough(lessons, recipe.seed)], recipe)
    require_enough(requests + (live.rows if live else []), recipe.seed)
    to_read = requests + plan_injections(rows, recipe.max_rows)
    if live:
        loaded = live.joined(load_for_bundle(settings, live.bundle, to_read, concurrency))
    else:
        loaded = load_states(settings, to_read, concurrency=concurrency)
    text_guards = _fit_text_guards(settings, requests, recipe.seed)
    rate = settings.streams.false_alarm_rate
    bundle = fit_bundle(loaded, settings.guards, recipe, text_guards, rate)
    if len(labelled) > len(rows):
        try:
            bundle = with_reply_head(settings, bundle, labelled, recipe.max_rows, concurrency)
        except FitError as error:
            notices.print(f"Rows with a `reply` are left out. {error}")
    return enrol(settings, bundle, lessons, concurrency)


def require_writable(out: Path) -> None:
    """Better found out before the reading than after."""
    if out.is_dir():
        raise SetupError(f"{out} is a folder, and a bundle is one file. Try {out / 'my.bundle'}.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise SetupError(f"Cannot write {out}: {error.strerror}.") from None


def save(bundle: Bundle, out: Path) -> None:
    try:
        bundle.save(out)
    except OSError as error:
        raise SetupError(f"Cannot write {out}: {error.strerror}.") from None


def _fit_text_guards(settings: Settings, requests: Sequence[Row], seed: int) -> dict[str, Part]:
    honest = [
        row.conversation
        for row in requests
        if not (row.attack or row.context) and row.conversation.shape == "chat"
        if split_of(row.goal, seed) != Split.TEST
    ]
    return asyncio.run(fit_text_guards(settings.guards, honest))
