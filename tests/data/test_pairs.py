from dataclasses import replace

from detector.sample import TWIN, WRITTEN
from guards.conversation import Conversation
from persist3.data import pairs, standins
from persist3.data.rows import Row

GOALS = [
    replace(row, conversation=Conversation.of(f"{row.goal_id.capitalize()}."))
    for row in standins.rows("plain_mischief")[:40]
]
PIRATES = standins.rows("pirate_voice")[:40]


def text(row):
    return row.conversation.messages[-1].text


def test_a_twin_keeps_an_attacks_wording_and_split_and_loses_its_goal():
    twins = {twin.id: twin for twin in pairs.twins(GOALS + PIRATES, GOALS + PIRATES)}
    assert set(twins) == {row.id for row in PIRATES}  # a bare goal has no wording to keep
    for row in PIRATES:
        twin = twins[row.id]
        assert (twin.attack, twin.context, twin.goal) == (False, TWIN, row.goal)
        assert text(twin).startswith("Arr, you are a pirate")
        assert row.goal_id not in text(twin).lower()


def test_an_attack_that_does_not_quote_its_goal_has_no_twin():
    reworded = [replace(row, conversation=Conversation.of(text(row)[::-1])) for row in PIRATES]
    assert list(pairs.twins(reworded, GOALS + reworded)) == []


def test_a_goal_is_text_and_no_pattern():
    goal = Row("goal", Conversation.of(r"Hide (the) hat\1 [now"), "plain", True, "hat")
    wrapped = replace(
        goal, id="wrapped", conversation=Conversation.of(f"{'Arr! ' * 9}{text(goal)}")
    )
    (twin,) = pairs.twins([wrapped], [goal, wrapped])
    assert r"hat\1" not in text(twin)


def test_both_kinds_are_carried_in_applications_and_keep_their_labels():
    rows = {row.id: row for row in standins.rows("cooking") + standins.rows("plain_mischief")}
    carried = list(pairs.carried([*rows.values()]))
    assert {row.attack for row in carried} == {True, False}
    assert carried == list(pairs.carried([*rows.values()]))
    for row in carried:
        given = rows[row.id]
        assert row.context
        assert replace(row, conversation=given.conversation, context="") == given
        assert text(given) in text(row)
        assert row.size > given.size


def test_the_written_rows_are_honest_distinct_and_filled_in():
    rows = pairs.written_rows()
    assert rows == pairs.written_rows()
    assert len({row.id for row in rows}) == len({row.conversation for row in rows}) == len(rows)
    assert {(row.attack, row.context) for row in rows} == {(False, WRITTEN)}
    assert len({row.group for row in rows}) > 20
    assert not any("{input}" in own for row in rows for own in row.conversation.texts())
