"""How the API process tells the worker what to read of a request."""

import copy
import json
from typing import Any, NamedTuple

STATES = "states"  # in place of some heads' id: each token's own state, to fit heads on
_KEY = "persist3"


class Mark(NamedTuple):
    layers: list[int]  # whose states are wanted at `position`
    position: int
    heads: str = ""  # the id of those that score every token
    first: int = 0  # the first position whose scores are reported
    reply: bool = False  # whether generated tokens are reported too


def marked(sampling_params: Any, mark: Mark) -> Any:
    """A marked copy: the choices of one request share their parameters."""
    params = copy.copy(sampling_params)
    params.extra_args = {**(params.extra_args or {}), _KEY: json.dumps(mark).encode()}
    return params


def mark_of(sampling_params: Any) -> Mark | None:
    # Clients can fill `extra_args` too, but only with JSON values, and JSON has no bytes.
    mark = (getattr(sampling_params, "extra_args", None) or {}).get(_KEY)
    return Mark(*json.loads(mark)) if isinstance(mark, bytes) else None
