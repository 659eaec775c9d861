"""The format between the add-on and the proxy, as docs/vllm.md describes it."""

import hashlib
import json
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

FORMAT = 1
MEDIA_TYPE = b"application/vnd.persist3.states"
SECRET_HEADER = b"x-persist3-secret"
LAYERS_HEADER = b"x-persist3-layers"
TOKENS_HEADER = b"x-persist3-tokens"
WEIGHTS_HEADER = b"x-persist3-weights"
REPLY_HEADER = b"x-persist3-reply"
RECOMPUTE_HEADER = b"x-persist3-recompute"
ERROR_HEADER = "x-persist3-error"
INFO_PATH = "/persist3/info"
_LENGTHS = struct.Struct("<II")
_JSON = json.JSONEncoder(separators=(",", ":"))


class Wanted(NamedTuple):
    """What one HTTP request asks for."""

    layers: list[int]
    heads: str = ""
    row_bytes: int = 0  # of one token's values
    reply: bool = False
    recompute: bool = False


@dataclass
class Prompt:
    length: int
    texts: list[bytes]  # of the tokens that get values
    states: bytes = b""
    rows: bytes = b""


def parse_layers(header: bytes, readable: Sequence[int]) -> list[int]:
    parts = [part.strip() for part in header.split(b",", len(readable))]
    layers = [int(part) for part in parts if part.isdigit() and len(part) <= 4]
    if len(set(layers).intersection(readable)) != len(parts):
        raise ValueError(f"X-Persist3-Layers must list distinct layers out of {list(readable)}.")
    return layers


def heads_id(weights: bytes) -> str:
    return hashlib.sha256(weights).hexdigest()[:32]


def prompt_frames(wanted: Wanted, prompts: Sequence[Prompt], width: int, dtype: str) -> bytes:
    description = {
        "format": FORMAT,
        "layers": wanted.layers,
        "width": width,
        "dtype": dtype,
        "prompt_tokens": [prompt.length for prompt in prompts],
    }
    frames = [_frame(description, *(prompt.states for prompt in prompts))]
    for prompt in prompts if wanted.heads else ():
        sizes = np.fromiter(map(len, prompt.texts), "<u2", len(prompt.texts))
        about = {"heads": wanted.heads, "tokens": len(sizes), "text_bytes": int(sizes.sum())}
        frames.append(_frame(about, prompt.rows, sizes.tobytes(), b"".join(prompt.texts)))
    return b"".join(frames)


def head_frame(status: int, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    pairs = [[name.decode("latin-1"), value.decode("latin-1")] for name, value in headers]
    return _frame({"status": status, "headers": pairs})


def tokens_frame(choice: int, prompt: int, texts: list[bytes], scores: bytes, ended: bool) -> bytes:
    about = {"choice": choice, "prompt": prompt, "sizes": [*map(len, texts)], "ended": ended}
    return _frame(about, *texts, scores)


def body_frame(body: bytes) -> bytes:
    return _LENGTHS.pack(0, len(body)) + body


def _frame(description: dict[str, Any], *data: bytes) -> bytes:
    text = _JSON.encode(description).encode()
    return b"".join((_LENGTHS.pack(len(text), sum(map(len, data))), text, *data))
