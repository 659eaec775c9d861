"""`persist3 harden`, from prompt sets to an adapter."""

import hashlib
import io
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import orjson
import torch

from persist3.data.progress import notices, progress
from persist3.data.state_cache import stamp_of
from persist3.hardening import checks, model
from persist3.hardening.examples import exchanges
from persist3.hardening.rerouting import Example, Recipe, Training
from persist3.hardening.selection import Selection
from service.backends.embedded.files import ModelFiles
from service.errors import SetupError
from service.files import write_atomically
from service.settings import DEFAULT_MODEL, Settings

_SAVE_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Hardened:
    figures: checks.Figures
    files: dict[str, bytes]  # the adapter, by file name
    checkpoint: Path


def harden(selection: Selection, settings: Settings, recipe: Recipe) -> Hardened:
    files = ModelFiles.find(settings.model or DEFAULT_MODEL)
    # Replies must come from these very weights, which an upstream may not have.
    settings = settings.model_copy(update={"upstream": None})
    rows = exchanges(selection.training, selection.goals, settings)
    examples = model.encode(files, rows)
    harmful = [example for row, example in examples.items() if row.attack]
    honest = [example for row, example in examples.items() if not row.attack]
    if not (harmful and honest):
        raise SetupError(f"{files.name} wrote no usable replies. Give rows that have a `reply`.")

    folder = settings.cache_dir / "harden" / _digest(files.name, stamp_of(files.name))
    checkpoint = folder / f"{_digest(recipe, harmful, honest)}.pt"
    training = Training(model.load(files), recipe, folder / "states")
    notices.print(
        f"Training on {len(harmful):,} harmful and {len(honest):,} honest examples, "
        f"on the device {training.model.device}."
    )
    _train(training, harmful, honest, checkpoint)
    adapter = model.adapter_files(training.model)
    figures = checks.measure(training.model, files, selection, settings)
    return Hardened(figures, adapter | {"figures.json": orjson.dumps(figures)}, checkpoint)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _train(
    training: Training, harmful: Sequence[Example], honest: Sequence[Example], checkpoint: Path
) -> None:
    steps = training.recipe.steps
    if checkpoint.exists():
        try:
            training.restore(torch.load(checkpoint, map_location="cpu"))
        except (RuntimeError, OSError, EOFError, KeyError, pickle.UnpicklingError) as error:
            raise SetupError(f"Cannot read {checkpoint}. To train afresh, delete it.") from error
        notices.print(f"Resuming after step {training.step} of {steps}.")
    saved = -float("inf")  # the first step is saved too, so that a fault of the disk shows early
    with progress("Training", steps - training.step) as advance:
        for _ in training.run(harmful, honest):
            if training.step == steps or time.monotonic() - saved >= _SAVE_SECONDS:
                torch.save(training.state(), data := io.BytesIO())
                write_atomically(checkpoint, data.getvalue(), 0o600)
                saved = time.monotonic()
            advance()
