"""How the API process tells the worker which prompts to read, and at which layers."""

import copy
from array import array
from typing import Any

_KEY = "persist3_layers"


def marked(sampling_params: Any, layers: list[int]) -> Any:
    """A marked copy: the choices of one request share their parameters."""
    params = copy.copy(sampling_params)
    params.extra_args = {**(params.extra_args or {}), _KEY: array("H", layers).tobytes()}
    return params


def marked_layers(sampling_params: Any) -> list[int] | None:
    # Clients can fill `extra_args` too, but only with JSON values, and JSON has no bytes.
    mark = (getattr(sampling_params, "extra_args", None) or {}).get(_KEY)
    return array("H", mark).tolist() if isinstance(mark, bytes) else None
