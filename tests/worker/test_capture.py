"""The worker's half, under a scheduler in miniature. A token's state spells out its prefix."""

import itertools
import zlib
from dataclasses import dataclass, field
from random import Random
from types import SimpleNamespace as Bag

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from persist3_vllm.capture import Capture
from persist3_vllm.heads import Heads
from persist3_vllm.marks import Mark, mark_of, marked
from persist3_vllm.table import Table, table_for
from persist3_vllm.taps import Taps

DEPTH, WIDTH, BLOCK, BLOCKS = 4, 3, 4, 400
LAYERS = [1, 4]
WEIGHTS = {
    name: np.random.default_rng(count).normal(size=(WIDTH + 1, count)).astype("f4")
    for name, count in (("old", 2), ("new", 3))
}


def state(tokens, layer):
    return np.array([zlib.crc32(bytes(tokens)) % 97, len(tokens), layer], "f4")


def scores(tokens, heads):
    own = np.array([state(tokens[: n + 1], 3) for n in range(len(tokens))])
    return (
        own / np.linalg.norm(own, axis=1, keepdims=True) @ WEIGHTS[heads][:-1] + WEIGHTS[heads][-1]
    )


@dataclass
class Request:
    name: str
    tokens: list
    mark: Mark | None
    computed: int | None = None  # None while it waits
    blocks: list = field(default_factory=list)
    seen: bool = False
    rejected: int = 0  # drafts of the last step, which the scheduler may still count
    rows: dict = field(default_factory=dict)
    states: bytes = b""


class Vllm:
    def __init__(self, random, v2=True, table=True):
        self.random, self.v2 = random, v2
        self.taps, heads = Taps(DEPTH, WIDTH, 200, 8, torch.float32, "cpu"), Heads(WIDTH, "cpu")
        for name, weights in WEIGHTS.items():
            heads.add(name, weights.tobytes())
        self.capture = Capture(self.taps, heads, Table(0, BLOCKS, BLOCK) if table else None)
        self.cache, self.free = {}, iter(random.sample(range(BLOCKS), BLOCKS))

    def step(self, requests, finished=(), skipped_layer=None):
        old = Bag(req_ids=[], new_block_ids=[], num_computed_tokens=[], resumed_req_ids=set())
        out = Bag(
            finished_req_ids=finished,
            scheduled_new_reqs=[],
            scheduled_cached_reqs=old,
            kv_cache_block_copies=[],
            num_scheduled_tokens={},
            scheduled_spec_decode_tokens={},
        )
        rows, gained = {}, {}
        for request in requests:
            rows[request.name], gained[request.name] = self._schedule(request, out)
        order = self.random.sample(sorted(rows), len(rows))
        self.capture.follow(out)
        step = self.capture.plan(out, order)
        padded = [*itertools.chain(*(rows[name] for name in order)), [0], [0]]
        for layer in range(1, DEPTH + 1):
            hidden = torch.tensor(np.array([state(prefix, layer) for prefix in padded]))
            if layer not in (DEPTH, skipped_layer):
                self.taps.copy(layer, hidden - 1, torch.ones_like(hidden))
        self.capture.read(step, hidden)
        reports = self.capture.settle(step, gained)
        for request in requests:
            if report := reports.get(request.name):
                request.states = request.states or report.states
                count = WEIGHTS[request.mark.heads].shape[1]
                own = np.frombuffer(report.rows, "f4").reshape(-1, count)
                request.rows = dict(enumerate(own, report.first)) | request.rows
        return reports

    def _schedule(self, request, out):
        random, tokens, salt = self.random, request.tokens, request.mark and request.mark.heads
        admitted, had = request.computed is None, len(request.blocks)
        if admitted:
            request.blocks, had, request.rejected = [], 0, 0
            ends = range(BLOCK, len(tokens), BLOCK)
            hits = (self.cache.get((salt, *tokens[:end])) for end in ends)
            request.blocks = [*itertools.takewhile(lambda block: block is not None, hits)]
            request.computed = BLOCK * len(request.blocks)
            partly = request.computed + 2
            if partly < len(tokens) and (source := self.cache.get((salt, *tokens[:partly]))):
                request.blocks.append(next(self.free))
                out.kv_cache_block_copies.append((source, request.blocks[-1]))
                request.computed = partly
        start, count = request.computed, random.randint(1, len(tokens) - request.computed)
        decoding = not admitted and start + 1 == len(tokens) and bool(request.rows)
        drafts = [random.randrange(2) for _ in range(random.randrange(3) * decoding)]
        while len(request.blocks) * BLOCK < start + count + len(drafts):
            request.blocks.append(next(self.free))
        if admitted and (self.v2 or not request.seen):
            params = Bag(extra_args=None)
            new = Bag(req_id=request.name, num_computed_tokens=start, block_ids=[[*request.blocks]])
            new.sampling_params = marked(params, request.mark) if request.mark else params
            out.scheduled_new_reqs.append(new)
        else:
            old = out.scheduled_cached_reqs
            old.req_ids.append(request.name)
            old.new_block_ids.append([request.blocks[had:]] if request.blocks[had:] else None)
            old.num_computed_tokens.append(start + request.rejected * random.randrange(2))
            old.resumed_req_ids |= {request.name} if admitted else set()
        out.num_scheduled_tokens[request.name] = count + len(drafts)
        out.scheduled_spec_decode_tokens[request.name] = drafts
        rows = [(tokens + drafts)[: start + n + 1] for n in range(count + len(drafts))]
        accepted = random.randint(0, len(drafts))
        request.seen, request.rejected = True, len(drafts) - accepted
        request.computed = start + count + accepted
        gained = [*drafts[:accepted], random.randrange(2)] if start + count == len(tokens) else []
        tokens += gained
        # A full block can be hit in this very step, and a part of one from the next.
        for end in range(BLOCK, start + count + 1, BLOCK):
            self.cache.setdefault((salt, *tokens[:end]), request.blocks[end // BLOCK - 1])
        for end in range(2, (start if not admitted else 0) + 1, BLOCK):
            self.cache.setdefault((salt, *tokens[:end]), request.blocks[end // BLOCK])
        return rows, len(gained)


def asking(name, tokens, heads="old", reply=True):
    return Request(name, [*tokens], Mark(LAYERS, len(tokens) - 1, heads, 0, reply))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=True), st.booleans())
def test_every_token_gets_its_own_heads_scores_under_any_schedule(random, v2):
    vllm, shared = Vllm(random, v2), [random.randrange(2) for _ in range(14)]
    prompts = [shared[: random.randint(0, 14)] + [n] * random.randint(1, 3) for n in range(6)]
    requests = [
        asking(str(n), prompt, random.choice([*WEIGHTS]), random.random() < 0.7)
        for n, prompt in enumerate(prompts)
    ]
    requests.append(Request("unmarked", [*shared], None))
    for _ in range(24):
        chosen = random.sample(requests, random.randint(1, len(requests)))
        for request in chosen:
            if random.random() < 0.1:
                request.computed = None  # preempted
        vllm.step(chosen)
    for request, prompt in zip(requests, prompts, strict=False):
        if len(request.tokens) > len(prompt):
            fed = request.tokens[:-1] if request.mark.reply else prompt
            found = [request.rows[n] for n in range(len(fed))]
            np.testing.assert_allclose(found, scores(fed, request.mark.heads), atol=1e-5)
            assert request.states == np.array([state(prompt, n) for n in LAYERS]).tobytes()


def finish(vllm, request, **options):
    while not request.rows:
        vllm.step([request], **options)
    return np.array([*request.rows.values()])


@pytest.fixture
def random():
    return Random(0)


def test_a_cached_token_has_no_score_where_there_is_no_table(random):
    vllm = Vllm(random, table=False)
    assert np.isfinite(finish(vllm, asking("first", [1] * 6))).all()
    assert np.isnan(finish(vllm, asking("second", [1] * 5))[:, 0]).tolist() == [True] * 4 + [False]


def test_a_tap_that_does_not_run_gives_no_earlier_steps_states(random):
    vllm, second = Vllm(random), asking("second", [2])
    finish(vllm, asking("first", [1]))
    assert np.isnan(finish(vllm, second, skipped_layer=3)).all()
    third = asking("third", [3])
    finish(vllm, third, skipped_layer=1)
    assert np.isnan(np.frombuffer(third.states, "f4")[0])


def test_after_a_fault_neither_running_requests_nor_cached_tokens_have_scores(random):
    vllm, running = Vllm(random), asking("running", [1] * 6)
    finish(vllm, running)
    vllm.capture.forget()
    assert not vllm.step([running])
    assert np.isnan(finish(vllm, asking("hit", [1] * 5))[0]).all()
    assert np.isfinite(finish(vllm, asking("new", [2] * 5))).all()


def test_a_finished_requests_id_can_be_used_again(random):
    vllm = Vllm(random)
    assert vllm.step([asking("1", [1])])
    assert not vllm.step([Request("1", [1], None)], finished=["1"])


@pytest.mark.parametrize("forged", ["[[1], 0]", [[1], 0], 1, {"a": 1}])
def test_no_json_value_marks_a_prompt(forged):
    params = marked(Bag(extra_args=None), Mark([1], 0))
    assert mark_of(params) == Mark([1], 0)
    assert mark_of(Bag(extra_args=dict.fromkeys(params.extra_args, forged))) is None


@pytest.mark.parametrize(
    ("kinds", "connector", "spread", "expected"),
    [
        (["SlidingWindow", "FullAttention"], None, 1, 1),
        (["SlidingWindow", "Mamba"], None, 1, "no layer"),
        (["FullAttention"], Bag(kv_connector="Nixl"), 1, "KV connector"),
        (["FullAttention"], None, 2, "context parallelism"),
    ],
)
@pytest.mark.parametrize("from_0_35", [False, True])
def test_the_table_is_kept_only_where_it_can_be_trusted(
    kinds, connector, spread, expected, from_0_35
):
    def group(kind):
        if from_0_35:
            return Bag(manager_cls=type(f"{kind}Manager", (), {}), block_size=16)
        return Bag(kv_cache_spec=type(f"{kind}Spec", (), {"block_size": 16})())

    parallel = Bag(decode_context_parallel_size=spread)
    config = Bag(kv_transfer_config=connector, parallel_config=parallel)
    table = table_for(Bag(kv_cache_groups=[*map(group, kinds)], num_blocks=2), config)
    assert expected in table if isinstance(expected, str) else table.group == expected
