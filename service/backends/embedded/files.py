"""A model's files, from a folder or from the Hugging Face hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from service.errors import SetupError

_NEEDED = ["*.json", "*.jinja", "*.safetensors"]


@dataclass(frozen=True, slots=True)
class ModelFiles:
    name: str
    folder: Path

    @classmethod
    def find(cls, name: str) -> "ModelFiles":
        """Downloads them the first time."""
        try:
            folder = name if Path(name).is_dir() else _download(name)
        except Exception as error:  # the hub's client raises many kinds
            raise SetupError(f"Cannot load the model {name}: {error}") from error
        files = cls(name, Path(folder))
        if not files.config:
            raise SetupError(f"Cannot load the model {name}: it has no config.json.")
        return files

    @property
    def config(self) -> dict[str, Any]:
        config = self.json("config.json")
        return config | dict(config.get("text_config", {}))

    def json(self, file: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        path = self.folder / file
        try:
            return dict(orjson.loads(path.read_bytes())) if path.exists() else {}
        except (OSError, ValueError, TypeError) as error:
            raise SetupError(f"Cannot read {file} of the model {self.name}: {error}") from error


def _download(name: str) -> str:
    with disable_progress_bars():  # they would land among the server's JSON log lines
        return str(snapshot_download(name, allow_patterns=_NEEDED, ignore_patterns=["*/*"]))
