"""One OpenTelemetry span for each request, set up by the standard `OTEL_*` variables."""

from collections.abc import Iterator
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from service.pipeline.record import Record
from service.telemetry.summary import summary


class Spans:
    """A span is made once its request has ended, so the relay carries no tracing code."""

    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "persist3"}))
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("persist3")
        self._propagator = TraceContextTextMapPropagator()

    def observe(self, record: Record) -> None:
        start = int(record.at * 1e9)
        span = self._tracer.start_span(
            f"persist3 {record.route}",
            context=self._propagator.extract({"traceparent": record.traceparent}),
            kind=SpanKind.SERVER,
            start_time=start,
        )
        if span.is_recording():
            span.set_attribute("http.response.status_code", record.status)
            span.set_attributes(dict(_flat("persist3", summary(record))))
            if record.failures:
                span.set_status(StatusCode.ERROR)
        span.end(start + int(record.seconds.get("total", 0) * 1e9))

    def close(self) -> None:
        self._provider.shutdown()


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flat(f"{name}.{key}", inner)
    elif value is not None:
        yield name, value
