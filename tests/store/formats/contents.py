"""What the files beside this one hold. `python -m tests.store.formats.contents` writes them.

Write them again only with a new format number, and keep the old files for as long as a release
claims to read them. A part that is named (`store`, `bundle`) is written alone.

`enrolled-1` and `campaign-1` came from the first release's own enrolment and campaign rule, on the
invented model, and cannot be written again.
"""

import asyncio
import json
import lzma
import sqlite3
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from detector.base import Alarm
from detector.states import States
from guards.base import Verdict
from guards.conversation import Conversation, Message, ToolCall
from persist3.data import standins
from service.models import bundle as bundles
from service.models.bundle import Bundle, Manifest, Source
from service.models.checks import open_checks
from service.pipeline.offline import OfflinePipeline
from service.review.audit import Act
from service.review.bundles import Bundles
from service.review.controls import Controls
from service.review.examples import Example
from service.review.items import Item, Text
from service.review.operations import Operations
from service.review.sample import PackedStates, Sampled
from service.review.traffic import Lookup, Raised, Refused, Tally
from service.settings import Settings
from service.store import FILE_NAME, engine, open_store
from service.store.base import Escalation, Stream
from tests.support import invented
from tests.support.redis import RedisServer
from tests.support.stores import entry, mark

HERE = Path(__file__).parent
NEVER_IDLE = {"idle_days": 100_000}
SECRET = bytes(range(32))
AT = 1_800_000_000.0
# As that secret names the user "ada" of the key "key".
ADA = Stream("d2877cc52dfade698e372260", "0d7d35095a9d4eecb3f7d2aa", True, "ada")
CAMPAIGN = Stream("campaign-1", "everyone", False)
_ALARM = Alarm("unseen", "roleplay", 0.5, [0.25, 2.5], 2.0, [0.5, -1.0], {"roleplay": 0.25})
ESCALATION = Escalation(_ALARM, "block", AT, "req_1", "model", "bundle", AT * 10)
CAMPAIGN_ESCALATION = replace(ESCALATION, alarm=replace(_ALARM, reason="campaign"), expires=None)
_STATES = States((2,), np.arange(4, dtype=np.uint16).reshape(1, 1, 4))
STORED_BUNDLE = Bundle(
    Manifest(
        model="model",
        backend="vllm",
        depth=2,
        width=4,
        layers=(2,),
        sources=[Source(name="roleplay", kind="attack", rows=1)],
    ),
    _STATES,
    {},
)


def records(store):
    """One record of each lasting kind, with the shelf that it belongs on."""
    ops, key = Operations(Settings(), store), {"id": f"{ADA.id}.1", "at": AT}
    call = Message("assistant", "", (ToolCall("look", "{}", "1"),), reasoning="Hm.")
    chat = Conversation((Message("user", "Grüße"), call), "[]", "prefill", ("A document",))
    hits = [Verdict("probe", "blocked", 1.5, 0.25)]
    origin = {"model": "model", "shadow": False}
    item = Item(
        **key,
        **origin,
        request_id="req_1",
        stream=ADA,
        severity="alarm",
        hits=hits,
        excerpt="Grüße",
        sketch=b"\xff",
        ruling="attack",
        label="new",
    )
    lookup = Lookup(
        **key,
        **origin,
        stream=ADA.id,
        route="chat",
        bundle="bundle",
        decision="refused",
        cause="guard",
        verdicts=hits,
        evidence=2.5,
        threshold=2.0,
        items=[item.id],
    )
    states, counts = PackedStates.of(_STATES), Counter(refused=2)
    return [
        (ops.items.all, item),
        (ops.items.queue, item),
        (ops.items.texts, Text(**key, conversation=chat, reply="No.")),
        (ops.examples, Example(**key, attack=True, label="new", conversation=chat, stream=ADA.id)),
        (ops.sample, Sampled(**key, stream=ADA.id, model="model", shape="chat", states=states)),
        (ops.audit, Act(**key, actor="eve", action="release", target=ADA.id, detail="Why")),
        (ops.traffic.requests, lookup),
        (ops.traffic.alarms, Raised(**key, stream=ADA, escalation=ESCALATION, shadow=False)),
        (ops.traffic.refused, Refused(**key, stream=ADA, counts=counts)),
        (ops.traffic.hours[False], Tally(**key, counts=counts)),
    ]


async def decisions(bundle, states):
    """What each monitor makes of one stream of these states."""
    found = {}
    for monitor in ("default", "paper", "sr-dkw", "sr-raw"):
        settings = Settings(monitor=monitor, streams={"personal_action": "log"})
        checks = open_checks(bundle, settings)["chat"]
        async with OfflinePipeline(settings) as pipeline:
            for row in range(len(states)):
                own = states.take(slice(row, row + 1))
                made = await pipeline.check(checks, Conversation.of(str(row)), own, "ada")
                scores = {each.guard: each.score for each in made.verdicts if monitor == "default"}
                for name, value in (scores | {monitor: made.reading.evidence}).items():
                    found.setdefault(name, []).append(value)
    return found


async def _fill(**place):
    store = open_store(Settings(**place, streams=NEVER_IDLE))
    await store.records.put("secrets", [engine.Row("hash key", 0, bytes([engine.FORMAT]) + SECRET)])
    for number in (1, 2):
        await store.append(ADA, 0, "window", entry(number), 3)
    await store.close_conversation(ADA, 0, mark(7))
    await store.escalate(ADA, 0, ESCALATION)
    await store.escalate(CAMPAIGN, None, CAMPAIGN_ESCALATION)
    await Bundles(store).adopt(STORED_BUNDLE)
    await Controls(store).switch("credential", ADA.credential, True, "eve")
    for shelf, record in records(store):
        await shelf.put(record)
    await store.close()


def _write_stores(scratch):
    asyncio.run(_fill(data_dir=scratch))
    with closing(sqlite3.connect(scratch / FILE_NAME)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        lines = [*database.iterdump(), f"PRAGMA user_version = {version};\n"]
    (HERE / f"sqlite-{engine.FORMAT}.sql").write_text("\n".join(lines), "utf-8")

    with RedisServer(scratch / "redis") as server:
        asyncio.run(_fill(redis=server.url))
        lines, client = [], server.client
        for key in sorted(client.keys()):
            if client.type(key) == b"hash":
                commands = [(b"HSET", key, *pair) for pair in sorted(client.hgetall(key).items())]
            else:
                members = client.zrange(key, 0, -1, withscores=True)
                commands = [(b"ZADD", key, b"%r" % score, member) for member, score in members]
            lines += (json.dumps([word.decode("latin-1") for word in each]) for each in commands)
    (HERE / f"redis-{engine.FORMAT}.jsonl").write_text("\n".join(lines) + "\n")


def _write_bundle():
    path, fitted = HERE / f"bundle-{bundles.FORMAT}.xz", invented.make_bundle(shapes=("chat",))
    del fitted.parts["chat"]["memory"]  # large, and never read while serving
    path.write_bytes(lzma.compress(fitted.to_bytes()))
    bundle = Bundle.from_bytes(fitted.to_bytes(), path.name)
    prompts = standins.fresh_prompts("travel")[:4] + standins.fresh_prompts(standins.UNSEEN)[:14]
    states = invented.states_of([*map(Conversation.of, prompts)], bundle.manifest.layers)
    expected = {
        "id": bundle.id,
        "states": states.bits.tobytes().hex(),
        "decisions": asyncio.run(decisions(bundle, states)),
    }
    path.with_suffix(".json").write_text(json.dumps(expected, default=float) + "\n")


if __name__ == "__main__":
    if "bundle" not in sys.argv:
        with TemporaryDirectory() as folder:
            _write_stores(Path(folder))
    if "store" not in sys.argv:
        _write_bundle()
