from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from detector.paper.sources import ENOUGH_ROWS
from guards.conversation import Conversation
from persist3.data.rows import Row, sample_sources


def rows(source, count, size, template=""):
    chat = Conversation.of("x" * size)
    return [Row(f"{source}{template}{n}", chat, source, template=template) for n in range(count)]


ROWS = rows("short", 600, 20) + rows("long", 600, 400) + rows("huge", 600, 9000) + rows("few", 5, 9)
ROWS += rows("apps", 200, 20, "first") + rows("apps", 200, 9000, "second")


def test_long_sources_give_fewer_rows_and_every_template_gives_some():
    kept = Counter(row.group for row in sample_sources(ROWS, 500))
    assert (kept["short"], kept["few"]) == (500, 5)
    assert kept["short"] > kept["long"] > kept["huge"] >= ENOUGH_ROWS
    assert kept["huge"] > kept["first"] > kept["second"] > 0


@settings(max_examples=15)
@given(st.integers(1, 700), st.integers(0, 300))
def test_a_larger_sample_holds_a_smaller_one_in_whatever_order_rows_come(most, more):
    """So a second calibration finds the first one's states in the cache."""
    smaller = sample_sources(ROWS, most)
    assert smaller == sample_sources(ROWS[::-1], most)
    assert {row.id for row in smaller} <= {row.id for row in sample_sources(ROWS, most + more)}
    assert max(Counter(row.group for row in smaller).values()) <= most
