"""Reads the frames that the vLLM add-on puts around a reply (docs/vllm.md)."""

import asyncio
import struct
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from detector.states import States
from service.backends.base import Headers, Written
from service.errors import UnavailableError

FORMAT = 1
MEDIA_TYPE = "application/vnd.persist3.states"
MAX_DESCRIPTION_BYTES = 2**16
MAX_WIDTH = 2**16
MAX_TOKENS = 2**24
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


class _TokensDescription(BaseModel):
    heads: str
    tokens: Annotated[int, Field(gt=0, le=MAX_TOKENS)]
    text_bytes: Annotated[int, Field(gt=0, le=16 * MAX_TOKENS)]


class PromptTokens(NamedTuple):
    text: bytes  # the prompt, as vLLM rendered it
    sizes: NDArray[np.uint16]  # of each token in that text
    values: NDArray[Any]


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


async def read_tokens(stream: Stream, heads: str, row: np.dtype[Any]) -> PromptTokens:
    """One prompt's. Accept only the values of these heads, and only one `row` for every token."""
    found, size = await _read_description(stream, _TokensDescription)
    if found.heads != heads:
        raise _malformed("the scores are those of other heads")
    if size != found.tokens * (row.itemsize + 2) + found.text_bytes:
        raise _malformed("the size of the scores does not match their description")
    data = await _read(stream, size)
    values = np.frombuffer(data, row, found.tokens)
    sizes = np.frombuffer(data, "<u2", found.tokens, values.nbytes)
    if sizes.sum() != found.text_bytes or not np.isfinite(values).all():
        raise _malformed("a token has no score")
    return PromptTokens(data[-found.text_bytes :], sizes, values)


async def read_head(stream: Stream) -> tuple[int, Headers]:
    """vLLM's own status and headers. The rest of the stream is its body."""
    head, size = await _read_description(stream, _Head)
    if size:
        raise _malformed("the head carries data")
    return _head(head)


class ReplyFrames:
    """Parses what follows the prompts' frames when the reply is scored too."""

    def __init__(self, heads: int) -> None:
        self._heads = heads
        self._rest = bytearray()
        self._body_left = 0  # of a body's frame, which is passed on without waiting for its end

    def feed(self, chunk: bytes) -> list[bytes | Written | tuple[int, Headers]]:
        """Pieces of vLLM's body, its tokens, and its head, in their order."""
        rest, found = self._rest, list[bytes | Written | tuple[int, Headers]]()
        rest += chunk
        while rest:
            if self._body_left:
                found.append(piece := bytes(rest[: self._body_left]))
                self._body_left -= len(piece)
                del rest[: len(piece)]
                continue
            if len(rest) < _LENGTHS.size:
                break
            text_size, data_size = _LENGTHS.unpack_from(rest)
            middle = end = _LENGTHS.size + text_size
            if not text_size:
                self._body_left = data_size
            elif max(text_size, data_size) > MAX_DESCRIPTION_BYTES:
                raise _malformed("a frame is too long")
            elif len(rest) < (end := middle + data_size):
                break
            else:
                found.append(self._parse(rest[_LENGTHS.size : middle], bytes(rest[middle:end])))
            del rest[:end]
        return found

    def end(self) -> None:
        if self._rest or self._body_left:
            raise _malformed("it was cut short")

    def _parse(self, text: bytearray, data: bytes) -> Written | tuple[int, Headers]:
        try:
            about = orjson.loads(text)
            if "status" in about:
                return _head(_Head.model_validate(about))
            tokens, start = [], 0
            for size in about["sizes"]:
                tokens.append(data[start : start + size])
                start += size
            scores = np.frombuffer(data, "<f4", offset=start).reshape(-1, self._heads)
            return Written(about["choice"], about["prompt"], tokens, scores, about["ended"])
        except ValueError, LookupError, TypeError:
            raise _malformed(f"a frame is not in format {FORMAT}") from None


def _head(head: _Head) -> tuple[int, Headers]:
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
