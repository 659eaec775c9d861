"""Finds a model's blocks, and the arguments in which each is given the residual stream."""

import dis
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from persist3_vllm.support import Unsupported

_HIDDEN = ("hidden_states", "hidden", "x")
_RESIDUAL = "residual"
_REDUCING = re.compile("all_?reduce|reduced|is_partial|forward_fused")


class Argument(NamedTuple):
    place: int
    name: str


def blocks_of(model: Any, depth: int) -> Any:
    if hasattr(model, "get_language_model"):
        model = model.get_language_model()
    lists = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == depth]
    if not lists:
        raise Unsupported(f"{type(model).__name__} has no list of {depth} blocks.")
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))


def stream_arguments(block: Any, sharded: bool) -> tuple[Argument, Argument | None]:
    """The one or two whose sum is the stream.

    Most of vLLM's blocks leave the sum to the next block's norm. Some, such as Granite's, are
    given the sum and a `residual` that they overwrite unread. A few also leave it the sum over
    `sharded` workers. There only `residual` is whole, and it is the stream half a block earlier.
    """
    names = list(inspect.signature(block.forward).parameters)
    hidden = next((name for name in _HIDDEN if name in names), None)
    if hidden is None:
        raise Unsupported(f"{type(block).__name__} takes no `hidden_states`.")
    forward = inspect.unwrap(block.forward)
    if not (_RESIDUAL in names and _reads(forward, _RESIDUAL)):
        return Argument(names.index(hidden), hidden), None
    residual = Argument(names.index(_RESIDUAL), _RESIDUAL)
    if sharded and any(map(_REDUCING.search, forward.__code__.co_names)):
        return residual, None
    return Argument(names.index(hidden), hidden), residual


def _reads(function: Callable[..., Any], name: str) -> bool:
    """Whether the first thing that it does with this parameter is to read it."""
    for step in dis.get_instructions(function):
        # One instruction can hold two operations, as STORE_FAST_LOAD_FAST does.
        operations = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        for operation, used in zip(operations, names, strict=False):
            if used == name and ("FAST" in step.opname or "DEREF" in step.opname):
                return operation == "LOAD"
    return False
