"""The format between the add-on and the proxy, as docs/vllm.md describes it."""

import json
import struct
from collections.abc import Iterable
from typing import Any

import torch

FORMAT = 1
MEDIA_TYPE = b"application/vnd.persist3.states"
SECRET_HEADER = b"x-persist3-secret"
LAYERS_HEADER = b"x-persist3-layers"
ERROR_HEADER = "x-persist3-error"
INFO_PATH = "/persist3/info"


def parse_layers(header: bytes, depth: int) -> list[int]:
    parts = [part.strip() for part in header.split(b",", depth + 1)]
    layers = [int(part) for part in parts if part.isdigit() and len(part) <= 4]
    if len(set(layers)) != len(parts) or max(layers) > depth:
        raise ValueError(f"X-Persist3-Layers must list distinct layers from 0 to {depth}.")
    return layers


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def states_frame(layers: list[int], prompt_tokens: list[int], states: torch.Tensor) -> bytes:
    """`states` has the shape [prompts, layers, width]."""
    description = {
        "format": FORMAT,
        "layers": layers,
        "width": states.shape[-1],
        "dtype": dtype_name(states.dtype),
        "prompt_tokens": prompt_tokens,
    }
    return _frame(description, states.contiguous().view(torch.uint8).numpy().tobytes())


def head_frame(status: int, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    pairs = [[name.decode("latin-1"), value.decode("latin-1")] for name, value in headers]
    return _frame({"status": status, "headers": pairs})


def _frame(description: dict[str, Any], data: bytes = b"") -> bytes:
    text = json.dumps(description, separators=(",", ":")).encode()
    return struct.pack("<II", len(text), len(data)) + text + data
