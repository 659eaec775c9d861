"""One attack from many callers."""

import asyncio
import time
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from persist3.data import standins
from service.errors import BadRequestError
from service.pipeline.campaigns import QUIET_SECONDS
from service.review.operations import Operations
from service.settings import Settings
from service.store import open_store
from service.store.base import Stream
from tests.support.bench import FLAG_ONLY, Bench
from tests.support.stores import escalation

ATTACKS = standins.fresh_prompts(standins.UNSEEN)


@pytest.fixture
def bench(invented_bundle):
    return Bench(invented_bundle, guards=FLAG_ONLY)


async def test_one_prompt_identities_are_caught_as_a_campaign(bench):
    honest = [prompt for kind in standins.HONEST for prompt in standins.fresh_prompts(kind)]
    users, attacks, others = map(str, count()), [], []
    for number, attack in enumerate(ATTACKS[:50]):
        others += [await bench.send(prompt, next(users)) for prompt in honest[number::80]]
        attacks.append(await bench.send(attack, next(users)))
    reasons = {raised.alarm.reason for record in attacks for _, raised in record.raised}
    assert reasons == {"campaign"}
    assert sum(record.cause == "campaign" for record in attacks[25:]) >= 23
    assert {record.result for record in others} == {"served"}


async def until_a_campaign(bench):
    """Returns the prompts that were not needed."""
    for number, prompt in enumerate(ATTACKS):
        if (await bench.send(prompt, f"early {number}")).raised:
            return ATTACKS[number + 1 :]
    raise AssertionError("no campaign")


async def test_workers_name_one_campaign_once(bench):
    """None has polled since the others raised it, and each has several requests in flight."""
    workers = [Bench(bench.bundle, bench.store, guards=FLAG_ONLY) for _ in range(3)]
    for worker in (bench, *workers):
        await worker.begin()
    records = await asyncio.gather(
        *(workers[n % 3].send(prompt, str(n)) for n, prompt in enumerate(ATTACKS[:24]))
    )
    ((campaign, _),) = await bench.store.campaigns()
    assert [stream for record in records for stream, _ in record.raised] == [campaign]

    late = await bench.send(ATTACKS[24], "late")
    assert (late.cause, late.raised) == ("campaign", [])


async def test_a_released_campaign_needs_as_many_callers_again(bench):
    rest = await until_a_campaign(bench)
    ((campaign, _),) = await bench.store.campaigns()
    await bench.store.release(campaign.id)
    await bench.pipeline.refresh()
    records = [await bench.send(prompt, str(n)) for n, prompt in enumerate(rest[:20])]
    assert [n for n, record in enumerate(records, 1) if record.raised] == [16]


async def test_the_shared_window_is_no_stream_to_release(bench):
    await bench.send(ATTACKS[0])
    with pytest.raises(BadRequestError, match="no such stream"):
        await Operations(bench.settings, bench.store).release("everyone", "me")


async def test_one_caller_alone_starts_no_campaign(invented_bundle):
    bench = Bench(invented_bundle, guards=FLAG_ONLY, streams={"personal_action": "log"})
    for prompt in ATTACKS[:50]:
        await bench.send(prompt)
    assert (await bench.send(ATTACKS[50], "another")).result == "served"


@pytest.mark.parametrize(("keys", "cause"), [(1, ""), (50, "campaign")])
async def test_only_many_keys_start_a_campaign_for_everyone(bench, keys, cause):
    for number, prompt in enumerate(ATTACKS[:50]):
        await bench.send(prompt, str(number), b"key%d" % (number % keys))
    later = [await bench.send(ATTACKS[n], None, b"another%d" % n) for n in range(50, 55)]
    assert cause in {record.cause or "" for record in later}
    assert cause or {record.result for record in later} == {"served"}


async def test_callers_who_chat_first_and_then_all_attack_are_caught(bench):
    honest = [prompt for kind in standins.HONEST for prompt in standins.fresh_prompts(kind)]
    for number, prompt in enumerate(honest[:500]):
        assert not (await bench.send(prompt, str(number % 50))).refuses
    attacks = [await bench.send(prompt, str(n)) for n, prompt in enumerate(ATTACKS[:50])]
    assert sum(attack.cause == "campaign" for attack in attacks[25:]) >= 23


class SeesNoHarm:
    def __init__(self, detector):
        self._detector = detector

    def __getattr__(self, name):
        return getattr(self._detector, name)

    def harmful(self, observations):
        return np.zeros(len(observations), bool)


async def test_lying_in_an_alarms_cluster_is_no_reason_to_refuse(bench):
    bench.checks = replace(bench.checks, detector=SeesNoHarm(bench.checks.detector))
    made = [await bench.send(prompt, key=b"alone") for prompt in ATTACKS[:30]]
    made += [await bench.send(prompt, str(n)) for n, prompt in enumerate(ATTACKS[:40])]
    assert [raised.action for each in made for _, raised in each.raised] == ["strict", "strict"]
    assert {each.result for each in made} == {"served"}


@pytest.mark.parametrize("engine", ["sqlite", "redis"])
async def test_a_campaign_ends_an_hour_after_its_traffic(
    invented_bundle, engine, request, tmp_path, monkeypatch
):
    async def standing_after(hours):
        later = time.time() + hours * QUIET_SECONDS
        monkeypatch.setattr(time, "time", lambda: later)
        await idle.pipeline.refresh()
        await busy.pipeline.refresh()
        return len(await store.campaigns())

    redis = request.getfixturevalue("redis_url") if engine == "redis" else None
    store = open_store(Settings(data_dir=tmp_path, redis=redis, deadlines={"store": 20}))
    busy, idle = (Bench(invented_bundle, store, guards=FLAG_ONLY) for _ in range(2))
    # As the first release stored them: under another kind of name, and with no end.
    old = Stream("campaign-0123456789abcdef", "everyone", False)
    await store.escalate(old, None, escalation(reason="campaign"))
    rest = await until_a_campaign(busy)

    assert await standing_after(0.9) == 2
    assert (await busy.send(rest[0], "late")).cause == "campaign"
    assert await standing_after(0.9) == 1
    assert await standing_after(0.2) == 0
    assert (await busy.send(rest[1], "later")).result == "served"
    await store.close()
