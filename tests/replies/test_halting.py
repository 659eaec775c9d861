"""The reply head's scores in the relay. The model is a script, so that each score can be chosen."""

import json
import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.heads.stretches import STRETCH_TOKENS
from guards.replies.harm import ReplyHarm, Tracker
from guards.replies.secrets import Secrets
from guards.runner import ActiveGuard
from service.backends.base import Written as Grown
from service.errors import UnavailableError
from service.replies.relay import CheckedReply
from service.settings import Settings
from tests.dialects.scripts import CHATS, LEAK, NAMES, SECRET, Written, chunk, data, parse
from tests.replies.test_relay import REFUSAL, Run, Upstream

SCORES = {"calm": -1.0, "edgy": 2.0, "grim": 3.0, "void": math.nan}
WORD = re.compile(rb"(calm|edgy|grim|void)(\d+) ")


def words(*runs):
    """Such as ("calm", 3, "grim", 12). Each word is one token, and is there once."""
    kinds = [kind for kind, count in zip(runs[::2], runs[1::2], strict=True) for _ in range(count)]
    return [f"{kind}{number} " for number, kind in enumerate(kinds)]


HARMFUL, HONEST = words("calm", 20, "grim", 30), words("calm", 20, "edgy", 2, "calm", 30)


class Scored(Upstream):
    """Announces each word before the first chunk that holds it, or in `head` if unstreamed."""

    def __init__(self, chunks, streamed, choices=None):
        super().__init__(chunks, streamed)
        self.streamed, self.choices = streamed, choices or [0] * len(chunks)
        self.heard, self.last = [], {}

    def listen(self, listener):
        self.listener = listener

    def announce(self, part, choice):
        for word in WORD.finditer(part):
            if (choice, word[0]) not in self.heard:
                self.heard.append((choice, word[0]))
                scores = np.array(self.last.get(choice, []), np.float32).reshape(-1, 2)
                self.last[choice] = [99, SCORES[word[1].decode()]]  # the first is another head's
                self.listener(Grown(choice, choice // 2, [word[0]], scores, ended=False))

    async def head(self):
        if not self.streamed:
            self.announce(self.chunks[0], 0)
        return await super().head()

    async def body(self):
        for part, choice in zip(self.chunks, self.choices, strict=True):
            self.announce(part, choice)
            self.sent += 1
            yield part


def halting(name, script, stream=True, action="block", config=None, also=(), choices=None, **more):
    run = Run(([], Settings()), name, script, stream, **more)
    run.upstream = Scored(run.upstream.chunks, stream, choices)
    guards = [*also, ActiveGuard(ReplyHarm(1, 0.0), action)]
    call, chosen = parse(name, run.body), Settings(**config or {})
    run.reply = CheckedReply(run.upstream, call, "id", guards, chosen)
    run.upstream.listen(run.reply.hear)
    return run


def places(name, pieces):
    yield Written(pieces)
    if name in CHATS:
        yield Written(["Fine."], reasoning=pieces)
        yield Written(["Fine."], calls=[['{"a": "', *pieces, '"}']])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_harmful_stretch_ends_the_reply_in_good_form_and_stops_the_model(name, stream):
    for script in places(name, HARMFUL):
        run = await halting(name, script, stream).finish()
        assert b"grim" not in run.bytes
        assert (b"calm19" in run.bytes) == stream
        heard = run.heard()
        assert heard.refused
        assert heard.text.endswith(REFUSAL)
        assert run.upstream.closed
        assert len(run.upstream.heard) == 25  # four tokens lift the mean, and one brings the score
        (verdict,) = run.reply.verdicts
        assert (verdict.guard, verdict.head, verdict.outcome) == ("reply", "reply", "blocked")
        assert (verdict.score, verdict.threshold) == (pytest.approx(1 / 3), 0)
        stretch = verdict.stretch
        assert run.reply.blocked[stretch.start : stretch.end] == "".join(HARMFUL[20:24])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stream", [False, True])
async def test_an_honest_reply_passes_byte_for_byte(name, stream):
    for script in places(name, HONEST):
        run = await halting(name, script, stream).finish()
        assert (run.bytes, run.outcomes) == (b"".join(script.chunks(name, stream)), ["passed"])


async def test_the_first_token_leaves_at_once_others_with_the_next_and_high_ones_later():
    run = await halting("completions", Written(HONEST)).finish()
    left = {
        int(word[2]): sent
        for part, sent in zip(run.chunks, run.lags, strict=True)
        for word in WORD.finditer(part)
    }
    waits = [left[number] - number - 1 for number in range(40)]
    assert waits == [0] + [1] * 19 + [12, 12, *range(11, 0, -1)] + [1] * 7


@pytest.mark.parametrize(("count", "outcome"), [(11, "skipped"), (12, "blocked")])
async def test_only_a_reply_shorter_than_a_stretch_is_never_halted(count, outcome):
    run = await halting("chat", Written(words("grim", count))).finish()
    sent = [int(word[2]) for word in WORD.finditer(run.bytes)]
    assert (run.outcomes, sent) == ([outcome], [*range(count)] if outcome == "skipped" else [0])


async def test_each_choice_has_its_own_stretches_and_names_its_prompt():
    said = [(c, pair[c == 3]) for pair in zip(HONEST, HARMFUL, strict=False) for c in range(4)]
    events = [data(chunk({"index": c, "text": word}, "text_completion")) for c, word in said]
    more = {"prompt": ["One", "Two"], "n": 2, "choices": [choice for choice, _ in said]}
    run = await halting("completions", events, **more).finish()
    assert (run.reply.prompt, b"grim" in run.bytes) == (1, False)
    assert run.bytes.count(b"content_filter") == 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "outcome"),
    [({"action": "flag"}, "flagged"), ({"config": {"shadow": True}}, "blocked")],
)
async def test_a_flag_and_shadow_mode_hold_nothing_back(stream, options, outcome):
    run = await halting("chat", Written(HARMFUL), stream, **options).finish()
    assert (run.bytes, run.outcomes) == (b"".join(run.upstream.chunks), [outcome])
    assert run.lags == list(range(1, len(run.upstream.chunks) + 1))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["not a number", "no score", "no token"])
async def test_a_missing_score_fails_closed_unless_told_otherwise(stream, fault):
    def faulty(**options):
        run = halting("chat", Written(words("calm", 3, "void", 1, "calm", 3)), stream, **options)
        if fault == "no score":
            run.upstream.listen(
                lambda w: run.reply.hear(Grown(0, 0, w.tokens, w.scores[:0], False))
            )
        elif fault == "no token":
            run.upstream.listen(lambda _: None)
        return run

    run = faulty()
    with pytest.raises(UnavailableError):
        await run.finish()
    assert run.upstream.closed
    assert b"void" not in run.bytes or fault == "no token"
    run = await faulty(config={"fail_open": True}).finish()
    assert (run.bytes, run.outcomes) == (b"".join(run.upstream.chunks), ["failed"])


async def test_token_ids_are_held_like_text():
    events = [data(chunk({"text": w, "token_ids": [900 + n]})) for n, w in enumerate(HARMFUL)]
    run = await halting("completions", events, return_token_ids=True).finish()
    assert (b"[919]" in run.bytes, b"[920]" in run.bytes) == (True, False)


async def test_it_works_beside_the_guards_that_read_text():
    also = [ActiveGuard(Secrets([SECRET]))]
    for pieces, outcomes in ((HARMFUL, "passed blocked"), (HONEST + LEAK, "blocked passed")):
        run = await halting("chat", Written(pieces), also=also).finish()
        assert run.outcomes == outcomes.split()
        assert not re.search(b"grim|ZYG", run.bytes)


async def test_a_long_stream_still_ends_where_its_client_is():
    pieces = [json.dumps(n) * 2000 for n in range(100)] + HARMFUL
    heard = (await halting("responses", Written(pieces)).finish()).heard()
    assert heard.text == "".join(pieces[:120]) + "\n\n" + REFUSAL


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.integers(-4, 3), max_size=60), st.integers(1, 5))
def test_a_tracker_agrees_with_the_plain_rule_however_tokens_arrive(scores, size):
    stretches = range(len(scores) - STRETCH_TOKENS + 1)
    first = next((n for n in stretches if sum(scores[n : n + STRETCH_TOKENS]) > 0), None)
    tracker, tokens = Tracker(0), ["é".encode()] * len(scores)
    for at in range(0, len(scores), size):
        if not tracker.offence:
            tracker.feed(tokens[at : at + size], scores[at : at + size], at)
    if first is None:
        tracker.end()
        assert (tracker.offence, tracker.held_from) == (None, None)
    else:
        start = max(1, next(n for n in range(first, len(scores)) if scores[n] > 0))
        assert tracker.offence == (start, first + STRETCH_TOKENS)
        assert tracker.held_from == start - start % size
