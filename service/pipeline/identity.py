"""Names a request's stream and its conversation, by keyed hashes that reveal neither."""

import hashlib
from collections.abc import Mapping
from typing import Any

from guards.conversation import Conversation
from service.dialects.base import Call
from service.dialects.end_user import given_ids, lasting_id
from service.errors import BadRequestError
from service.http.headers import Headers, single_header
from service.settings import Settings
from service.store.base import MARK_SIZE, Stream

STREAM_HEADER = b"x-stream-id"


def credential_of(headers: Headers) -> bytes:
    """One key is one credential, whichever header or spelling of the scheme carries it."""
    given = single_header(headers, b"authorization") or single_header(headers, b"x-api-key")
    scheme, _, key = given.partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else given


class Identity:
    def __init__(self, secret: bytes, settings: Settings) -> None:
        self.secret = secret
        self._streams = settings.streams
        self._longest = settings.limits.id_length
        self._header = (self._streams.id_header or "").lower().encode()

    def stream(self, credential: bytes, user: str | None) -> Stream:
        own = self._name(b"credential", credential)
        # One person must not shed an escalation by making up user ids.
        if not user or self._streams.personal_keys:
            return Stream(own, own, self._streams.personal_keys)
        return self.user_stream(own, user)

    def user_stream(self, own: str, user: str) -> Stream:
        """An end user's stream, under the credential whose id is `own`."""
        return Stream(self._name(b"user", f"{own}{user}".encode()), own, True, user)

    def streams_of(self, headers: Headers, call: Call) -> list[Stream]:
        """The request's own stream, then those of its other ids, and of its key."""
        credential, given = credential_of(headers), self._ids(headers, call)
        users = [
            lasting_id(user, self._longest)
            for place, user in enumerate(given)
            if place == 0 or len(user) <= self._longest
        ]
        # Release 0.1.0 named a stream by the id as given, and its escalations stand.
        named = dict.fromkeys([*users, *given, None])
        return list(dict.fromkeys(self.stream(credential, user) for user in named))

    def _ids(self, headers: Headers, call: Call) -> list[str]:
        if self._streams.id_field:
            return [user] if (user := _follow(call.body, self._streams.id_field)) else []
        given = _readings(single_header(headers, self._header or STREAM_HEADER))
        if not self._header:
            fields = call.user, *given_ids(call.body)
            given += [str(each) for each in fields if type(each) in (str, int)]
        return list(filter(None, given))

    def chain(
        self, conversation: Conversation, unread: Mapping[int, bytes] | None = None
    ) -> list[bytes]:
        """A mark for each message, which stands for the whole conversation up to it.

        `unread` is `Call.unread_digests`.
        """
        digest = hashlib.blake2b(key=self.secret, digest_size=MARK_SIZE, person=b"chain")

        def add(*fields: str) -> None:
            digest.update(str([len(field) for field in fields]).encode())
            for field in fields:
                digest.update(field.encode())

        add(conversation.shape, conversation.tools, *conversation.extras)
        marks, waiting = [], sorted(unread.items(), reverse=True) if unread else []
        for place, message in enumerate(conversation.messages):
            while waiting and (waiting[-1][0] <= place or place == len(conversation.messages) - 1):
                digest.update(waiting.pop()[1])
            add(message.role, message.whole_text())
            marks.append(digest.digest())
        digest.update(b"".join(each for _, each in waiting))  # if there is no message
        return marks or [digest.digest()]

    def mark(self, text: str) -> bytes:
        digest = hashlib.blake2b(key=self.secret, digest_size=MARK_SIZE, person=b"text")
        digest.update(text.encode())
        return digest.digest()

    def _name(self, kind: bytes, value: bytes) -> str:
        return hashlib.blake2b(value, key=self.secret, digest_size=12, person=kind).hexdigest()


def _readings(header: bytes) -> list[str]:
    """Browsers and many HTTP libraries write Latin-1. The lossy reading is that of 0.1.0."""
    try:
        return [header.decode()]
    except UnicodeDecodeError:
        return [header.decode("latin-1"), header.decode(errors="replace")]


def _follow(body: Any, path: str) -> str:
    for key in path.split("."):
        body = body.get(key) if isinstance(body, dict) else None
    if body is None or type(body) in (str, int):
        return "" if body is None else str(body)
    raise BadRequestError(f"`{path}` must be a string.")
