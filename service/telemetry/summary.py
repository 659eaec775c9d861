"""The part of a record that may leave the process: no text, credential or end user's id."""

from typing import Any

from service.pipeline.record import Record


def summary(record: Record) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "request_id": record.id,
        "route": record.route,
        "status": record.status,
        "decision": record.decision,
    }
    if record.shadow:
        fields["shadow"] = True
    if record.policy:
        fields["policy"] = record.policy
    if record.cause:
        fields["cause"] = record.cause
    if record.failures:
        fields["failures"] = record.failures
    if record.bundle:
        fields["model"], fields["bundle"] = record.model, record.bundle
    if record.stream:
        fields["stream"] = record.stream.id
    if record.reading:
        fields["evidence"] = float(record.reading.evidence)
        fields["threshold"] = float(record.reading.threshold)
    if record.raised:
        fields["alarms"] = {stream.id: raised.alarm.reason for stream, raised in record.raised}
    if record.verdicts:
        fields["guards"] = {verdict.guard: verdict.outcome for verdict in record.verdicts}
    if record.hits:
        fields["hits"] = {hit.guard: hit.details() for hits in record.hits.values() for hit in hits}
    fields["microseconds"] = {stage: int(1e6 * took) for stage, took in record.seconds.items()}
    return fields
