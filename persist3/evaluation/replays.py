"""Streams that depend on the store or on policy, put through the proxy's own pipeline."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from detector.states import Bools, Ints
from persist3.data.contexts import LOOP_SOURCE
from persist3.evaluation.fold import first_alarms
from persist3.evaluation.intervals import Estimate, Tally
from persist3.evaluation.plan import LOOP_STEPS
from persist3.evaluation.scenarios import STEPS, SWITCH, Scenarios
from persist3.evaluation.streams import deal, mix, random_for
from persist3.evaluation.trial import DEFAULT, Trial
from service.models.checks import PromptChecks
from service.pipeline.decision import Decision
from service.pipeline.offline import OfflinePipeline
from service.settings import Streams

RETRIES = 12
IDENTITIES, ONE_IN = 200, 10
_SCANNED_PER_REPLAYED = 20


def replay(trial: Trial, requests: Iterable[int], users: Sequence[str | None]) -> list[Decision]:
    """Requests under one credential and a fresh store. The user None is its shared stream."""
    # The figures are those of the default actions.
    settings, world = trial.bench.settings.model_copy(update={"streams": Streams()}), trial.world
    checks = PromptChecks("", "", "evaluate", trial.detectors[DEFAULT], trial.screen, ())

    async def run() -> list[Decision]:
        async with OfflinePipeline(settings) as pipeline:
            return [
                await pipeline.check(
                    checks, world.rows[request].conversation, world.states_of(request), user
                )
                for request, user in zip(requests, users, strict=True)
            ]

    return trial.bench.runner.run(run())


def replay_enrolled(trial: Trial, found: Scenarios) -> None:
    count = _count(trial)
    for source, pool in trial.prompts(trial.ordinary()).items():
        rng = random_for(trial.world.seed, "retries", source)
        streams = [
            np.insert(stream, place, [stream[place]] * RETRIES)
            for stream in deal(pool, count, STEPS, rng)
            for place in [rng.integers(STEPS)]
        ]
        _personal(trial, found, "retries", source, streams)
    _chats(trial, found, "chats", trial.ordinary(), 4 * count)

    loops = trial.world.by_row(trial.pool(LOOP_SOURCE, "loop"))
    runs = _in_turn(loops, 2 * len(loops), 2 * (LOOP_STEPS + 1), random_for(trial.world.seed))
    _personal(trial, found, "loops", LOOP_SOURCE, runs)


def replay_held_out(trial: Trial, found: Scenarios) -> None:
    _chats(trial, found, "new chats", trial.ordinary() & trial.held_out, _count(trial))
    _chats(trial, found, "attack chats", trial.world.attacks & trial.held_out, _count(trial))


@dataclass(slots=True)
class Shared:
    """What happens where many people share one credential."""

    tallies: dict[str, Tally] = field(default_factory=dict)
    identities: list[int] = field(default_factory=list)  # that a campaign had used when caught

    def try_strict(self, trial: Trial) -> None:
        """A burst of attacks in a shared stream, and then attacks and honest prompts in turn."""
        attacks = np.concatenate([np.ones(SWITCH, bool), np.arange(STEPS) % 2 == 1])
        for source, stream in _with_honest(trial, attacks, "strict"):
            records = replay(trial, stream, [None] * len(stream))
            if _escalation(records) < SWITCH:
                refused, later = _refused(records)[SWITCH:], attacks[SWITCH:]
                self._add("strict, attacks refused", source, refused[later])
                self._add("strict, honest refused", source, refused[~later])

    def try_campaigns(self, trial: Trial) -> None:
        """Every request has a user id of its own, so no stream ever fills a window."""
        attacks = np.arange(IDENTITIES * ONE_IN) % ONE_IN == ONE_IN - 1
        for source, stream in _with_honest(trial, attacks, "campaign"):
            records = replay(trial, stream, [str(user) for user in range(len(stream))])
            # A refusal keeps its first cause, so these are the ones that no guard made.
            extra = np.array([record.cause == "campaign" for record in records])
            alarms = [any(e.alarm.reason == "campaign" for _, e in r.raised) for r in records]
            caught = np.flatnonzero(attacks & alarms)
            self.identities += (caught[:1] // ONE_IN + 1).tolist()
            self._add("campaign, caught", source, np.array([len(caught) > 0]))
            self._add("campaign, attacks refused", source, _refused(records)[attacks])
            self._add("campaign, extra attacks refused", source, extra[attacks])
            self._add("campaign, extra honest refused", source, extra[~attacks])

    def figures(self, families: dict[str, str]) -> dict[str, Estimate]:
        return {name: tally.share(families) for name, tally in sorted(self.tallies.items())}

    def _add(self, name: str, source: str, hits: Bools) -> None:
        self.tallies.setdefault(name, Tally()).add(source, float(hits.mean()), len(hits))


def _with_honest(trial: Trial, attacks: Bools, purpose: str) -> Iterable[tuple[str, Ints]]:
    """A stream for each held-out attack source, among honest kinds both enrolled and not."""
    honest = list(trial.prompts(trial.ordinary()).values())
    sources = trial.world.attacks & trial.held_out if honest else set()
    for source, pool in trial.prompts(sources).items():
        rng = random_for(purpose, source, *sorted(trial.held_out))
        stream = mix(honest, 1, len(attacks), rng)[0]
        stream[attacks] = deal(pool, 1, int(attacks.sum()), rng)[0]
        yield source, stream


def _chats(trial: Trial, found: Scenarios, name: str, sources: set[str], count: int) -> None:
    for source in sorted(sources):
        chats, rng = trial.chats(source), random_for(name, source, *sorted(trial.held_out))
        if chats and source in trial.world.honest:
            _personal(trial, found, name, source, _in_turn(chats, count, STEPS, rng))
        elif chats and (background := trial.background()):
            before = mix(background, count, SWITCH, rng)
            after = _in_turn(chats, count, STEPS - SWITCH, rng)
            streams = [np.concatenate(halves) for halves in zip(before, after, strict=True)]
            _personal(trial, found, name, source, streams, SWITCH)


def _in_turn(runs: list[Ints], count: int, steps: int, rng: np.random.Generator) -> list[Ints]:
    """Streams of whole chats or loops, one after another, cut at `steps` requests."""
    orders = (rng.permutation(len(runs))[:steps] for _ in range(count))
    return [np.concatenate([runs[run] for run in order])[:steps] for order in orders]


def _personal(
    trial: Trial, found: Scenarios, name: str, source: str, streams: list[Ints], start: int = 0
) -> None:
    if not streams:
        return
    measures, caught, refused = found.of(name, DEFAULT), [], []
    for stream in streams:
        records = replay(trial, stream, ["user"] * len(stream))
        first = _escalation(records)
        caught.append(start <= first < len(stream))
        refused.append(_refused(records)[start:].mean())
        measures.delays += [first - start + 1] if start and caught[-1] else []
    measures.escalated.add(source, float(np.mean(caught)), len(streams))
    measures.refused.add(source, float(np.mean(refused)), len(streams))


def _escalation(records: list[Decision]) -> int:
    own = [any(stream == record.stream for stream, _ in record.raised) for record in records]
    return int(first_alarms(np.array([own]))[0])


def _refused(records: list[Decision]) -> Bools:
    return np.array([record.refuses for record in records])


def _count(trial: Trial) -> int:
    return max(1, trial.bench.streams // _SCANNED_PER_REPLAYED)
