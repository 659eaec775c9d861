"""Turns finished requests into what the operator can review, without ever delaying one."""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

from service.errors import UnavailableError
from service.pipeline.record import Record
from service.review.audit import Audit
from service.review.bundles import Bundles
from service.review.collection import DamagedRecordError, id_under
from service.review.erasures import Erasures
from service.review.findings import Finding, findings, lookup, reason_of
from service.review.grouping import sketch
from service.review.items import Items
from service.review.keys import Keys
from service.review.modes import StreamModes
from service.review.room import RoomKeeper
from service.review.sample import LiveSample, PackedStates, Sampled
from service.review.traffic import Lookup, Raised, Refused, Traffic
from service.review.webhook import Webhook
from service.settings import Settings
from service.store import Store
from service.store.base import Escalation, Stream
from service.store.engine import BATCH, DAY

log = logging.getLogger(__name__)

FLUSH_SECONDS = 0.25
SWEEP_SECONDS = 60
# What may wait in memory for the store. Past these, the newest are dropped, and that is logged.
WAITING_FINDINGS = 1000
WAITING_SAMPLES = 50
WAITING_NOTES = 10_000


class Recorder:
    """`observe` only queues. `run` writes, and tries again for as long as the store is down."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = review = settings.review
        self._has_policies = bool(settings.policies)
        self._store, self._modes = store, StreamModes(settings, store)
        self._items, self._traffic, self._sample = Items(store), Traffic(store), LiveSample(store)
        self._room = RoomKeeper(store, self._items, review.max_items)
        url = review.webhook and review.webhook.get_secret_value()
        self._webhook = Webhook(url, review, store) if url else None

        # Requests by decision, under whether they were in shadow mode, and their policy.
        self._counts: dict[tuple[bool, str], Counter[str]] = defaultdict(Counter)
        self._keys: deque[tuple[str, str]] = deque()  # credentials, and their policies
        self._noted_keys: set[str] = set()  # since the last sweep
        self._refused: dict[str, Refused] = {}
        self._last_seen: dict[str, float] = {}  # of streams whose requests entered no window
        self._lookups: deque[Lookup] = deque()
        self._findings: deque[Finding] = deque()
        self._waiting: Counter[str] = Counter()  # those findings, by credential
        self._alarms: deque[Raised] = deque()
        self._samples: deque[Sampled] = deque()
        self._sampled_enough: set[str] = set()
        self._unfamiliar: set[str] = set()  # streams reported as such since the last sweep
        self._next_sample = 0.0
        self._dropped = 0

    def observe(self, record: Record) -> None:
        if record.route in ("models", "other"):
            return
        if self._has_policies and record.stream and (record.policy or record.accepted):
            self._note_key(record.stream.credential, record.policy)
        if record.off:
            return
        self._counts[record.shadow, record.policy][record.decision] += 1
        found = findings(record, self._settings)
        for finding in found:
            self._note_finding(finding)
        suspect = any(finding.item.severity != "unfamiliar" for finding in found)
        # Anyone can be refused by a text guard, with any key. The other causes need a known one.
        refused = record.decision == "refused" and (record.accepted or record.cause != "guard")
        notable = refused or suspect or record.raised
        if notable and self._has_room(len(self._lookups), WAITING_NOTES):
            self._lookups.append(lookup(record, found))
        if refused and record.shadow:
            self._note_refusal(record)
        unseen = (refused or record.accepted) and not record.fresh
        if unseen and record.stream and len(self._last_seen) < WAITING_NOTES:
            self._last_seen[record.stream.id] = record.at
        for stream, escalation in record.raised:
            self._note_alarm(stream, escalation, record)
        if self._settings.sample_size and not suspect:
            self._note_sample(record)

    async def run(self) -> None:
        chores = [_repeat(self.flush, FLUSH_SECONDS), _repeat(self.sweep, SWEEP_SECONDS)]
        if self._webhook:
            chores.append(_repeat(self._webhook.deliver, 1))
        await asyncio.gather(*chores)

    async def close(self) -> None:
        try:
            await self.flush()
        except UnavailableError as error:
            log.warning("The last review records are lost. %s", error)

    async def flush(self) -> None:
        """Nothing leaves a queue until it is written, or turns out not to be writable."""
        await self._drop_erased()
        alarms = len(self._alarms)  # those whose prompts are written before them
        served = any(self._counts.values())  # any request may have taken room
        await _drain(self._keys, lambda batch: Keys(self._store).note_policy(*batch[0]), 1)
        await self._write_findings()
        await _drain(self._alarms, self._write_alarms, 1, alarms)
        await _drain(self._lookups, lambda batch: self._traffic.requests.put(*batch))
        await _drain(self._samples, self._write_samples, 1)
        await self._write_counts()
        if served:
            await self._room.trim()
        last_seen, self._last_seen = self._last_seen, {}
        for mode in self._modes.in_use:
            await mode.touch(last_seen)
        if self._dropped:
            log.warning("The store is too slow: %d review records were dropped.", self._dropped)
            self._dropped = 0

    async def sweep(self) -> None:
        """Apply the limits on age and size."""
        settings, now = self._settings, time.time()
        before = now - settings.keep_days * DAY
        await self._items.erase_before(before)
        await self._sample.trim(below=before)
        await self._traffic.expire(before, settings.max_requests)
        await Audit(self._store).trim(below=now - settings.audit_days * DAY)
        await Erasures(self._store).trim(below=now - DAY)
        await Bundles(self._store).prune()
        for mode in self._modes.in_use:
            await mode.sweep()
        self._sampled_enough.clear()
        self._unfamiliar.clear()
        self._noted_keys.clear()

    def _has_room(self, waiting: int, most: int) -> bool:
        self._dropped += waiting >= most
        return waiting < most

    def _note_key(self, credential: str, policy: str) -> None:
        if credential not in self._noted_keys and len(self._keys) < WAITING_NOTES:
            self._noted_keys.add(credential)
            self._keys.append((credential, policy))

    def _note_finding(self, finding: Finding) -> None:
        item, waiting = finding.item, len(self._findings)
        if item.severity != "unfamiliar":
            # A credential's own count twice, so that it can take only half of what is free.
            waiting += self._waiting[item.stream.credential]
            if self._has_room(waiting, 2 * WAITING_FINDINGS * (1 + (item.severity == "alarm"))):
                self._findings.append(finding)
                self._waiting[item.stream.credential] += 1
        # Without text, one item says all that there is to say of a stream.
        elif waiting < WAITING_FINDINGS // 2 and item.stream.id not in self._unfamiliar:
            self._findings.append(finding)
            if not finding.text:
                self._unfamiliar.add(item.stream.id)

    def _note_refusal(self, record: Record) -> None:
        if not (stream := record.stream):
            return
        if stream.id not in self._refused and self._has_room(len(self._refused), WAITING_NOTES):
            self._refused[stream.id] = Refused(id=stream.id, at=0, stream=stream, counts=Counter())
        if refused := self._refused.get(stream.id):
            refused.at = record.at
            refused.counts[f"{record.cause}:{reason_of(record)}".removesuffix(":")] += 1

    def _note_alarm(self, stream: Stream, escalation: Escalation, record: Record) -> None:
        if self._has_room(len(self._alarms), WAITING_NOTES):
            brief = replace(escalation, alarm=replace(escalation.alarm, cluster=[]))
            key, at = id_under(stream.id, escalation.at), escalation.at
            self._alarms.append(
                Raised(
                    id=key,
                    at=at,
                    stream=stream,
                    escalation=brief,
                    shadow=record.shadow,
                    policy=record.policy,
                )
            )

    def _note_sample(self, record: Record) -> None:
        if (
            record.decision == "served"
            and record.fresh
            and record.states
            and record.stream
            and record.stream.id not in self._sampled_enough
            and record.at >= self._next_sample
            and len(self._samples) < WAITING_SAMPLES
            and len(record.conversations) == 1
        ):
            entry = Sampled(
                id="",
                at=record.at,
                stream=record.stream.id,
                model=record.model,
                shape=record.conversations[0].shape,
                states=PackedStates.of(record.states),
            )
            self._samples.append(entry)

    async def _drop_erased(self) -> None:
        """Of a stream that was erased meanwhile, only alarms are written, without the id."""
        streams = [each.item.stream.id for each in self._findings] + list(self._refused)
        streams += [each.stream.id for each in self._alarms] + [s.stream for s in self._samples]
        kept = await self._since_erasure(streams)
        self._findings = deque(f for f in self._findings if kept(f.item.stream.id, f.item.at))
        self._samples = deque(each for each in self._samples if kept(each.stream, each.at))
        self._refused = {key: each for key, each in self._refused.items() if kept(key, each.at)}
        for raised in self._alarms:
            if not kept(raised.stream.id, raised.at):
                raised.stream = replace(raised.stream, user=None)

    async def _since_erasure(self, streams: list[str]) -> Callable[[str, float], bool]:
        """A test of whether a record is newer than its stream's erasure.

        Writers ask again after they write, since an erasure can come in between.
        """
        erased: dict[str, float] = {}
        with _skipping_damage():
            erased = await Erasures(self._store).times(streams)
        return lambda stream_id, at: at > erased.get(stream_id, 0)

    async def _write_findings(self) -> None:
        if not self._findings:
            return
        grown = {finding.item.stream for finding in self._findings}
        try:
            await _drain(self._findings, self._add_items)
        finally:
            self._waiting = Counter(each.item.stream.credential for each in self._findings)
        with _skipping_damage():
            await self._items.bound(grown, self._settings.max_items)

    async def _add_items(self, batch: list[Finding]) -> None:
        batch = await self._room.fitting(batch)
        await asyncio.to_thread(_sketch_all, batch)
        items = [finding.item for finding in batch]
        await self._items.add(items, [finding.text for finding in batch if finding.text])
        kept = await self._since_erasure([item.stream.id for item in items])
        await self._items.delete([it.id for it in items if not kept(it.stream.id, it.at)])

    async def _write_samples(self, batch: list[Sampled]) -> None:
        settings = self._settings
        for entry in batch:
            info = (await self._modes.many([entry.stream])).get(entry.stream)
            escalated = info and info.standing.escalation
            if escalated or not await self._sample.offer(entry, settings.sample_per_stream):
                self._sampled_enough.add(entry.stream)
        if await self._sample.trim(keep=settings.sample_size):
            # Once full, it renews itself over about a day, and costs next to nothing.
            self._next_sample = time.time() + DAY / settings.sample_size

    async def _write_alarms(self, batch: list[Raised]) -> None:
        for raised in batch:
            await self._traffic.alarms.put(raised)
            kept = await self._since_erasure([raised.stream.id])
            if raised.stream.user and not kept(raised.stream.id, raised.at):
                raised.stream = replace(raised.stream, user=None)
                await self._traffic.alarms.put(raised)
            with _skipping_damage():
                await self._items.promote(raised.stream.id, raised.escalation)
            await self._sample.forget(raised.stream.id)
            if self._webhook:
                await self._webhook.post(raised)

    async def _write_counts(self) -> None:
        # Requests go on counting meanwhile, so take away only what was written.
        for (shadow, policy), unwritten in list(self._counts.items()):
            if counts := unwritten.copy():
                with _skipping_damage():
                    await self._traffic.count(shadow, counts)
                unwritten.subtract(counts)
                self._counts[shadow, policy] = +unwritten
                if shadow and policy:
                    with _skipping_damage():
                        await self._traffic.count_policy(policy, counts)
        for key, waiting in list(self._refused.items()):
            written = waiting.model_copy(update={"counts": waiting.counts.copy()})
            with _skipping_damage():
                await self._traffic.count_refused(written)
            waiting.counts -= written.counts
            if not waiting.counts:
                del self._refused[key]
            if not (await self._since_erasure([key]))(key, written.at):
                await self._traffic.refused.delete([key])


async def _drain[T](
    queue: deque[T],
    write: Callable[[list[T]], Awaitable[None]],
    step: int = BATCH,
    count: int | None = None,
) -> None:
    """Write what waits now. An outage leaves it waiting, and a bad record is dropped alone."""
    left = len(queue) if count is None else count
    while batch := list(islice(queue, min(step, left))):
        try:
            await write(batch)
        except UnavailableError:
            raise
        except Exception:
            if len(batch) > 1:
                step = 1
                continue
            log.exception("One review record cannot be written, and is dropped.")
        for _ in batch:
            queue.popleft()
        left -= len(batch)


@contextmanager
def _skipping_damage() -> Iterator[None]:
    """For a step that reads stored records. Trying it again would hold up all that follows."""
    try:
        yield
    except DamagedRecordError as error:
        log.error("%s", error)


def _sketch_all(batch: list[Finding]) -> None:
    for finding in batch:
        if finding.text:
            finding.item.sketch = sketch(finding.item, finding.text.conversation)


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    failing = False
    while True:
        try:
            await chore()
            failing = False
        except Exception as error:
            if not failing:  # once for each outage
                log.warning(
                    "Review work is put off, and will be tried again.",
                    exc_info=not isinstance(error, UnavailableError),  # readiness names that one
                )
            failing = True
        await asyncio.sleep(seconds)
