"""A stretch is a run of tokens within one text. A prompt's score is that of its worst stretch."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detector.states import Floats, Ints

STRETCH_TOKENS = 12  # so that several tokens have to agree, and one alarming word is not enough


class Stretches(NamedTuple):
    means: Floats  # [stretches, values]
    first: Ints
    last: Ints


def stretches(values: NDArray[Any], texts: NDArray[np.int32], stride: int = 1) -> Stretches:
    """Every `stride`-th stretch, counting back from each text's end. A shorter text is one."""
    last = np.arange(len(texts))
    starts, ends = np.searchsorted(texts, texts), np.searchsorted(texts, texts, side="right") - 1
    first = np.maximum(last - STRETCH_TOKENS + 1, starts)
    whole = (last - first + 1 == STRETCH_TOKENS) | (last == ends)
    kept = whole & ((ends - last) % stride == 0)
    first, last = first[kept], last[kept]
    # Running totals over a long prompt would lose a stretch's digits in float32.
    totals = np.zeros((len(texts) + 1, values.shape[1]), np.float64 if stride == 1 else np.float32)
    np.cumsum(values, axis=0, dtype=totals.dtype, out=totals[1:])
    means = (totals[last + 1] - totals[first]) / (last - first + 1).astype(totals.dtype)[:, None]
    return Stretches(means.astype(np.float32, copy=False), first, last)
