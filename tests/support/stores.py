"""Small values for tests of the store and of what is built on it."""

import time

from detector.base import Alarm
from service.store.base import Entry, Escalation, Stream

ALICE = Stream("a11ce", "c0de", True, "alice")
BOB = Stream("b0b", "c0de", True, "bob")


def mark(number):
    return number.to_bytes(8)


def entry(number, follows=None):
    return Entry(mark(number), number.to_bytes(2), None if follows is None else mark(follows))


def numbers(window):
    return [int.from_bytes(window.data[at : at + 2]) for at in range(0, len(window.data), 2)]


def escalation(request="req_1", reason="unseen", expires=None):
    alarm = Alarm(reason, "roleplay", 0.5, [0.25, 2.5], 2.0, [0.5, -1.0])
    return Escalation(alarm, "block", time.time(), request, "model", "bundle", expires)
