"""What a model gives for a batch of prompts: the last token's states, and values for each token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]


class TokenMap(Protocol):
    """What a back end works out for every token, where the token's states are."""

    @property
    def id(self) -> str:
        """Maps with one id give the same values."""

    @property
    def layers(self) -> tuple[int, ...]: ...

    def __call__(self, states: Floats) -> NDArray[Any]:
        """From [tokens, layers, width] to [tokens, values]."""


@dataclass(frozen=True, slots=True)
class Taps:
    """What a back end is asked for."""

    layers: tuple[int, ...]  # at the last token
    tokens: TokenMap | None = None
    reply: bool = False  # whether to apply `tokens` to the tokens of the reply too


@dataclass(frozen=True, slots=True, eq=False)
class Tokens:
    """A `TokenMap`'s values for every token of one prompt."""

    values: NDArray[Any]
    # Which of the conversation's texts each token is in, ascending. Other numbers stand for
    # other text, such as a template's own.
    texts: NDArray[np.int32]
    ends: NDArray[np.int32]  # the character of that text at which each token ends
    marks: NDArray[np.uint16]  # a hash of each token's sentence, to tell repeated text by

    @classmethod
    def joined(cls, parts: Sequence[Tokens]) -> Tokens:
        rows = ((part.values, part.texts, part.ends, part.marks) for part in parts)
        return cls(*map(np.concatenate, zip(*rows, strict=True)))

    def take(self, kept: Ints | Bools) -> Tokens:
        return Tokens(self.values[kept], self.texts[kept], self.ends[kept], self.marks[kept])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.texts.nbytes + self.ends.nbytes + self.marks.nbytes


class TokenRows(Protocol):
    """A fit's are too large for memory, and come from disk one prompt at a time."""

    def __getitem__(self, row: int, /) -> Tokens: ...


@dataclass(frozen=True, slots=True)
class StoredBits:
    """`States.bits` that are too large for memory, and are read one prompt at a time."""

    shape: tuple[int, ...]
    read: Callable[[int], NDArray[np.uint16]]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice | Ints) -> NDArray[np.uint16]:
        if isinstance(rows, int | np.integer):
            return self.read(int(rows))
        chosen = np.arange(len(self))[rows].tolist()
        bits = np.empty((len(chosen), *self.shape[1:]), np.uint16)
        for place, row in enumerate(chosen):
            bits[place] = self.read(row)
        return bits


@dataclass(frozen=True, slots=True)
class States:
    """Layers count as in transformers: k follows block k, and the last follows the final norm.

    Values stay in bfloat16, as models emit them. That halves memory, and only the layers that
    a check asks for are ever widened.
    """

    layers: tuple[int, ...]
    bits: NDArray[np.uint16] | StoredBits  # [prompts, layers, width]
    chosen: Ints | None = None  # a subset of `bits`, so that selecting rows copies nothing
    tokens: TokenRows | None = None  # by row of `bits`, if the back end reads every token

    @classmethod
    def from_floats(cls, layers: Sequence[int], values: NDArray[Any]) -> States:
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

    def take(self, rows: Ints | Bools | slice) -> States:
        current = np.arange(len(self.bits)) if self.chosen is None else self.chosen
        return States(self.layers, self.bits, current[rows], self.tokens)

    def with_tokens(self, tokens: Sequence[Tokens]) -> States:
        """These prompts with other values for their tokens."""
        rows = range(len(self.bits)) if self.chosen is None else self.chosen.tolist()
        return States(self.layers, self.bits, self.chosen, dict(zip(rows, tokens, strict=True)))

    def tokens_of(self, row: int) -> Tokens:
        assert self.tokens is not None
        return self.tokens[row if self.chosen is None else int(self.chosen[row])]

    def pick(self, layers: Sequence[int]) -> Floats:
        """These layers as a new float32 array, [prompts, layers, width]."""
        columns = [self.layers.index(layer) for layer in layers]
        if isinstance(self.bits, StoredBits):
            wide = np.empty((len(self), len(columns), self.width), np.uint32)
            for place, row in enumerate(range(len(self)) if self.chosen is None else self.chosen):
                wide[place] = self.bits[row][columns]
        elif self.chosen is None:
            wide = self.bits.take(columns, axis=1).astype(np.uint32)
        else:
            wide = self.bits[self.chosen[:, None], columns].astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)

    def finite(self) -> bool:
        bits = self.bits[slice(None) if self.chosen is None else self.chosen]
        # The exponent is all ones from these values up, without and with the sign bit.
        return bool(bits.view(np.int16).max(initial=0) < 0x7F80 and bits.max(initial=0) < 0xFF80)


def unit(vectors: Floats) -> Floats:
    """Scale the last axis to length one; a zero vector stays zero."""
    lengths = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))
    scaled: Floats = vectors / np.maximum(lengths, np.float32(1e-12))[..., None]
    return scaled


def blend(states: Floats) -> Floats:
    """The mean over layers of states at length one: [rows, layers, width] to [rows, width]."""
    scales = 1 / (np.sqrt(np.vecdot(states, states)) * states.shape[1] + np.float32(1e-12))
    means: Floats = (scales[:, None] @ states)[:, 0]
    return means
