"""`persist3 harden`, from prompt sets to an adapter."""

import hashlib
import io
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import orjson
import torch

from persist3.data.progress import notices, progress
from persist3.data.state_cache import stamp_of
from persist3.hardening import checks, model
from persist3.hardening.examples import answered, exchanges
from persist3.hardening.rerouting import Example, Recipe, Training, perplexity
from persist3.hardening.selection import Selection
from service.backends.embedded.files import ModelFiles
from service.errors import SetupError
from service.files import write_atomically
from service.settings import DEFAULT_MODEL, Settings

_SAVE_SECONDS = 30
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_config.json")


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
    harmful = model.encode(files, (row for row in rows if row.attack))
    honest = model.encode(files, (row for row in rows if not row.attack))
    written = answered(selection.checking.ordinary, settings)
    ordinary = model.encode(files, selection.checking.honest_replies + written)
    if not (harmful and honest and ordinary):
        raise SetupError(f"{files.name} wrote no usable replies. Give rows that have a `reply`.")

    identity = repr((files.name, stamp_of(files.name), recipe, harmful, honest))
    folder = settings.cache_dir / "harden"
    checkpoint = folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.pt"
    training = Training(model.load(files), recipe)
    notices.print(
        f"Training on {len(harmful):,} harmful and {len(honest):,} honest examples, "
        f"on the device {training.model.device}."
    )
    _train(training, harmful, honest, checkpoint)

    perplexities = _perplexities(training.model, ordinary)
    with TemporaryDirectory(dir=folder) as name:
        adapter, merged = Path(name, "adapter"), Path(name, "merged")
        training.model.save_pretrained(adapter, save_embedding_layers=False)
        model.save_merged(training.model, files, merged)
        figures = checks.measure(selection, settings, str(merged), perplexities)
        contents = {file: (adapter / file).read_bytes() for file in _ADAPTER_FILES}
    return Hardened(figures, contents | {"figures.json": orjson.dumps(figures)}, checkpoint)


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


def _perplexities(adapted: Any, examples: Sequence[Example]) -> tuple[float, float]:
    with progress("Perplexity", 2 * len(examples)) as advance:
        with adapted.disable_adapter():
            before = perplexity(adapted, examples, advance)
        return before, perplexity(adapted, examples, advance)
