"""Reads the two frames that the vLLM add-on puts in front of a reply (docs/vllm.md)."""

import asyncio
import struct
from collections.abc import Sequence
from typing import Annotated, Literal, Protocol

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from detector.states import States
from service.backends.base import Headers
from service.errors import UnavailableError

FORMAT = 1
MEDIA_TYPE = "application/vnd.persist3.states"
MAX_DESCRIPTION_BYTES = 2**16
MAX_WIDTH = 2**16
_LENGTHS = struct.Struct("<II")
_DTYPES = {"bfloat16": "<u2", "float16": "<f2", "float32": "<f4"}


class Stream(Protocol):
    async def readexactly(self, n: int) -> bytes: ...


class _StatesDescription(BaseModel):
    format: Literal[1]
    layers: tuple[int, ...]
    width: Annotated[int, Field(gt=0, le=MAX_WIDTH)]
    dtype: Literal["bfloat16", "float16", "float32"]
    prompt_tokens: list[int]


class _Head(BaseModel):
    status: Annotated[int, Field(ge=200, le=599)]
    headers: list[
        tuple[
            Annotated[str, Field(pattern=r"^[0-9A-Za-z!#$%&'*+.^_`|~-]+$")],
            Annotated[str, Field(pattern=r"^[\t -~\x80-\xff]*$")],
        ]
    ]


async def read_states(stream: Stream, layers: Sequence[int], prompts: int) -> States:
    """Accept only states of exactly these layers, for exactly this many prompts."""
    found, size = await _read_description(stream, _StatesDescription)
    if found.layers != tuple(layers):
        raise _malformed(f"layers {list(found.layers)} came back for {list(layers)}")
    if len(found.prompt_tokens) != prompts:
        raise _malformed(f"vLLM ran {len(found.prompt_tokens)} prompts, not {prompts}")
    dtype = np.dtype(_DTYPES[found.dtype])
    if size != prompts * len(layers) * found.width * dtype.itemsize:
        raise _malformed("the size of the states does not match their description")
    data = await _read(stream, size)
    values = np.frombuffer(data, dtype).reshape(prompts, len(layers), found.width)
    if found.dtype == "bfloat16":
        states = States(found.layers, values)
    else:
        states = States.from_floats(layers, values)
    if not states.finite():
        raise _malformed("the states are not finite")
    return states


async def read_head(stream: Stream) -> tuple[int, Headers]:
    """vLLM's own status and headers. The rest of the stream is its body."""
    head, size = await _read_description(stream, _Head)
    if size:
        raise _malformed("the head carries data")
    return head.status, [
        (name.lower().encode(), value.encode("latin-1")) for name, value in head.headers
    ]


async def _read_description[T: BaseModel](stream: Stream, form: type[T]) -> tuple[T, int]:
    text_size, data_size = _LENGTHS.unpack(await _read(stream, _LENGTHS.size))
    if text_size > MAX_DESCRIPTION_BYTES:
        raise _malformed("a description is too long")
    try:
        return form.model_validate_json(await _read(stream, text_size)), data_size
    except ValidationError:
        raise _malformed(f"a description is not in format {FORMAT}") from None


async def _read(stream: Stream, size: int) -> bytes:
    try:
        return await stream.readexactly(size)
    except asyncio.IncompleteReadError:
        raise _malformed("it was cut short") from None


def _malformed(reason: str) -> UnavailableError:
    return UnavailableError("states", f"The vLLM add-on's answer is unusable: {reason}.")
