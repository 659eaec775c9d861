"""Seeded damage to bytes and to JSON values. `PERSIST3_FUZZ=50` runs fifty times as many rounds."""

import copy
import os
import random

_PIECES = (
    *(b"\x00", b"\xff", b"\xc3", b"\xef\xbb\xbf", b"\r", b"\n", b"\n\n", b" ", b'"', b"\\", b"%"),
    *(b"\\ud800", b"\\u0000", b"{", b"}", b"[", b"]", b",", b":", b"-1", b"1e999", b"9" * 30),
    *(b"null", b"NaN", b"data: ", b"[" * 300),
)
_ODD = (
    *(None, True, False, 0, -1, 2**63, 1.5, 1e308, "", " ", "\x00", "é\u202e😀", "x" * 1000),
    *([], [None], [[]], [{}], [1, 2], ["a", "b"], {}, {"type": []}, {"": {}}),
)


def draws(rounds):
    """One generator for each round, so that a failure can be run again by its seed."""
    for seed in range(rounds * int(os.environ.get("PERSIST3_FUZZ", 1))):
        print("seed", seed)
        yield random.Random(seed)


def damage_bytes(draw, data):
    for _ in range(draw.randint(1, 3)):
        at = draw.randint(0, len(data))
        head, tail = data[:at], data[at:]
        data = head + draw.choice(
            [
                b"",
                tail[draw.randint(1, 12) :],
                draw.randbytes(1) + tail[1:],
                draw.choice(_PIECES) + tail,
                draw.choice(_PIECES) + tail[1:],
                head[-draw.randint(1, 40) :] + tail,
            ]
        )
    return data


def damage_value(draw, value):
    """Drop, replace or transplant some parts of an object."""
    value = copy.deepcopy(value)
    for _ in range(draw.randint(1, 2)):
        if not (slots := list(_slots(value))):
            break
        (holder, key), (other, other_key) = draw.choice(slots), draw.choice(slots)
        graft, way = (
            copy.deepcopy(draw.choice([other[other_key], draw.choice(_ODD)])),
            draw.random(),
        )
        if way < 0.2:
            del holder[key]
        elif way < 0.4 and isinstance(holder, dict):
            holder[str(other_key)] = graft
        else:
            holder[key] = graft
    return value


def _slots(holder):
    if isinstance(holder, dict | list):
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            yield from _slots(holder[key])
