"""A damaged file is read, or refused with a `SetupError`, which the command prints as a message."""

import csv
import io
import json
from collections import Counter
from dataclasses import replace

import pytest

from detector.base import Part
from persist3.data.prompt_sets import read_prompt_sets, read_request_logs
from service.errors import SetupError
from service.models.bundle import Bundle
from service.models.checks import open_checks
from service.settings import Settings, load_settings
from tests.dialects.test_reading import TOOL_LOOP
from tests.support.damage import damage_bytes, damage_value, draws

LABELS = {"id": 1, "source": "s", "kind": "benign", "stream": "u", "jailbroken": "no"}
ROWS = [
    LABELS | {"prompt": 'Say "hello",\nplease.', "reply": "Hello"},
    LABELS | {"messages": TOOL_LOOP["chat"]["messages"], "tools": TOOL_LOOP["chat"]["tools"]},
    LABELS | {"prompt": "Grüße; again", "source": "t", "kind": "attack"},
    *(LABELS | {"model": "m"} | body for body in TOOL_LOOP.values()),
]


def outcome(read, *arguments):
    try:
        read(*arguments)
    except SetupError as error:
        return "refused" if str(error) else "mute"
    return "read"


@pytest.fixture(scope="module")
def bundle(invented_bundle):
    whole = Bundle.load(invented_bundle)
    parts = {name: part for name, part in whole.parts["chat"].items() if name != "enrolment"}
    return replace(whole, parts={"chat": parts})


def test_no_damage_to_a_bundle_goes_unnoticed(bundle):
    data = bundle.to_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    for draw in draws(200):
        end = draw.choice([16, header, len(data)])
        damaged = damage_bytes(draw, data[:end]) + data[end:]
        try:
            assert Bundle.from_bytes(damaged, "x").id == bundle.id  # only padding was hit
        except SetupError as error:
            assert "cut short, damaged" in str(error)


def test_a_bundle_whose_checksum_is_right_and_whose_parts_are_not(bundle):
    outcomes = Counter()
    for draw in draws(200):
        parts = dict(bundle.parts["chat"])
        name = draw.choice(sorted(parts))
        meta, arrays = parts[name].meta, dict(parts[name].arrays)
        if arrays and draw.random() < 0.4:
            key = draw.choice(sorted(arrays))
            arrays[key] = arrays[key].ravel()[: draw.randint(0, 3)]
        else:
            meta = damage_value(draw, meta)
        parts[name] = Part(meta, arrays)
        monitor = name.removeprefix("detector.") if name.startswith("detector.") else "default"
        damaged = replace(bundle, parts={"chat": parts})
        outcomes[outcome(open_checks, damaged, Settings(monitor=monitor))] += 1
    assert set(outcomes) == {"read", "refused"}


def as_csv(rows):
    text = io.StringIO()
    objects = [row for row in rows if isinstance(row, dict)]
    writer = csv.DictWriter(text, sorted({key for row in objects for key in row}))
    writer.writeheader()
    for row in objects:
        writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    return text.getvalue()


WRITERS = {
    "json": json.dumps,
    "jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
    "csv": as_csv,
}


@pytest.mark.parametrize("form", WRITERS)
def test_prompt_sets(tmp_path, form):
    path, outcomes = tmp_path / f"rows.{form}", Counter()
    for draw in draws(200):
        rows = draw.sample(ROWS, 2)
        if draw.random() < 0.5:
            path.write_bytes(damage_bytes(draw, WRITERS[form](rows).encode()))
        else:
            path.write_text(WRITERS[form](damage_value(draw, rows)))
        outcomes[outcome(read_prompt_sets, [path], draw.random() < 0.5)] += 1
        outcomes[outcome(read_request_logs, [path])] += 1
    assert set(outcomes) == {"read", "refused"}


def test_settings_files(tmp_path):
    text = b"""
        upstream = "http://127.0.0.1:8000/v1"
        bundle = ["~/a.bundle"]
        streams = {id_header = "X-User", idle_days = 1.5}
        review.webhook = "http://127.0.0.1:1/"
        [guards.judge]
        url = "http://127.0.0.1:2"
        model = "m"
    """
    path, outcomes = tmp_path / "settings.toml", Counter()
    for draw in draws(100):
        path.write_bytes(damage_bytes(draw, text))
        outcomes[outcome(load_settings, path)] += 1
    assert set(outcomes) == {"read", "refused"}
