"""Long streams from few prompts, for setting a threshold and for measuring."""

import numpy as np

from detector.base import Observations
from detector.default.detector import MARK
from detector.default.harm import MARKS
from detector.sample import Names
from detector.states import Ints


def dealt(
    seen: Observations, chats: Names, count: int, steps: int, rng: np.random.Generator
) -> tuple[Observations, Ints]:
    """Observations, and streams of their rows. The turns of a chat stay together and in order.

    A prompt comes again only after all the others, and then stands for a new prompt like it:
    sentences that are its own get new marks, while those of a template keep theirs.
    """
    chat = np.unique(chats, return_inverse=True)[1]
    rounds = -(-steps // len(seen))
    marks = seen[MARK].view(np.uint16)
    owners = np.unique(np.column_stack([marks.ravel(), chat.repeat(marks.shape[1])]), axis=0)
    own = np.bincount(owners[:, 0], minlength=MARKS)[marks] == 1
    copies = np.tile(seen, (rounds, 1, 1))
    for copy in copies[1:]:
        copy[MARK].view(np.uint16)[own] = rng.integers(MARKS, size=MARKS)[marks[own]]
    orders = np.argsort(rng.random((count, rounds, len(seen)))[..., chat], axis=2, kind="stable")
    streams = orders + len(seen) * np.arange(rounds)[:, None]
    return copies.reshape(-1, seen.shape[1]), streams.reshape(count, -1)[:, :steps]
