"""The text of `/metrics`: all workers' counts, and what the server knows at this moment."""

import heapq
import itertools
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from service.models.bundle import Bundle
from service.store.base import Escalation
from service.telemetry.metrics import (
    ALARMS_KEPT,
    BUCKETS,
    COUNTERS,
    EVIDENCE_SECONDS,
    HISTOGRAMS,
    SUM,
)
from service.telemetry.shared import Series, Table, Tally

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
ESCALATED_STREAMS = 100
TOP_STREAMS = 10
ALARM_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Status:
    ready: bool
    shadow: bool
    bundles: Sequence[Bundle]
    # From the store, so the same on every replica. The count is None if it did not answer.
    escalated_count: int | None = None
    escalated: Sequence[tuple[str, Escalation]] = ()  # by stream id, newest first
    store_writes: bool = True
    waiting: Collection[str] = ()  # models whose new bundle has yet to be taught


@dataclass(frozen=True)
class _Collector:
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def exposition(folder: Path, status: Status, evidence: bool) -> bytes:
    totals, now = Tally.totals(folder), time.time()
    metrics = itertools.chain(
        _counters(totals),
        _histograms(totals),
        _alarms(folder, now),
        _evidence(folder, now) if evidence else (),
        _status(status),
        _calibrated(status.bundles, by_source=evidence),
    )
    return generate_latest(_Collector(metrics))


def _gauge(name: str, text: str, labels: Sequence[str], rows: Iterable[Sequence[Any]]) -> Metric:
    """Each row holds the labels' values and then the figure."""
    gauge = GaugeMetricFamily(f"persist3_{name}", text, labels=labels)
    for *values, figure in rows:
        gauge.add_metric(values, figure)
    return gauge


def _counters(totals: dict[Series, float]) -> Iterator[Metric]:
    for name, (labels, text) in COUNTERS.items():
        counter = CounterMetricFamily(f"persist3_{name}", text, labels=labels)
        for series, total in totals.items():
            if series[0] == name:
                counter.add_metric([str(value) for value in series[1:]], total)
        yield counter


def _histograms(totals: dict[Series, float]) -> Iterator[Metric]:
    bounds = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]
    for name, (label, text) in HISTOGRAMS.items():
        histogram = HistogramMetricFamily(f"persist3_{name}", text, labels=[label])
        for value in sorted({str(series[1]) for series in totals if series[0] == name}):
            counts = (totals.get((name, value, index), 0) for index in range(len(bounds)))
            buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
            histogram.add_metric([value], buckets, totals.get((name, value, SUM), 0))
        yield histogram


def _alarms(folder: Path, now: float) -> Iterator[Metric]:
    rows = (row for path in folder.glob("*.alarms") for _, row in Table.read(path))
    newest = heapq.nlargest(ALARMS_KEPT, rows)
    counts = Counter((stream, reason) for at, stream, reason in newest if now - at < ALARM_SECONDS)
    yield _gauge(
        "stream_alarms",
        f"Alarms by stream, of the newest {ALARMS_KEPT} in the last day.",
        ("stream", "reason"),
        ((*labels, count) for labels, count in counts.items()),
    )


def _evidence(folder: Path, now: float) -> Iterator[Metric]:
    rows = (row for _, row in Table.read(folder / "evidence") if now - row[0] < EVIDENCE_SECONDS)
    top = heapq.nlargest(TOP_STREAMS, rows, key=lambda row: row[2] - row[3])
    yield _gauge(
        "stream_evidence",
        f"Evidence of the {TOP_STREAMS} active streams that stand highest against their threshold.",
        ("stream",),
        ((stream, evidence) for _, stream, evidence, _ in top),
    )
    yield _gauge(
        "stream_threshold",
        "The threshold that each of those streams is held to.",
        ("stream",),
        ((stream, threshold) for _, stream, _, threshold in top),
    )


def _status(status: Status) -> Iterator[Metric]:
    count = status.escalated_count
    yield _gauge("ready", "1 if /readyz passes.", (), [[status.ready]])
    yield _gauge("shadow", "1 if refusals are only recorded.", (), [[status.shadow]])
    up = count is not None and status.store_writes
    yield _gauge("store_up", "1 if the store answered this scrape, and takes writes.", (), [[up]])
    yield _gauge(
        "escalated_streams", "Streams now escalated.", (), [] if count is None else [[count]]
    )
    yield _gauge(
        "stream_escalated_timestamp_seconds",
        f"When each of the newest {ESCALATED_STREAMS} standing escalations began.",
        ("stream", "reason", "action"),
        (
            (stream, escalation.alarm.reason, escalation.action, escalation.at)
            for stream, escalation in status.escalated[:ESCALATED_STREAMS]
        ),
    )
    yield _gauge(
        "bundle_info",
        "The active bundle of each model.",
        ("model", "bundle", "backend"),
        ((b.manifest.model, b.id, b.manifest.backend, 1) for b in status.bundles),
    )
    yield _gauge(
        "bundle_waiting",
        "1 while a model's new start-up bundle has yet to be taught the enrolled prompts.",
        ("model",),
        ((b.manifest.model, b.manifest.model in status.waiting) for b in status.bundles),
    )


def _calibrated(bundles: Sequence[Bundle], by_source: bool) -> Iterator[Metric]:
    """Each source's figures would tell an attacker which kinds of attack get through."""
    yield _gauge(
        "calibrated",
        "What `calibrate` measured for the active bundle, on test rows.",
        ("model", "figure"),
        (
            (bundle.manifest.model, *figure)
            for bundle in bundles
            for figure in _figures(bundle.manifest.measured)
            if by_source or "sources." not in figure[0]
        ),
    )


def _figures(measured: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in measured.items():
        if isinstance(value, Mapping):
            yield from _figures(value, f"{prefix}{name}.")
        elif isinstance(value, int | float):
            yield prefix + name, value
