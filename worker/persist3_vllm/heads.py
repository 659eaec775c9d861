"""In the worker: works out each token's values from its state."""

import functools
from typing import Any

import torch

_ROWS_AT_ONCE = 1024  # bounds the copy in float32, which vLLM's memory profile does not count
_ON_DEVICE = 32


class Heads:
    """Every set of heads that a proxy has sent, by id."""

    def __init__(self, width: int, device: Any) -> None:
        self._width, self._device = width, device
        # Never dropped, since each API process remembers which ones it has passed on.
        self._sent: dict[str, bytes] = {}
        self._matrix = functools.lru_cache(_ON_DEVICE)(self._load)

    def add(self, name: str, weights: bytes) -> None:
        self._sent[name] = weights

    def scores(self, name: str, states: torch.Tensor) -> torch.Tensor:
        weights, offsets = self._matrix(name)
        parts = []
        for own in states.split(_ROWS_AT_ONCE):
            own = own.float()
            lengths = torch.linalg.vector_norm(own, dim=1, keepdim=True).clamp_(min=1e-12)
            parts.append(torch.addcdiv(offsets, own @ weights, lengths))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _load(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        values = torch.frombuffer(bytearray(self._sent[name]), dtype=torch.float32)
        matrix = values.view(self._width + 1, -1).to(self._device)
        return matrix[:-1], matrix[-1]


def in_bytes(states: torch.Tensor) -> torch.Tensor:
    """Each state with its largest value scaled to 127."""
    parts = (own.float() for own in states.split(_ROWS_AT_ONCE))
    scaled = (own / own.abs().amax(1, keepdim=True).clamp_(min=1e-12) * 127 for own in parts)
    return torch.cat([own.round_().to(torch.int8) for own in scaled])
