"""The model that is hardened: loading it, its tokens, and its files."""

from collections.abc import Iterable
from pathlib import Path
from shutil import copyfile
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from persist3.data.rows import Row
from persist3.hardening.rerouting import Example
from service.backends.embedded.files import ModelFiles
from service.backends.embedded.template import Template
from service.errors import BadRequestError, SetupError

_REPLY_TOKENS = 256  # a reply shows what it is long before that


def load(files: ModelFiles) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = torch.accelerator.current_accelerator(check_available=True)
    # A CPU without instructions for bfloat16 is many times slower in it.
    dtype = torch.bfloat16 if device or torch.cpu._is_avx512_bf16_supported() else torch.float32
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            files.folder, dtype=dtype, device_map=device or "cpu"
        )
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot load the model {files.name}: {error}") from error
    if not hasattr(model.get_decoder(), "layers"):
        raise SetupError(f"Cannot harden {files.name}: its decoder has no list `layers`.")
    model.name_or_path = files.name  # the adapter records it
    return model


def encode(files: ModelFiles, rows: Iterable[Row]) -> dict[Row, Example]:
    """Those whose reply is not empty."""
    template, examples = Template(files), {}
    for row in rows:
        if reply := template.plain(row.reply or "").ids[:_REPLY_TOKENS]:
            try:
                prompt = template.markup(template.render(row.conversation))
            except BadRequestError as error:
                raise SetupError(f"{row.place}: {error}") from error
            examples[row] = Example(tuple(prompt), tuple(reply))
    return examples


def save_merged(adapted: Any, files: ModelFiles, folder: Path) -> None:
    """A whole model, which the embedded engine can run. It uses up `adapted`."""
    adapted.merge_and_unload().save_pretrained(folder)
    for file in (*files.folder.glob("*.json"), *files.folder.glob("*.jinja")):
        if not file.name.endswith(".index.json"):
            copyfile(file, folder / file.name)


def adapter_files(adapted: Any) -> dict[str, bytes]:
    with TemporaryDirectory() as folder:
        adapted.save_pretrained(folder, save_embedding_layers=False)  # which would ask the hub
        return {file.name: file.read_bytes() for file in Path(folder).glob("adapter_*")}
