"""An adapter from `persist3 harden`, in a form that `Answers` can ask."""

import hashlib
import tempfile
from importlib.util import find_spec
from pathlib import Path

from persist3.data.state_cache import stamp_of
from service.backends.embedded.files import ModelFiles
from service.errors import SetupError
from service.settings import DEFAULT_MODEL, Settings


def as_model(adapter: str, settings: Settings) -> str:
    """An upstream serves it by name. The embedded model needs it merged, which is cached."""
    if settings.upstream:
        return adapter
    if not Path(adapter, "adapter_config.json").is_file():
        raise SetupError(f"{adapter} holds no adapter. Give the folder that `harden` wrote.")
    files = ModelFiles.find(settings.model or DEFAULT_MODEL)
    stamps = f"{files.name} {stamp_of(files.name)} {stamp_of(adapter)}"
    folder = settings.cache_dir / "adapted" / hashlib.sha256(stamps.encode()).hexdigest()[:16]
    if not folder.exists():
        _merge(adapter, files, folder)
    return str(folder)


def _merge(adapter: str, files: ModelFiles, folder: Path) -> None:
    if not find_spec("peft"):
        raise SetupError('--adapter needs PEFT. In the checkout, run: pip install ".[harden]"')
    import peft

    from persist3.hardening import model

    try:
        adapted = peft.PeftModel.from_pretrained(model.load(files), adapter)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            model.save_merged(adapted, files, Path(scratch, "merged"))
            Path(scratch, "merged").rename(folder)
    except (OSError, ValueError, RuntimeError) as error:
        raise SetupError(f"Cannot apply the adapter {adapter} to {files.name}: {error}") from error
