import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from service.errors import SetupError
from service.telemetry import Telemetry
from tests.telemetry.records import USER, raising, served

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def collected(monkeypatch):
    bodies = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield bodies
        server.shutdown()


def test_a_span_joins_the_callers_trace_over_otlp(tmp_path, collected):
    telemetry = Telemetry(tmp_path)
    telemetry.observe(raising("mallory", traceparent=f"00-{TRACE}-{PARENT}-01"))
    telemetry.observe(served(failures=["store"], traceparent="planted nonsense"))
    telemetry.close()
    (body,) = collected
    (resource,) = ExportTraceServiceRequest.FromString(body).resource_spans
    alarm, failure = resource.scope_spans[0].spans
    assert (alarm.trace_id.hex(), alarm.parent_span_id.hex()) == (TRACE, PARENT)
    assert alarm.end_time_unix_nano - alarm.start_time_unix_nano == 250_000_000
    attributes = {pair.key: pair.value.string_value for pair in alarm.attributes}
    assert attributes["persist3.request_id"] == "req_1"
    assert attributes["persist3.alarms.mallory"] == "unseen"
    assert failure.status.code == failure.status.STATUS_CODE_ERROR
    assert not failure.parent_span_id
    assert USER.encode() not in body
    assert b"planted" not in body


def test_an_endpoint_without_the_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setitem(sys.modules, "service.telemetry.spans", None)
    with pytest.raises(SetupError, match="extra `otel`"):
        Telemetry(tmp_path)
