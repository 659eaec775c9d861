"""A model's files, from a folder or from the Hugging Face hub."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from service.errors import SetupError

log = logging.getLogger(__name__)

_NEEDED = ["*.json", "*.jinja", "*.safetensors"]
_UNNEEDED = ["*/*", "consolidated*"]  # other forms of the same weights


@dataclass(frozen=True, slots=True)
class ModelFiles:
    name: str
    folder: Path

    @classmethod
    def find(cls, name: str) -> ModelFiles:
        """Downloads them the first time, and never asks the hub again."""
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

    def size(self, name: str) -> int:
        if not isinstance(size := self.config.get(name), int):
            raise SetupError(f"Cannot load the model {self.name}: its config.json has no {name}.")
        return size

    def is_whole(self) -> bool:
        """False after a download that was cut short."""
        shards = self.json("model.safetensors.index.json").get("weight_map", {}).values()
        needed = {"config.json", "tokenizer.json", "tokenizer_config.json"}
        needed |= set(shards) or {"model.safetensors"}
        if "chat_template" not in self.json("tokenizer_config.json"):
            needed.add("chat_template.jinja")
        return all((self.folder / file).exists() for file in needed)

    def json(self, file: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        path = self.folder / file
        try:
            return dict(orjson.loads(path.read_bytes())) if path.exists() else {}
        except (OSError, ValueError, TypeError) as error:
            raise SetupError(f"Cannot read {file} of the model {self.name}: {error}") from error


def _download(name: str) -> str:
    def snapshot(offline: bool) -> str:
        patterns: dict[str, Any] = {"allow_patterns": _NEEDED, "ignore_patterns": _UNNEEDED}
        return str(snapshot_download(name, local_files_only=offline, **patterns))

    # Also keeps a new revision on the hub from replacing the model that a bundle was made for.
    with suppress(OSError):
        if ModelFiles(name, Path(folder := snapshot(offline=True))).is_whole():
            return folder
    log.warning("Downloading the model %s. This happens once, and can take minutes.", name)
    with disable_progress_bars():  # they would land among the server's JSON log lines
        return snapshot(offline=False)
