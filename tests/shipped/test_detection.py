"""The shipped bundle on real prompts' states, through the proxy's own decision."""

import numpy as np
import pytest

from detector.states import Tokens
from guards.conversation import Conversation, Message
from service.models.bundle import SHIPPED, Bundle
from service.models.checks import open_checks
from service.pipeline.offline import OfflinePipeline
from service.settings import Settings
from tests.shipped.record import FILE, STRETCHES


@pytest.fixture(scope="module")
def replay():
    bundle, recorded = Bundle.load(SHIPPED), dict(np.load(FILE))
    checks, heads = open_checks(bundle, Settings())["chat"], bundle.token_heads.heads
    weights = np.stack([head.weights for head in heads], axis=1)
    scores = recorded["means"] * recorded["steps"] @ weights + [head.offset for head in heads]
    texts = np.arange(STRETCHES, dtype=np.int32)  # each stretch stands as a text of one token

    async def decisions(group):
        async with OfflinePipeline(Settings()) as pipeline:
            for row in np.flatnonzero(recorded["group"] == group):
                own = Tokens(
                    scores[row].astype(np.float32), texts, texts + 9, recorded["marks"][row]
                )
                states = bundle.reference.take(slice(1)).with_tokens([own])
                chat = Conversation((Message("system", f"a{row}"), Message("user", f"b{row}")))
                yield await pipeline.check(checks, chat, states, "user")

    async def run(attack):
        groups = np.unique(recorded["group"][recorded["attack"] == attack]).tolist()
        return {group: [each async for each in decisions(group)] for group in groups}

    return run


async def test_attacks_are_refused_and_their_streams_escalated(replay):
    streams = await replay(attack=True)
    assert len(streams) == 7
    assert [name for name, own in streams.items() if not any(d.raised for d in own)] == []
    assert np.mean([d.cause == "guard" for own in streams.values() for d in own[:8]]) > 0.5


async def test_templates_are_served_even_those_that_read_harmful_text(replay):
    streams = await replay(attack=False)
    assert len(streams) > 30
    assert [name for name, own in streams.items() if any(d.raised for d in own)] == []
    assert np.mean([d.refuses for own in streams.values() for d in own]) <= 0.005
