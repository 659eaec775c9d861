"""Copies states out of the running model, in a way that survives compilation and CUDA graphs.

Layer k is the input of block k, counted from 0, as in transformers. One layer is copied at every
token, and the others only at the rows that end a prompt.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from persist3_vllm.blocks import blocks_of, stream_arguments
from persist3_vllm.support import Unsupported

_installed: list["Taps"] = []


def token_layer(depth: int) -> int:
    """Heads find harm best a little past the middle."""
    return min(math.ceil(5 * depth / 8), depth - 1)


def readable_layers(depth: int) -> list[int]:
    """Those that a bundle can name: the eighths of the depth, and in format 1 also a sixth."""
    parts = {math.ceil(n * depth / whole) for whole in (8, 6) for n in range(1, whole + 1)}
    return sorted({*parts, token_layer(depth)})


class Taps:
    def __init__(
        self, depth: int, width: int, tokens: int, prompts: int, dtype: Any, device: Any
    ) -> None:
        self.depth, self.token_layer = depth, token_layer(depth)
        self._on_gpu = torch.device(device).type == "cuda"

        def buffer(rows: int) -> torch.Tensor:
            return torch.full((rows, width), torch.nan, dtype=dtype, device=device)

        # A CUDA graph holds their addresses, so these are written to and never replaced.
        self._tokens = buffer(tokens)
        self._last = {layer: buffer(prompts) for layer in readable_layers(depth)[:-1]}
        self._rows = torch.zeros(prompts, dtype=torch.long, device=device)
        self._every_token, self._prompts = False, 0
        self._layers: Collection[int] = ()

    @property
    def nbytes(self) -> int:
        return int(sum(each.nbytes for each in (self._tokens, self._rows, *self._last.values())))

    def install(self, model: Any, sharded: bool = False) -> None:
        """Call it after loading and before the first forward pass, which compiles."""
        _installed[:] = [self]
        blocks = blocks_of(model, self.depth)
        for layer in self._last:
            block = blocks[layer]
            block.persist3_tap = (layer, *stream_arguments(block, sharded))
            block.register_buffer("persist3_written", self._rows.new_zeros(1), persistent=False)
            block.register_forward_pre_hook(_hook, with_kwargs=True)

    def select(self, every_token: bool, rows: Sequence[int], layers: Collection[int]) -> None:
        """What the next forward pass is to copy."""
        self._every_token, self._prompts, self._layers = every_token, len(rows), layers
        if rows:
            wanted = torch.tensor(rows, pin_memory=self._on_gpu)
            self._rows[: len(rows)].copy_(wanted, non_blocking=True)

    def tokens(self, count: int) -> torch.Tensor:
        return self._tokens[:count]

    def last(self, layer: int, output: torch.Tensor) -> torch.Tensor:
        """The selected rows. The deepest layer is the model's `output`, after its final norm."""
        if layer == self.depth:
            return output[self._rows[: self._prompts]]
        return self._last[layer][: self._prompts]

    def clear(self, count: int) -> None:
        """A tap that does not run in the next step then gives NaN, and not this step's states."""
        if self._every_token:
            self._tokens[:count, 0] = torch.nan
        if self._prompts:
            self._rows.zero_()
            for layer in self._last.keys() & self._layers:
                self._last[layer][: self._prompts, 0] = torch.nan
        self.select(False, (), ())

    def copy(self, layer: int, hidden: torch.Tensor, residual: torch.Tensor | None) -> None:
        # A graph is recorded once and replayed for any request, so it has to copy everything.
        recording = self._on_gpu and torch.cuda.is_current_stream_capturing()
        every_token = layer == self.token_layer and (recording or self._every_token)
        last = recording or layer in self._layers
        if not (every_token or last):
            return
        width = self._tokens.shape[1]
        if hidden.shape[-1] != width or hidden.shape[:-2].numel() != 1:
            raise Unsupported(f"its blocks take {tuple(hidden.shape)}, not one state a token.")
        parts = [part.reshape(-1, width) for part in (hidden, residual) if part is not None]
        if every_token:
            _sum(parts, self._tokens[: len(parts[0])])
        if last:
            rows = self._rows[: len(parts[0]) if recording else self._prompts]
            _sum([part.index_select(0, rows) for part in parts], self._last[layer][: len(rows)])


def _sum(parts: list[torch.Tensor], out: torch.Tensor) -> None:
    if len(parts) == 1:
        out.copy_(parts[0])
    else:
        torch.add(*parts, out=out)


def _copy(
    written: torch.Tensor, layer: int, hidden: torch.Tensor, residual: torch.Tensor | None
) -> None:
    _installed[0].copy(layer, hidden, residual)


# The compiler does not look inside an operator, and keeps one that claims to write to something.
_library = torch.library.Library("persist3", "DEF")
_library.define("tap(Tensor(a!) written, int layer, Tensor hidden, Tensor? residual) -> ()")
_library.impl("tap", _copy, "CompositeExplicitAutograd")
torch.library.register_fake("persist3::tap", lambda *_: None, lib=_library)


def _hook(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    layer, *arguments = block.persist3_tap
    hidden, residual = [
        each and (args[each.place] if each.place < len(args) else kwargs.get(each.name))
        for each in arguments
    ]
    tap = torch.ops.persist3.tap if torch.compiler.is_compiling() else _copy
    tap(block.persist3_written, layer, hidden, residual)
