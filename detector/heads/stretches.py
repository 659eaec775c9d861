"""A stretch is a run of tokens within one text. A prompt's score is that of its worst stretch."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detector.states import Floats, Ints

STRETCH_TOKENS = 12  # so that several tokens have to agree, and one alarming word is not enough


class Stretches(NamedTuple):
    means: Floats  # [stretches, values]
    first: Ints
    last: Ints


def stretches(values: Floats, texts: NDArray[np.int32], stride: int = 1) -> Stretches:
    """Every `stride`-th stretch, counting back from each text's end. A shorter text is one."""
    last = np.arange(len(texts))
    starts, ends = np.searchsorted(texts, texts), np.searchsorted(texts, texts, side="right") - 1
    first = np.maximum(last - STRETCH_TOKENS + 1, starts)
    whole = (last - first + 1 == STRETCH_TOKENS) | (last == ends)
    kept = whole & ((ends - last) % stride == 0)
    first, last = first[kept], last[kept]
    sums = np.zeros((len(values) + 1, values.shape[1]))
    values.cumsum(axis=0, dtype=np.float64, out=sums[1:])
    means = (sums.take(last + 1, axis=0) - sums.take(first, axis=0)) / (last - first + 1)[:, None]
    return Stretches(means.astype(np.float32), first, last)
