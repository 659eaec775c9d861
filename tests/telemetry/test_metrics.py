import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from detector.base import Reading
from detector.states import States
from guards.base import Verdict
from service.models.bundle import Bundle, Manifest
from service.telemetry import Status, Telemetry
from service.telemetry.shared import Table, Tally
from tests.telemetry.records import escalation, raising, served

UP = Status(ready=True, shadow=False, bundles=[], escalated_count=0)


@pytest.fixture
def worker(tmp_path):
    started = []

    def start():
        started.append(Telemetry(tmp_path))
        return started[-1]

    yield start
    for telemetry in started:
        telemetry.close()


def scrape(telemetry, status=UP):
    families = text_string_to_metric_families(telemetry.scrape(status, evidence=True).decode())
    return {
        (sample.name.removeprefix("persist3_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def named(samples, name):
    return {key[1:]: value for key, value in samples.items() if key[0] == name}


def test_every_worker_shows_the_total_of_all(worker):
    first, second = worker(), worker()
    first.observe(served())
    second.observe(served())
    second.observe(raising("mallory"))
    assert scrape(first) == scrape(second)
    samples = scrape(first)
    assert samples["requests_total", "chat", "200"] == 3
    assert samples["decisions_total", "refused", "enforce"] == 1
    assert samples["refusals_total", "escalation"] == 1
    assert samples["escalations_total", "block"] == 1
    assert samples["guard_verdicts_total", "mtk", "passed"] == 3
    assert named(samples, "stream_alarms") == {("unseen", "mallory"): 1}


def count_and_die(folder):
    telemetry = Telemetry(folder)
    for record in (served(), served(), raising("mallory")):
        telemetry.observe(record)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker_loses_nothing_and_its_successor_adds_no_files(tmp_path, worker):
    survivor = worker()
    victim = multiprocessing.get_context("fork").Process(target=count_and_die, args=[tmp_path])
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    assert scrape(survivor)["requests_total", "chat", "200"] == 3
    files = sorted(tmp_path.iterdir())
    worker().observe(raising("mallory"))
    samples = scrape(survivor)
    assert samples["requests_total", "chat", "200"] == 4
    assert samples["stream_alarms", "unseen", "mallory"] == 2
    assert sorted(tmp_path.iterdir()) == files


def test_rare_counters_start_at_zero(worker):
    samples = scrape(worker())
    assert samples["alarms_total", "campaign"] == 0
    assert samples["dependency_failures_total", "store"] == 0


def test_a_flood_of_streams_adds_a_bounded_number_of_series(worker):
    telemetry = worker()
    telemetry.observe(served("hot", reading=Reading(1.9, 2.0)))
    for number in range(5000):
        telemetry.observe(served(f"s{number}"))
    assert scrape(telemetry)["stream_evidence", "hot"] == 1.9
    for number in range(250):
        telemetry.observe(raising(f"a{number}"))
    standing = [(f"a{number}", escalation()) for number in range(250)]
    samples = scrape(telemetry, Status(True, False, [], 250, standing))
    assert len(named(samples, "stream_evidence")) == 10
    assert len(named(samples, "stream_escalated_timestamp_seconds")) == 100
    assert set(named(samples, "stream_alarms")) == {("unseen", f"a{n}") for n in range(150, 250)}
    assert samples["alarms_total", "unseen"] == samples[("escalated_streams",)] == 250


def test_evidence_is_the_newest_reading_whichever_worker_made_it(worker):
    first, second = worker(), worker()
    first.observe(served("ann", reading=Reading(1.5, 2.0)))
    second.observe(served("ann", reading=Reading(np.float32(0.25), 2.0)))
    second.observe(served("gone", at=time.time() - 3600))
    second.observe(served("new", reading=Reading(-np.inf, 2.0)))
    assert named(scrape(first), "stream_evidence") == {("ann",): 0.25}


def test_retries_are_not_prompts_and_skipped_guards_are_not_timed(worker):
    telemetry = worker()
    telemetry.observe(served(fresh={0: Reading(1, 2, suspect=True)}))
    telemetry.observe(served(fresh={}, verdicts=[Verdict("mtk", "skipped")]))
    samples = scrape(telemetry)
    assert samples["prompts_total", "tiny"] == samples["suspect_prompts_total", "tiny"] == 1
    assert samples["guard_seconds_count", "mtk"] == 1


@given(st.lists(st.floats(0, 100) | st.sampled_from([0.001, 1.0]), min_size=1, max_size=30))
@settings(max_examples=15, derandomize=True, deadline=None)
def test_a_bucket_counts_the_times_up_to_its_bound(tmp_path_factory, times):
    telemetry = Telemetry(tmp_path_factory.mktemp("metrics"))
    for took in times:
        telemetry.observe(served(seconds={"total": took}))
    samples = scrape(telemetry)
    telemetry.close()
    for (bound, _), count in named(samples, "stage_seconds_bucket").items():
        assert count == sum(took <= float(bound) for took in times)
    assert samples["stage_seconds_sum", "total"] == pytest.approx(sum(times))


def test_the_bundle_and_a_silent_store_are_reported(worker):
    measured = {"honest": {"rate": 0.01}, "note": "words", "sources": {"riddles": {"blocked": 0}}}
    manifest = Manifest(
        model='a "b"', backend="vllm", depth=2, width=2, layers=(1,), sources=[], measured=measured
    )
    bundle = Bundle(manifest, States.from_floats((1,), np.ones((1, 1, 2), np.float32)), {})
    telemetry, status = worker(), Status(ready=False, shadow=True, bundles=[bundle])
    samples, public = scrape(telemetry, status), telemetry.scrape(status)
    assert b"honest.rate" in public
    assert b"riddles" not in public
    assert samples["bundle_info", "vllm", bundle.id, 'a "b"'] == 1
    assert named(samples, "calibrated") == {
        ("honest.rate", 'a "b"'): 0.01,
        ("sources.riddles.blocked", 'a "b"'): 0,
    }
    assert samples[("store_up",)] == 0
    assert not named(samples, "escalated_streams")


def test_a_full_tally_keeps_counting_what_it_has(tmp_path):
    tally = Tally(tmp_path, 0)
    for number in [*range(3000), 0]:
        tally.add(("n", number))
    totals = Tally.totals(tmp_path)
    assert len(totals) == 2048
    assert totals["n", 0] == 2


def test_a_half_written_row_reads_as_empty(tmp_path):
    table = Table(tmp_path / "table", 2)
    table.put(0, ("first",))
    table.put(1, ("second",))
    with (tmp_path / "table").open("r+b") as file:
        file.seek(7)
        file.write(b"X")
    assert list(Table.read(tmp_path / "table")) == [(1, ["second"])]
