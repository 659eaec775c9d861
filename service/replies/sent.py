"""What a client already has of a stream, for a refusal to go on from."""

from contextlib import suppress

from service.dialects.base import Ending
from service.dialects.reply_text import UnreadableError
from service.http.events import event_payload

_MOST_UNREAD_BYTES = 2**15


class SentEvents:
    """Few streams end in a refusal, so events are parsed only then, or when they take up room."""

    def __init__(self, ending: Ending) -> None:
        self.unread_bytes = 0
        self._ending = ending
        self._unread: list[bytes] = []

    def add(self, event: bytes) -> None:
        self._unread.append(event)
        self.unread_bytes += len(event)
        if self.unread_bytes > _MOST_UNREAD_BYTES:
            self._read()

    def refusal(self, message: str) -> bytes:
        self._read()
        return self._ending.refusal(message)

    def _read(self) -> None:
        for event in self._unread:
            # An event that is not in the dialect's form has begun nothing that needs an end.
            with suppress(UnreadableError, LookupError, TypeError, AttributeError, ValueError):
                if (payload := event_payload(event)) is not None:
                    self._ending.sent(payload)
        self._unread, self.unread_bytes = [], 0
