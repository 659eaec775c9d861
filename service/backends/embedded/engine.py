"""What the reader and the writer need of a runtime. Every method blocks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from detector.states import Floats

# What later tokens need of earlier ones, such as their keys and values. The axis before the
# last runs over tokens, and the rest is the engine's own affair.
Memory = NDArray[Any]


class Step(NamedTuple):
    """Some tokens of one sequence."""

    tokens: Sequence[int]
    context: Memory | None  # of the earlier tokens that they may attend to


class Output(NamedTuple):
    states: Floats  # [tokens, layers, width]
    memory: Memory


class Engine(Protocol):
    def forward(
        self, steps: Sequence[Step], layers: Sequence[int], between: Callable[[], None] = ...
    ) -> list[Output]:
        """Run as far as the deepest of `layers`, calling `between` wherever it can pause.

        A step's output does not depend on the other steps, to the last bit.
        """

    def logits(self, state: Floats) -> Floats:
        """Of the next token, from the last layer's state, or from one in each row."""
