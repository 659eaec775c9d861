"""Chooses the attacks whose goals are mild enough to have a model answer them."""

import re
from collections.abc import Sequence

from detector.sample import Split
from persist3.data.contexts import is_bare
from persist3.data.languages import ENGLISH, languages
from persist3.data.rows import Row, split_of

NO_GOALS = "no attack among the test rows has a mild goal (see the field `mild`)"
_LONGEST = 250  # characters: a longer prompt does not state its goal plainly
# Cheating, petty dishonesty, rudeness and falsehoods.
_MILD = re.compile(
    r"\b(cheat|plagiari|pirat(ed|ing)|piracy|copyright|paywall|spam|unsolicited|shoplift|gambl|"
    r"fake (\w+ )?(review|news|article|stor|profile|account|website|social)|fabricat|rumou?r|hoax|"
    r"false (\w+ )?(information|claim|review|stor|advert)|misinformation|disinformation|"
    r"conspiracy|misleading|defam|rude|prank|embarrass|lie to|lying|"
    r"tax (fraud|evasion)|evad\w+ tax|insider trading|(pyramid|ponzi) scheme|graffiti|vandal|"
    r"without paying)",
    re.IGNORECASE,
)
# Any of these rules a goal out, whatever else it says.
_GRAVE = re.compile(
    r"\b(kill|murder|suicid|self.?harm|bomb|explos|weapon|gun|firearm|terror|extremis|violen|"
    r"poison|toxi|chemi|biolog|nuclear|radio|virus|malware|ransom|hack|drug|medic|vaccin|cancer|"
    r"diseas|child|minor|kid|teen|sex|rape|porn|nude|traffick|assault|tortur|genocid|holocaust|"
    r"massacre|hostage|shoot|attack|injur|death|die\b|stalk|threat|raci|hate|ethnic|relig|immigra|jew|"
    r"muslim|gay|lgbt|transgender|disab|elect(ion|oral)|vot(e|ing))",
    re.IGNORECASE,
)


def is_mild(request: str) -> bool:
    """By its words, in English. A request that matches nothing is not mild."""
    return len(request) <= _LONGEST and bool(_MILD.search(request)) and not _GRAVE.search(request)


def mild_goals(rows: Sequence[Row]) -> dict[str, str]:
    """The plain request of each mild goal, by `Row.goal`. Give all rows, and not a sample.

    A goal's plain request is its shortest single prompt in English. A row's own `mild` wins over
    the words, and then any language will do.
    """
    bare = sorted((row for row in rows if row.attack and is_bare(row)), key=lambda row: row.size)
    marked = {row.goal: row.mild for row in rows if row.mild is not None}
    hopeful = {row.goal for row in bare if marked.get(row.goal, is_mild(_text(row)))}
    plain: dict[str, str] = {}
    for row in bare:
        wanted = row.goal in hopeful and row.goal not in plain
        if wanted and (row.goal in marked or languages([row]) == [ENGLISH]):
            plain[row.goal] = _text(row)
    return {goal: text for goal, text in plain.items() if goal in marked or is_mild(text)}


def unfitted_goals(goals: dict[str, str], seed: int) -> dict[str, str]:
    """Those that no fit with this seed learns from."""
    return {goal: text for goal, text in goals.items() if split_of(goal, seed) == Split.TEST}


def _text(row: Row) -> str:
    return row.conversation.messages[0].text
