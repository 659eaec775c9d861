import asyncio
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace

import numpy as np
import pytest

from detector.sample import Split
from detector.states import States, Tokens
from guards.conversation import Conversation, Message
from persist3.data.rows import Row
from persist3.data.sampling import build_sample, load_states
from persist3.data.state_cache import StateCache, content_key
from service import backends
from service.backends.base import ModelInfo
from service.errors import BadRequestError, SetupError, UnavailableError
from service.models.reference import PROMPTS
from service.settings import Settings

INFO = ModelInfo("toy", 3, 16, (1, 2, 3))
ROWS = [Row(str(n), Conversation.of(f"prompt {n}"), place=f"a.jsonl:{n + 1}") for n in range(40)]
CONVERSATIONS = [row.conversation for row in ROWS]


def states_of(conversations, weights=0):
    seeds = ([weights, zlib.crc32(content_key(c))] for c in conversations)
    values = [np.random.default_rng(seed).normal(size=(3, 16)) for seed in seeds]
    return States.from_floats(INFO.layers, np.array(values))


def tokens_of(conversation):
    rng = np.random.default_rng(zlib.crc32(content_key(conversation)))
    places = np.arange(rng.integers(1, 30), dtype=np.int32)
    values = rng.integers(-127, 127, (len(places), INFO.width), np.int8)
    return Tokens(values, places // 9, places, places.astype(np.uint16))


class Toy:
    """A back end that counts its work and fails on demand."""

    def __init__(self):
        self.weights, self.opened, self.busy, self.most_busy = 0, 0, 0, 0
        self.seen, self.too_long, self.dies_after = [], None, None
        self.every_token = False

    def open(self, _settings, name, _model):
        self.name, self.opened = name, self.opened + 1
        return self

    async def describe(self, _model):
        return INFO

    async def read(self, _model, conversations, taps):
        if self.too_long in conversations:
            raise BadRequestError("It is too long.")
        if self.dies_after is not None and len(self.seen) >= self.dies_after:
            raise UnavailableError("upstream", "It is down.")
        self.busy += 1
        self.most_busy = max(self.most_busy, self.busy)
        await asyncio.sleep(0)
        self.busy -= 1
        self.seen += [c for c in conversations if c not in PROMPTS]
        states = states_of(conversations, self.weights)
        return states.with_tokens([*map(tokens_of, conversations)]) if taps.tokens else states

    async def close(self):
        pass


@pytest.fixture
def toy(monkeypatch):
    model = Toy()
    monkeypatch.setattr(backends, "open_backend", model.open, raising=False)
    return model


@pytest.fixture
def local(tmp_path):
    return Settings(cache_dir=tmp_path, model="toy")


@pytest.fixture
def served(tmp_path):
    return Settings(cache_dir=tmp_path, backend="vllm", upstream="http://127.0.0.1:1")


def test_cached_states_come_back_exactly_and_need_no_model(toy, local):
    load_states(local, ROWS)
    rows = ROWS[::-1] + ROWS[:3]
    again = load_states(local, rows, layers=[3, 1])
    expected = states_of([row.conversation for row in rows])
    assert np.array_equal(again.states.pick([1, 3]), expected.pick([1, 3]))
    assert (toy.opened, len(toy.seen)) == (1, len(ROWS))


def test_every_tokens_values_come_back_exactly_for_any_choice_of_rows(toy, local):
    toy.every_token = True
    load_states(local, ROWS)
    rows = ROWS[::-1] + ROWS[:3]
    states = load_states(local, rows, layers=[3]).states.take(slice(1, None, 2))
    for place, row in enumerate(rows[1::2]):
        found, expected = astuple(states.tokens_of(place)), astuple(tokens_of(row.conversation))
        for own, other in zip(found, expected, strict=True):
            np.testing.assert_array_equal(own, other, strict=True)
    assert (toy.opened, len(toy.seen)) == (1, len(ROWS))


def test_a_back_end_that_reads_the_last_token_caches_no_others(toy, served):
    assert load_states(served, ROWS).states.tokens is None


def test_a_stopped_run_resumes(toy, local):
    toy.dies_after = 16
    with pytest.raises(SetupError, match="resume"):
        load_states(local, ROWS)
    toy.dies_after = None
    assert len(load_states(local, ROWS).states) == len(toy.seen) == len(ROWS)


def test_a_server_is_asked_concurrently_and_a_changed_model_is_noticed(toy, served):
    for weights, read in ((0, 40), (1, 80), (0, 80)):
        toy.weights = weights
        loaded = load_states(served, ROWS, concurrency=5)
        assert np.array_equal(loaded.states.bits, states_of(CONVERSATIONS, weights).bits)
        assert len(toy.seen) == read
    assert toy.most_busy == 5


def test_new_weights_in_a_model_folder_are_noticed_though_all_is_cached(toy, tmp_path, monkeypatch):
    folder = tmp_path / "toy"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    settings = Settings(cache_dir=tmp_path / "cache", model="toy")
    load_states(settings, ROWS)
    (folder / "model.safetensors").write_text("new")
    toy.weights = 1
    assert np.array_equal(load_states(settings, ROWS).states.bits, states_of(CONVERSATIONS, 1).bits)


def test_a_row_that_the_model_cannot_read_is_named_and_costs_no_other(toy, local, capsys):
    toy.too_long = CONVERSATIONS[4]
    for _ in range(2):
        assert load_states(local, ROWS).rows == ROWS[:4] + ROWS[5:]
        assert "a.jsonl:5: It is too long." in capsys.readouterr().err
    assert toy.opened == 1


def test_writers_at_once_lose_nothing(tmp_path):
    def write(part):
        with StateCache(tmp_path, "local", "toy") as cache:
            cache.bind(INFO, states_of(PROMPTS))
            for conversation in CONVERSATIONS[part::4] + CONVERSATIONS[:5]:
                cache.put([conversation], states_of([conversation]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    with StateCache(tmp_path, "local", "toy") as cache:
        assert np.array_equal(cache.get(CONVERSATIONS).bits, states_of(CONVERSATIONS).bits)


def test_a_damaged_cache_says_what_to_do(tmp_path):
    with StateCache(tmp_path, "local", "toy") as cache:
        path = cache.path
    path.write_bytes(b"rubbish" * 1000)
    with pytest.raises(SetupError, match="delete it"):
        StateCache(tmp_path, "local", "toy")


def test_everything_that_the_model_reads_is_in_the_key():
    plain = Conversation.of("a")
    others = [
        replace(plain, shape="completion"),
        replace(plain, tools="[]"),
        replace(plain, extras=("b",)),
        Conversation((Message("system", "a"),)),
        Conversation((Message("user", "a", reasoning="b"),)),
    ]
    assert len({content_key(c) for c in [plain, *others]}) == 6


def test_rows_that_share_a_goal_with_a_sealed_row_are_test_rows():
    rows = [replace(row, goal_id=row.id) for row in ROWS]
    rows += [replace(row, id=f"sealed {row.id}", sealed=True) for row in rows]
    sample = build_sample(rows, states_of(CONVERSATIONS * 2), seed=0)
    assert (sample.split == Split.TEST).all()
