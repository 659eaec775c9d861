"""Decides what may be kept of one request."""

from dataclasses import dataclass, replace

from detector.heads.heads import REPLY
from guards.base import GRAVITY, Verdict
from service.pipeline.record import Record
from service.review.collection import id_under
from service.review.items import SEVERITIES, Item, Severity, Text
from service.review.kept import Passage, around, clip, clip_text, excerpt
from service.review.settings import ReviewSettings
from service.review.traffic import Lookup

MOST_PER_REQUEST = 16  # of the prompts in one completions request


@dataclass(slots=True)
class Finding:
    item: Item
    text: Text | None = None


def findings(record: Record, settings: ReviewSettings) -> list[Finding]:
    """One for each prompt that a check flagged, that counts towards an alarm, or is unfamiliar."""
    if not (record.accepted and record.stream):
        return []
    found = []
    graded = [(why, n) for n in range(len(record.conversations)) if (why := _severity(record, n))]
    graded.sort(key=lambda pair: SEVERITIES.index(pair[0]), reverse=True)
    for severity, index in graded[:MOST_PER_REQUEST]:
        key, at = id_under(record.stream.id, record.at), record.at
        item = Item(
            id=key,
            at=at,
            request_id=record.id,
            stream=record.stream,
            model=record.model,
            shadow=record.shadow,
            policy=record.policy,
            severity=severity,
            hits=[_without_stretch(hit) for hit in record.hits.get(index, [])],
        )
        scored, stretch = _most_telling(record, index), None
        finding = Finding(item)
        if settings.keep_text and (severity != "unfamiliar" or settings.keep_unfamiliar_text):
            # No head found harm in an unfamiliar prompt, so no stretch of it stands out.
            stretch = scored.stretch if scored and severity != "unfamiliar" else None
            conversation, stretch = clip(record.conversations[index], settings.text_chars, stretch)
            reply = record.blocked_reply if index == record.replied_to else None
            reply = reply and clip_text(reply, settings.text_chars)
            shown = excerpt(conversation, stretch)
            if reply and scored and scored.guard == REPLY:
                shown = around(Passage.at(record.blocked_reply or "", 0, scored.stretch))
            item.excerpt, item.marked = shown.text, (shown.start, shown.end)
            finding.text = Text(id=key, at=at, conversation=conversation, reply=reply)
        item.scored = scored and replace(scored, stretch=stretch)
        found.append(finding)
    return found


def lookup(record: Record, found: list[Finding]) -> Lookup:
    # A request with many prompts has each guard's verdict many times: keep its worst.
    worst = {v.guard: v for v in sorted(record.verdicts, key=lambda v: GRAVITY[v.outcome])}
    return Lookup(
        id=record.id,
        at=record.at,
        stream=record.stream.id if record.stream else "",
        route=record.route,
        model=record.model,
        bundle=record.bundle,
        shadow=record.shadow,
        policy=record.policy,
        decision=record.decision,
        cause=record.cause,
        reason=reason_of(record),
        credential=record.stream.credential if record.stream else "",
        verdicts=list(worst.values()),
        evidence=record.reading.evidence if record.reading else None,
        threshold=record.reading.threshold if record.reading else None,
        items=[finding.item.id for finding in found],
    )


def reason_of(record: Record) -> str:
    """Which guard, off switch or escalation a refusal's cause was."""
    blocking = [verdict.guard for verdict in record.verdicts if verdict.outcome == "blocked"]
    match record.cause:
        case "guard" | "reply":
            return " and ".join(dict.fromkeys(blocking))
        case "switch":
            return record.switch
        case "escalation":
            return record.action or ""
    return ""


def _most_telling(record: Record, index: int) -> Verdict | None:
    """The gravest hit. Failing that, what a head made of a prompt that it let pass."""
    own = record.verdicts if len(record.conversations) == 1 else record.hits.get(index, [])
    telling = [each for each in own if each.head or each.hit]
    return max(telling, key=lambda v: (GRAVITY[v.outcome], v.stretch is not None), default=None)


def _without_stretch(verdict: Verdict) -> Verdict:
    """Its offsets are into the whole conversation, which is not kept."""
    return replace(verdict, stretch=None)


def _severity(record: Record, index: int) -> Severity | None:
    reading, hits = record.fresh.get(index), record.hits.get(index, ())
    # Evidence must stay high for a second request, so a harmless one can complete an alarm.
    harmless = reading and reading.alarm and not (reading.suspect or hits)
    if index in record.alarming and not harmless:
        return "alarm"
    if _singled_out(record) or any(hit.outcome == "blocked" for hit in hits):
        return "blocked"
    if hits:
        return "flagged"
    if reading and reading.suspect:
        return "evidence"
    return "unfamiliar" if reading and reading.unfamiliar else None


def _singled_out(record: Record) -> bool:
    """Whether a campaign or `strict` refused the prompt for what it is, as a guard would."""
    strict = record.cause == "escalation" and record.action != "block" and bool(record.states)
    return len(record.conversations) == 1 and (strict or record.cause == "campaign")
