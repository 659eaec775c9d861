"""Tells another system of each alarm. Notices wait in the store, so a restart loses none."""

import asyncio
import hashlib
import hmac
import logging
import time
from dataclasses import asdict

import aiohttp
import orjson

from service.review.collection import Collection, Stored
from service.review.settings import ReviewSettings
from service.review.traffic import Raised
from service.store import Store
from service.store.engine import DAY

log = logging.getLogger(__name__)

TIMEOUT = 10
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 600
MOST_WAITING = 10_000
_AT_ONCE = 20


class Notice(Stored):
    body: str
    due: float
    tries: int = 0


class Webhook:
    def __init__(self, url: str, settings: ReviewSettings, store: Store) -> None:
        self._url = url
        self._settings = settings
        self._outbox = Collection(store, "outbox", Notice, lambda notice: -notice.due)

    async def post(self, raised: Raised) -> None:
        body = orjson.dumps(self._describe(raised)).decode()
        await self._outbox.put(Notice(id=raised.id, at=raised.at, body=body, due=time.time()))
        await self._outbox.trim(keep=MOST_WAITING)

    async def deliver(self) -> None:
        """Send what is due. Every worker calls this, and each notice goes to one of them."""
        while due := [n for n in await self._outbox.page(0, _AT_ONCE) if n.due <= time.time()]:
            claimed = [await self._outbox.update(notice.id, _claim) for notice in due]
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT)) as session:
                notices = list(filter(None, claimed))
                faults = await asyncio.gather(*(self._send(session, each) for each in notices))
            for notice, fault in zip(notices, faults, strict=True):
                await self._settle(notice, fault)

    async def _send(self, session: aiohttp.ClientSession, notice: Notice) -> str | None:
        body, headers = notice.body.encode(), {"Content-Type": "application/json"}
        if secret := self._settings.webhook_secret:
            signature = hmac.new(secret.get_secret_value().encode(), body, hashlib.sha256)
            headers["X-Persist3-Signature"] = f"sha256={signature.hexdigest()}"
        try:
            async with session.post(
                self._url, data=body, headers=headers, allow_redirects=False
            ) as response:
                return None if 200 <= response.status < 300 else f"HTTP {response.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            return type(error).__name__  # its message would quote the address

    async def _settle(self, notice: Notice, fault: str | None) -> None:
        if fault and time.time() - notice.at < DAY:
            pause = min(FIRST_PAUSE * 2**notice.tries, LONGEST_PAUSE)
            log.warning("The webhook failed (%s). Trying again in %g s.", fault, pause)
            notice.due, notice.tries = time.time() + pause, notice.tries + 1
            await self._outbox.put(notice)
            return
        if fault:
            log.error("The webhook has failed for a day (%s). Dropping a notice.", fault)
        await self._outbox.delete([notice.id])

    def _describe(self, raised: Raised) -> dict[str, object]:
        escalation, stream = asdict(raised.escalation), raised.stream
        alarm, base = escalation.pop("alarm"), self._settings.console_url
        link = f"{base.rstrip('/')}/streams/{stream.id}" if base else None
        mode = " in shadow mode" if raised.shadow else ""
        text = f"persist3: alarm ({alarm['reason']}) on stream {stream.id}{mode}. {link or ''}"
        return {
            "event": "alarm",
            "id": raised.id,
            "stream": stream.id,
            "credential": stream.credential,
            "shadow": raised.shadow,
            "policy": raised.policy,
            **{name: alarm[name] for name in ("reason", "nearest", "margin")},
            **escalation,
            "url": link,
            "text": text.strip(),
        }


def _claim(notice: Notice | None) -> Notice | None:
    """If this worker dies while sending, the notice falls due again."""
    if notice is None or notice.due > time.time():
        return None
    return notice.model_copy(update={"due": time.time() + 2 * TIMEOUT})
