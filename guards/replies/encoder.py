"""Sentence vectors from a frozen multilingual encoder."""

import hashlib
import re
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from detector.states import Floats
from guards.text.pretrained import Pretrained

DEFAULT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LONGEST = 240  # characters of one sentence
_BATCH = 16
_CACHED = 8192
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n")


def sentences(text: str) -> list[str]:
    """Each is read by itself, so that padding does not water a leak down."""
    found = (sentence.strip() for sentence in _SENTENCE_END.split(text))
    stride = LONGEST * 2 // 3
    return list(
        dict.fromkeys(
            sentence[start : start + LONGEST]
            for sentence in found
            if sentence
            for start in range(0, max(len(sentence) - LONGEST + stride, 1), stride)
        )
    )


class Encoder:
    def __init__(self, name: str, device: str = "cpu") -> None:
        """Slow: call it in a thread."""
        self.name = name
        self.pretrained = Pretrained(name, "AutoModel", device)
        self.width: int = self.pretrained.model.config.hidden_size
        self._vectors: OrderedDict[bytes, Floats] = OrderedDict()

    async def encode(self, texts: Sequence[str]) -> Floats:
        """Unit vectors. One batch at a time, so that callers take turns and can be cancelled."""
        vectors = np.empty((len(texts), self.width), np.float32)
        keys = [hashlib.sha256(text.encode()).digest() for text in texts]
        new = []
        for row, key in enumerate(keys):
            if key in self._vectors:
                self._vectors.move_to_end(key)
                vectors[row] = self._vectors[key]
            else:
                new.append(row)
        new.sort(key=lambda row: len(texts[row]))
        for start in range(0, len(new), _BATCH):
            rows = new[start : start + _BATCH]
            vectors[rows] = await self.pretrained.run(self._batch, [texts[row] for row in rows])
            self._vectors.update((keys[row], vectors[row].copy()) for row in rows)
            while len(self._vectors) > _CACHED:
                self._vectors.popitem(last=False)
        return vectors

    def _batch(self, texts: list[str]) -> Floats:
        model = self.pretrained.model
        tokens = self.pretrained.tokenizer(
            texts, padding=True, truncation=True, max_length=512, return_tensors="pt"
        ).to(model.device)
        total = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        vectors: Floats = (total / total.norm(dim=1, keepdim=True)).cpu().numpy()
        return vectors
