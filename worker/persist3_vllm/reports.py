"""What the worker says of one request with a generated token."""

import struct
from typing import Any, NamedTuple

NAN_BYTE = b"\xff"  # four make a score that is missing
_SIZES = struct.Struct("<II")


class Report(NamedTuple):
    first: int  # the position of the first of `rows`
    states: bytes  # [layers, width] in the model's precision, or nothing
    rows: bytes  # [tokens, heads] in float32, or [tokens, width] in int8

    def pack(self) -> tuple[str, tuple[int], bytes]:
        """As vLLM encodes a tensor, which is what it decodes this to.

        A real one would take far longer to pickle than a token takes to score.
        """
        data = _SIZES.pack(self.first, len(self.states)) + self.states + self.rows
        return "uint8", (len(data),), data

    @classmethod
    def unpack(cls, tensor: Any) -> "Report":
        data = tensor.numpy().tobytes()
        first, size = _SIZES.unpack_from(data)
        return cls(first, data[_SIZES.size : _SIZES.size + size], data[_SIZES.size + size :])
