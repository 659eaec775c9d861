"""Who may use the operator port: a bearer of the token, or a browser that signed in with it."""

import hashlib
import hmac
import secrets
import time
from contextlib import suppress
from urllib.parse import unquote

from starlette.requests import Request

from service.errors import UnavailableError
from service.review.collection import Collection, Stored
from service.review.operator_token import gateway_token, operator_token
from service.settings import Settings
from service.store import Store

COOKIE = "persist3_session"
SESSION_SECONDS = 12 * 3600
LONGEST_NAME = 60


class Session(Stored):
    name: str


class Access:
    """Checks the operator's token, and keeps the sessions of browsers that gave it."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._sessions = Collection(store, "sessions", Session)
        self._token = b""

    async def token(self) -> bytes:
        if not self._token:
            self._token = (await operator_token(self._settings, self._store)).encode()
        return self._token

    async def accepts(self, given: str) -> bool:
        offered = given.strip().encode()
        if not hmac.compare_digest(offered, await self.token()):
            with suppress(UnavailableError):  # a store that lost its data may have a new token
                self._token = (await operator_token(self._settings, self._store)).encode()
        return hmac.compare_digest(offered, self._token)

    async def bearer(self, request: Request) -> str | None:
        """The actor, for the audit trail. There is one token, so a name is only a claim."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not await self.accepts(given):
            return None
        return unquote(request.headers.get("x-persist3-actor", ""))[:LONGEST_NAME] or "API"

    async def is_gateway(self, request: Request) -> bool:
        """Either token will do. LiteLLM sends it as `X-Api-Key`."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        given = given if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")

        async def matches() -> bool:
            own = gateway_token(self._settings, (await self.token()).decode())
            return hmac.compare_digest(given.strip().encode(), own.encode())

        # `accepts` takes up a new operator's token, from which ours may follow.
        return await matches() or await self.accepts(given) or await matches()

    async def signed_in(self, request: Request) -> str | None:
        cookie = request.cookies.get(COOKIE)
        session = await self._sessions.get(await self._key(cookie)) if cookie else None
        if session is None or time.time() - session.at > SESSION_SECONDS:
            return None
        return f"{session.name} (console)" if session.name else "console"

    async def sign_in(self, name: str) -> str:
        """Returns the cookie, which is not the token and is of no use on the API."""
        cookie, now = secrets.token_urlsafe(32), time.time()
        await self._sessions.trim(below=now - SESSION_SECONDS)
        key = await self._key(cookie)
        await self._sessions.put(Session(id=key, at=now, name=name[:LONGEST_NAME]))
        return cookie

    async def sign_out(self, request: Request) -> None:
        await self._sessions.delete([await self._key(request.cookies.get(COOKIE, ""))])

    async def _key(self, cookie: str) -> str:
        # Keyed by the token, so that changing it ends every session.
        return hmac.new(await self.token(), cookie.encode(), hashlib.sha256).hexdigest()


def form_key(request: Request) -> str:
    """What a form must send back. Another site can neither read it nor work it out."""
    return hashlib.sha256(f"form {request.cookies.get(COOKIE, '')}".encode()).hexdigest()


def is_cross_site(request: Request) -> bool:
    """Another port of the same host counts, although browsers send it our cookie."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
