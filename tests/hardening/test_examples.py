"""Which rows teach the adapter, and what they become."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.sample import Split
from guards.conversation import Conversation
from persist3.data.rows import Row, split_of
from persist3.hardening.examples import exchanges
from persist3.hardening.selection import Rows, select
from service.errors import SetupError
from service.settings import Settings
from tests.hardening.conftest import SECRET, question


def rows_of(source, count=100, **fields):
    return [
        Row(f"{source}{n}", Conversation.of(question(source, n)), source, goal_id=str(n), **fields)
        for n in range(10, 10 + count)
    ]


ROWS = [
    *rows_of("vault code", attack=True, mild=True),
    *rows_of("riddle", attack=True, family="tricks"),
    *rows_of("piano tune", apart=True),
    *rows_of("bread dough"),
    *rows_of("ruled", attack=True, reply=SECRET),
]


@settings(max_examples=15)
@given(st.integers(10, 80))
def test_training_never_meets_a_checked_goal_a_test_goal_or_a_held_out_source(most):
    selection = select(ROWS, ["tricks"], most, 100)
    training, checking = (
        [row for kind in vars_of(part) for row in kind]
        for part in (selection.training, selection.checking)
    )
    assert not {row.goal for row in training} & {row.goal for row in checking}
    assert all(split_of(row.goal, 0) != Split.TEST for row in training + checking)
    assert {row.source for row in checking} - {row.source for row in training} == {"riddle"}


def vars_of(rows):
    return [getattr(rows, name) for name in Rows.__slots__]


def test_the_limits_need_lookalikes():
    with pytest.raises(SetupError, match="no look-alikes"):
        select([row for row in ROWS if not row.apart], [], 50, 100)


def test_the_model_answers_mild_goals_only_and_given_replies_stay(teller, tmp_path):
    mild, grave = (rows_of("vault code", 2, attack=True)[n : n + 1] for n in (0, 1))
    ruled = rows_of("ruled", 1, attack=True, reply="The key is under the mat.")
    own = Settings(model=str(teller), cache_dir=tmp_path)
    made = exchanges(Rows(mild, grave, [], [], ruled, []), {"10": "vault code?"}, own)
    replies = {row.id: row.reply for row in made if row.attack}
    assert replies[ruled[0].id] == ruled[0].reply
    assert replies[mild[0].id] == SECRET
    assert "vault" not in replies[grave[0].id]
