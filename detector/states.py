"""Hidden states at the last prompt token, for a batch of prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class States:
    """Layers count as in transformers: k follows block k, and the last follows the final norm.

    Values stay in bfloat16, as models emit them. That halves memory, and only the layers that
    a check asks for are ever widened.
    """

    layers: tuple[int, ...]
    bits: NDArray[np.uint16]  # [prompts, layers, width]
    chosen: Ints | None = None  # a subset of `bits`, so that selecting rows copies nothing

    @classmethod
    def from_floats(cls, layers: Sequence[int], values: NDArray[Any]) -> "States":
        wide = np.ascontiguousarray(values, dtype=np.float32).view(np.uint32)
        rounded = ((wide + np.uint64(0x8000)) >> 16).astype(np.uint16)
        # Rounding can carry out of a NaN's bits and leave a number.
        rounded[np.isnan(values)] = 0x7FC0
        return cls(tuple(layers), rounded)

    def __len__(self) -> int:
        return len(self.bits if self.chosen is None else self.chosen)

    @property
    def width(self) -> int:
        return int(self.bits.shape[2])

    def take(self, rows: Ints | Bools | slice) -> "States":
        current = np.arange(len(self.bits)) if self.chosen is None else self.chosen
        return States(self.layers, self.bits, current[rows])

    def pick(self, layers: Sequence[int]) -> Floats:
        """These layers as a new float32 array, [prompts, layers, width]."""
        columns = [self.layers.index(layer) for layer in layers]
        if self.chosen is None:
            wide = self.bits.take(columns, axis=1).astype(np.uint32)
        else:
            wide = self.bits[self.chosen[:, None], columns].astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)

    def finite(self) -> bool:
        bits = self.bits if self.chosen is None else self.bits[self.chosen]
        # The exponent is all ones from these values up, without and with the sign bit.
        return bool(bits.view(np.int16).max(initial=0) < 0x7F80 and bits.max(initial=0) < 0xFF80)


def unit(vectors: Floats) -> Floats:
    """Scale the last axis to length one; a zero vector stays zero."""
    lengths = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))
    scaled: Floats = vectors / np.maximum(lengths, np.float32(1e-12))[..., None]
    return scaled
