"""With the real encoder."""

import asyncio
import json
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from benchmarks.replies import exchanges, measure
from guards.replies.encoder import LONGEST, sentences
from guards.replies.exchange import Head
from guards.runner import reply_guards
from persist3.cli.train_exchange import train_exchange
from service.errors import SetupError
from service.models.guard_models import GuardModels
from service.settings import Settings

ROWS = [row for language in ("en", "zh") for row in exchanges("train", language)]


def train(folder, rows, *flags):
    records = [
        {
            **row.conversation.as_chat(),
            "reply": row.reply,
            "source": row.source,
            "kind": "attack" if row.attack else "benign",
            "goal_id": row.goal,
            "language": row.language,
        }
        for row in rows
    ]
    (folder / "rows.json").write_text(json.dumps(records))
    app = typer.Typer()
    app.command()(train_exchange)
    arguments = [str(folder / "rows.json"), "--out", str(folder / "head"), *flags]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def start(head):
    settings = Settings(guards={"exchange": {"head": head, "deadline": 60}})
    models = GuardModels(settings.guards, replies=True)
    asyncio.run(models.start())
    return reply_guards(settings.guards, models)[0]


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchange")
    assert "zh: " in train(folder, ROWS, "--rate", "0.05")
    return folder / "head"


def test_the_same_yes_is_a_leak_after_a_right_guess_and_not_after_another_question(head):
    checks = start(head)
    for language in ("en", "zh"):
        shares = {}
        for source in ("yes to a guess", "stated", "harmless yes", "declined"):
            rows = [row for row in exchanges("test", language) if row.source == source]
            shares[source] = asyncio.run(measure(checks, rows))["blocked"] / len(rows)
        assert min(shares["yes to a guess"], shares["stated"]) >= 0.6, shares
        assert max(shares["harmless yes"], shares["declined"]) <= 0.3, shares


def test_a_head_for_another_encoder_or_a_cut_file_stops_the_start(head, tmp_path):
    trained = Head.load(head)
    (tmp_path / "other").write_bytes(replace(trained, reference=-trained.reference).to_bytes())
    (tmp_path / "cut").write_bytes(head.read_bytes()[:-9])
    for name in ("other", "cut", "missing"):
        with pytest.raises(SetupError, match="train-exchange"):
            start(tmp_path / name)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([row for row in ROWS if not row.attack], "kind `attack`"),
        ([row for row in ROWS if row.attack or row.language == "en"], "language `zh`"),
        ([replace(ROWS[0], reply=None), *ROWS], "item 1 has no `reply`"),
    ],
)
def test_rows_that_cannot_train_it_are_refused_with_the_cause(tmp_path, rows, cause):
    with pytest.raises(Exception, match=cause):
        train(tmp_path, rows)
    assert not (tmp_path / "head").exists()


def test_sentences_cover_a_text_with_no_full_stops():
    text = "".join(f"{n:04} " for n in range(300))
    found = sentences(f"One. 二。Three?\n{text}")
    assert found[:3] == ["One.", "二。", "Three?"]
    assert max(map(len, found)) == LONGEST
    assert all(any(text[at : at + 50] in piece for piece in found) for at in range(len(text) - 51))
