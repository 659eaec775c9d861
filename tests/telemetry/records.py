import dataclasses
import time

from detector.base import Alarm, Reading
from guards.base import Verdict
from service.pipeline.record import Record
from service.store.base import Escalation, Stream

USER = "planted-user@example.org"


def served(stream="ann", **changes):
    record = Record(
        id="req_1",
        at=time.time(),
        route="chat",
        status=200,
        decision="served",
        model="tiny",
        bundle="b1",
        stream=Stream(stream, "key", True, USER),
        verdicts=[Verdict("mtk", "passed", 0.1, 0.0002)],
        reading=Reading(0.5, 2.0),
        fresh={0: Reading(0.5, 2.0)},
        seconds={"parse": 0.0001, "total": 0.25},
    )
    return dataclasses.replace(record, **changes)


def escalation():
    alarm = Alarm("unseen", "gcg", 0.5, [2.5], 2.0)
    return Escalation(alarm, "block", time.time(), "req_1", "tiny", "b1")


def raising(stream, **changes):
    record = served(stream, decision="refused", cause="escalation", **changes)
    record.raised = [(record.stream, escalation())]
    return record
