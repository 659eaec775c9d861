"""What a head reads of a prompt: every token's state if the back end gives them, else the last."""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detector.states import Floats, States, Tokens, blend, unit
from detector.training import layers_at

_LAST_TOKEN_EIGHTHS = (4, 5, 6, 7, 8)  # of the model's depth


@dataclass(frozen=True, slots=True)
class Features:
    """A `TokenMap` for fitting: each token's state, in a byte for each dimension."""

    layers: tuple[int, ...]

    @classmethod
    def among(cls, readable: tuple[int, ...]) -> Features:
        """A back end that reads every token stops at the layer that suits heads best."""
        return cls(readable[-1:])

    @property
    def id(self) -> str:
        return f"features {self.layers}"

    def __call__(self, states: Floats) -> NDArray[np.int8]:
        values = blend(states)
        peaks = np.maximum(np.abs(values).max(axis=1, keepdims=True), 1e-12)
        return np.asarray(np.rint(values / peaks * 127), np.int8)


def head_layers(states: States) -> tuple[int, ...]:
    if states.tokens is None:
        return layers_at(states.layers, _LAST_TOKEN_EIGHTHS)
    return Features.among(states.layers).layers


def features_of(states: States, row: int, layers: tuple[int, ...]) -> Tokens:
    """In float32. If these states have tokens, their values must be those of `Features`."""
    if states.tokens is not None:
        own = states.tokens_of(row)
        return Tokens(unit(own.values.astype(np.float32)), own.texts, own.ends, own.marks)
    own_states = states if len(states) == 1 else states.take(slice(row, row + 1))
    values, nowhere = blend(own_states.pick(layers)), np.zeros(1, np.int32)
    return Tokens(
        values, nowhere, nowhere, np.array([zlib.crc32(values.tobytes()) % 2**16], np.uint16)
    )
