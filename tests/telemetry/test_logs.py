import json
import logging
import os

import pytest

from service.errors import UnavailableError
from service.telemetry.logs import JsonHandler, RequestLog
from tests.telemetry.records import USER, raising, served


@pytest.fixture
def written(tmp_path, caplog):
    """Returns the log's text, once all of it is out."""
    path = tmp_path / "log"
    caplog.set_level(logging.INFO, "service")
    with path.open("wb") as file:
        handler = JsonHandler(file.fileno())
        logging.getLogger().addHandler(handler)
        yield lambda: handler.close() or path.read_text()
        logging.getLogger().removeHandler(handler)


def test_a_request_is_one_line_with_its_id_and_nothing_of_the_caller(written):
    log = RequestLog()
    log.observe(served())
    log.observe(raising("mallory", id="req_2", blocked_reply="planted reply"))
    text = written()
    first, second = map(json.loads, text.splitlines())
    assert (first["request_id"], first["level"], first["stream"]) == ("req_1", "info", "ann")
    assert first["guards"] == {"mtk": "passed"}
    assert (second["level"], second["alarms"]) == ("warning", {"mallory": "unseen"})
    assert USER not in text
    assert "planted" not in text


def test_at_level_warning_only_alarms_and_failures_are_logged(written, caplog):
    caplog.set_level(logging.WARNING, "service")
    log = RequestLog()
    log.observe(served())
    log.observe(served(failures=["store"]))
    assert json.loads(written())["failures"] == ["store"]


def test_only_our_own_errors_keep_their_message(written):
    for error in (KeyError("planted prompt"), UnavailableError("store", "Redis is silent")):
        try:
            raise error
        except Exception:
            logging.getLogger("service.x").exception("it broke", extra={"request_id": "req_3"})
    text = written()
    foreign, ours = map(json.loads, text.splitlines())
    assert "planted" not in text
    assert (foreign["error"], foreign["request_id"]) == ("KeyError", "req_3")
    assert "test_logs.py" in foreign["traceback"][0]
    assert ours["error"] == "UnavailableError: Redis is silent"


def test_a_reader_that_stops_costs_lines_and_is_told_how_many():
    reader, writer = os.pipe()
    handler = JsonHandler(writer)
    for _ in range(30_000):
        handler.send(0, "info", {})
    with os.fdopen(reader) as pipe:
        lines = [json.loads(pipe.readline()) for _ in range(20_000)]
        handler.send(0, "info", {"last": True})
        while "last" not in lines[-1]:
            lines.append(json.loads(pipe.readline()))
        handler.close()
    os.close(writer)
    assert len(lines) < 30_000
    assert len(lines) + sum(line.get("lines_dropped", 0) for line in lines) == 30_001
