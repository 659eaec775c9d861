"""Scores by KV-cache slot, so that a token from the prefix cache need not be computed again.

A request's cache salt names its heads. It can therefore hit only blocks that were computed, and
scored, for those very heads.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]


class Table:
    """It lies in host memory, where the scores go anyway."""

    def __init__(self, group: int, blocks: int, block_size: int) -> None:
        self.group = group  # of the KV cache, whose block ids it follows
        self._scores: Scores = np.empty((blocks, block_size, 0), np.float32)

    def write(self, blocks: Sequence[int], position: int, rows: Scores) -> None:
        size, heads = self._scores.shape[1], rows.shape[1]
        self._widen(heads)
        while len(rows):
            block, slot = divmod(position, size)
            own, rows = rows[: size - slot], rows[size - slot :]
            self._scores[blocks[block], slot : slot + len(own), :heads] = own
            position += len(own)

    def read(self, blocks: Sequence[int], start: int, end: int, heads: int) -> Scores:
        size = self._scores.shape[1]
        self._widen(heads)
        own = self._scores[blocks[start // size : -(-end // size)], :, :heads]
        return own.reshape(-1, heads)[start % size :][: end - start]

    def copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        """As vLLM does when a request hits a part of a block."""
        for source, target in pairs:
            self._scores[target] = self._scores[source]

    def forget(self) -> None:
        """After a fault, a slot may hold its former owner's scores."""
        self._scores.fill(np.nan)

    def _widen(self, heads: int) -> None:
        if (more := heads - self._scores.shape[2]) > 0:
            self._scores = np.pad(self._scores, ((0, 0), (0, 0), (0, more)), constant_values=np.nan)


def table_for(cache: Any, config: Any) -> Table | str:
    """Or why there can be none."""
    if config.kv_transfer_config and config.kv_transfer_config.kv_connector:
        return "a KV connector fills blocks without running the model"
    if config.parallel_config.decode_context_parallel_size > 1:
        return "decode context parallelism spreads a block over several workers"
    for index, group in enumerate(cache.kv_cache_groups):
        if size := _full_attention_block_size(group):
            return Table(index, cache.num_blocks, size)
    return "no layer of the model keeps a cache slot for every token"


def _full_attention_block_size(group: Any) -> int:
    """By exact name: some subclasses free blocks early."""
    if hasattr(group, "manager_cls"):  # from vLLM 0.35
        return group.block_size if group.manager_cls.__name__ == "FullAttentionManager" else 0
    spec = group.kv_cache_spec
    kinds = {type(each).__name__ for each in getattr(spec, "kv_cache_specs", {0: spec}).values()}
    return spec.block_size if kinds <= {"FullAttentionSpec", "MLAAttentionSpec"} else 0
