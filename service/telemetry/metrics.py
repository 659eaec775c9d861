"""Counts each request. Only the bounded stream tables have labels that a caller can vary."""

import math
import zlib
from bisect import bisect_left
from pathlib import Path
from typing import get_args

from detector.base import Reading, Reason
from service.errors import Dependency
from service.pipeline.decision import Cause, Result
from service.pipeline.policies import Policy
from service.pipeline.record import Record
from service.store.base import Action
from service.telemetry.shared import Table, Tally, claim_number

# name: (labels, help). A request under no policy has no such label.
COUNTERS = {
    "requests": (("route", "status"), "Requests on the client port."),
    "decisions": (
        ("decision", "mode", "policy"),
        "What was done with a request; in shadow, what would be.",
    ),
    "refusals": (("cause", "policy"), "Refused requests, by cause."),
    "alarms": (("reason",), "Alarms raised."),
    "escalations": (("action",), "Streams escalated, by the action taken."),
    "guard_verdicts": (("guard", "outcome"), "What each guard said."),
    "dependency_failures": (("dependency",), "Requests and bundle loads that met a failure."),
    "store_losses": ((), "Times that a worker found data missing from the store, and put it back."),
    "prompts": (("model",), "Prompts that took a place in a window: no retries or tool steps."),
    "suspect_prompts": (("model",), "Of those, prompts that count as evidence towards an alarm."),
    "unfamiliar_prompts": (("model",), "Of those, prompts in a harmless window of no known kind."),
}
# name: (label, help)
HISTOGRAMS = {
    "stage_seconds": ("stage", "Time in each stage of a request."),
    "guard_seconds": ("guard", "Time in each guard that ran."),
}
BUCKETS = (
    1e-4,
    2.5e-4,
    5e-4,
    1e-3,
    2.5e-3,
    5e-3,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    10,
    60,
)
SUM = -1  # in place of a bucket's index

EVIDENCE_SECONDS = 900  # a quiet stream's evidence is shown for this long
ALARMS_KEPT = 100
_EVIDENCE_ROWS = 1024

# Started at zero, or Prometheus would not see the first one as an increase.
_RARE = {
    "refusals": get_args(Cause),
    "alarms": get_args(Reason),
    "dependency_failures": get_args(Dependency),
    "escalations": get_args(Action),
}


class Metrics:
    def __init__(self, folder: Path) -> None:
        worker, self._lock = claim_number(folder)
        self._add = Tally(folder, worker).add
        self._alarms = Table(folder / f"{worker}.alarms", ALARMS_KEPT)
        # One table for all workers, so that a stream's row is its newest reading.
        self._evidence = Table(folder / "evidence", _EVIDENCE_ROWS)
        for name, values in _RARE.items():
            for value in values:
                self._add((name, value), 0)
        self._add(("store_losses",), 0)
        for decision in get_args(Result):
            for mode in ("enforce", "shadow"):
                self._add(("decisions", decision, mode), 0)

    def expect(self, policy: Policy) -> None:
        for decision in get_args(Result):
            self._add(("decisions", decision, policy.mode.name, policy.name), 0)
        for cause in get_args(Cause):
            self._add(("refusals", cause, policy.name), 0)

    def observe(self, record: Record) -> None:
        add = self._add
        add(("requests", record.route, record.status))
        policy = (record.policy,) if record.policy else ()
        mode = "off" if record.off else "shadow" if record.shadow else "enforce"
        add(("decisions", record.decision, mode, *policy))
        if record.cause and record.decision == "refused":
            add(("refusals", record.cause, *policy))
        for dependency in set(record.failures):
            self.count_failure(dependency)
        for stage, seconds in record.seconds.items():
            self._time("stage_seconds", stage, seconds)
        for verdict in record.verdicts:
            add(("guard_verdicts", verdict.guard, verdict.outcome))
            if verdict.outcome != "skipped":
                self._time("guard_seconds", verdict.guard, verdict.seconds)
        for reading in record.fresh.values():
            add(("prompts", record.model))
            add(("suspect_prompts", record.model), reading.suspect)
            add(("unfamiliar_prompts", record.model), reading.unfamiliar)
        if record.fresh and record.reading and record.stream:
            self._keep_evidence(record.stream.id, record.reading, record.at)
        for stream, escalation in record.raised:
            add(("alarms", escalation.alarm.reason))
            add(("escalations", escalation.action))
            self._keep_alarm(stream.id, escalation.alarm.reason, escalation.at)

    def count_failure(self, dependency: Dependency) -> None:
        self._add(("dependency_failures", dependency))

    def count_loss(self) -> None:
        self._add(("store_losses",))

    def close(self) -> None:
        self._lock.close()

    def _time(self, name: str, label: str, seconds: float) -> None:
        self._add((name, label, bisect_left(BUCKETS, seconds)))
        self._add((name, label, SUM), seconds)

    def _keep_evidence(self, stream: str, reading: Reading, at: float) -> None:
        """Of two streams that hash to one row, the one nearer its threshold stays."""
        evidence, threshold = float(reading.evidence), float(reading.threshold)
        if not math.isfinite(evidence - threshold):
            return
        index = zlib.crc32(stream.encode()) % self._evidence.rows
        if held := self._evidence.get(index):
            since, holder, held_evidence, held_threshold = held
            nearer = held_evidence - held_threshold > evidence - threshold
            if holder != stream and nearer and at - since < EVIDENCE_SECONDS:
                return
        self._evidence.put(index, (at, stream, evidence, threshold))

    def _keep_alarm(self, stream: str, reason: str, at: float) -> None:
        oldest = min(range(ALARMS_KEPT), key=lambda index: self._alarms.get(index) or [0])
        self._alarms.put(oldest, (at, stream, reason))
