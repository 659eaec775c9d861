"""Marks each token with a hash of its sentence, by which the stream rule tells repeated text."""

import re
import zlib
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

SENTENCE_END = re.compile(r"\n+|[.!?](?= )|[。！？]")


def sentence_marks(text: str, ends: NDArray[Any], cuts: Iterable[int] = ()) -> NDArray[np.uint16]:
    """For tokens that end at these characters. A sentence also ends at each of `cuts`."""
    stops = sorted({*(found.end() for found in SENTENCE_END.finditer(text)), *cuts})
    sentences = pairwise([0, *stops, len(text)])
    marks = np.array([zlib.crc32(text[start:end].strip().encode()) for start, end in sentences])
    return marks[np.searchsorted(stops, ends)].astype(np.uint16)
