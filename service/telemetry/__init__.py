"""Metrics, logs and spans: three observers of the same `Record`, none of which sees any text."""

import os
from pathlib import Path

from service.errors import Dependency, SetupError
from service.pipeline.policies import Policy
from service.pipeline.record import Observer, Record
from service.telemetry.logs import RequestLog, configure_logging
from service.telemetry.metrics import Metrics
from service.telemetry.scrape import CONTENT_TYPE, ESCALATED_STREAMS, Status, exposition

__all__ = ["CONTENT_TYPE", "ESCALATED_STREAMS", "Status", "Telemetry", "configure_logging"]

_OTLP_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class Telemetry:
    """One for each worker. Workers share `folder`, which is empty when the server starts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spans = None
        if any(map(os.environ.get, _OTLP_VARIABLES)):
            try:
                from service.telemetry.spans import Spans
            except ImportError:
                raise SetupError(
                    "An OTLP endpoint is set, and spans need the extra `otel`. Install it, or "
                    f"unset {' and '.join(_OTLP_VARIABLES)}."
                ) from None
            self._spans = Spans()
        self._metrics = Metrics(folder)
        self._observers: list[Observer] = [self._metrics, RequestLog()]
        if self._spans:
            self._observers.append(self._spans)

    def expect(self, policy: Policy) -> None:
        """Start a policy's series at zero."""
        self._metrics.expect(policy)

    def observe(self, record: Record) -> None:
        for observer in self._observers:
            observer.observe(record)

    def count_failure(self, dependency: Dependency) -> None:
        """For one that no request met."""
        self._metrics.count_failure(dependency)

    def count_loss(self) -> None:
        self._metrics.count_loss()

    def scrape(self, status: Status, evidence: bool = False) -> bytes:
        """The body of `/metrics`, for all workers together.

        Each stream's `evidence` would show an attacker how far they can go.
        """
        return exposition(self._folder, status, evidence)

    def close(self) -> None:
        self._metrics.close()
        if self._spans:
            self._spans.close()
