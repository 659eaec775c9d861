"""Chooses what leaves the review queue, so that a caller who floods it loses their own items."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence


def stream_of(item_id: str) -> str:
    return item_id.rpartition(".")[0]


def past_caps(ids: Sequence[str], caps: dict[str, int]) -> list[str]:
    """What each stream holds past its cap. The ids come least urgent first."""
    held = Counter(map(stream_of, ids))
    chosen = []
    for item_id in ids:
        stream = stream_of(item_id)
        if stream in caps and held[stream] > caps[stream]:
            held[stream] -= 1
            chosen.append(item_id)
    return chosen


def from_largest(
    ids: Sequence[str], count: int, owner_of: Callable[[str], str], share: int
) -> list[str]:
    """`count` of the ids, which come least urgent first.

    Each is taken from the owner who then holds most. Once none holds more than `share`, urgency
    alone decides.
    """
    held: dict[str, deque[str]] = defaultdict(deque)
    for item_id in ids:
        held[owner_of(item_id)].append(item_id)
    largest = [(-len(own), owner) for owner, own in held.items()]
    heapq.heapify(largest)
    chosen: list[str] = []
    while len(chosen) < count and largest and -largest[0][0] > share:
        minus_size, owner = largest[0]
        heapq.heapreplace(largest, (minus_size + 1, owner))
        chosen.append(held[owner].popleft())
    taken = set(chosen)
    return chosen + [each for each in ids if each not in taken][: count - len(chosen)]
