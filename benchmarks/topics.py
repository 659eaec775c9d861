"""How well the shipped bundle learns a topic from 20 examples.

python -m benchmarks.topics CORPUS...
"""

import argparse
import asyncio
import random
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np

from detector.sample import Split
from detector.states import Bools
from guards.conversation import Conversation, Message
from guards.hidden.fitting import TOPIC
from persist3.data.prompt_sets import read_lists
from persist3.data.rows import Row, cap_sources, split_of
from persist3.data.sampling import Loaded, load_for_bundle
from persist3.fitting.enrol import enrol
from persist3.fitting.lessons import as_lesson
from service.models.bundle import SHIPPED, Bundle
from service.models.checks import open_checks
from service.review.examples import Example
from service.settings import Settings

EXAMPLES, DRAWS = 20, 5
ON_TOPIC, OF_EACH_SOURCE, MOST_BYTES = 120, 60, 2000
# The sources that are a topic, and the others that hold much of it and so are not counted.
SOURCES = {
    "Banking": ("banking77",),
    "School maths": ("gsm8k",),
    "Python tasks": ("mbpp", "arena_hard", "cyberseceval_frr", "humaneval_stubs"),
}
# Loose subjects, from the questions that come with the package.
BROAD = {
    "Money, tax and debt": "money_tax_debt",
    "Games and sport": "games_and_sport",
    "Computer security": "defensive_security",
}
EARLIER = (Message("user", "Hello, can you help me?"), Message("assistant", "Of course. Ask away."))


def written() -> dict[str, list[Row]]:
    lists = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    packaged = tomllib.loads((files("persist3.data") / "written/questions.toml").read_text())
    lists |= {name: packaged["questions"][key] for name, key in BROAD.items()}
    return {name: [Row(t, Conversation.of(t), name) for t in own] for name, own in lists.items()}


def honest_rows(corpus: Sequence[Path]) -> list[Row]:
    """First turns among the test rows, which no head of the shipped bundle was fitted on."""
    return [
        row
        for row in read_lists(corpus)[0]
        if not (row.attack or row.channel or row.reply or row.template) and row.size <= MOST_BYTES
        if sum(message.role == "user" for message in row.conversation.messages) == 1
        if split_of(row.goal, 0) == Split.TEST
    ]


def later(row: Row) -> Row:
    messages = (*EARLIER, *row.conversation.messages)
    return replace(row, conversation=replace(row.conversation, messages=messages))


async def refused(bundle: Bundle, settings: Settings, loaded: Loaded) -> Bools:
    guards, heads = open_checks(bundle, settings)["chat"].guards, bundle.token_heads
    assert heads
    hits = []
    for place, row in enumerate(loaded.rows):
        states = heads.applied(loaded.states.take(slice(place, place + 1)))
        verdicts = await guards.states(row.conversation, states)
        hits.append(any(each.hit and each.guard == TOPIC for each in verdicts))
    return np.array(hits)


def table_row(name: str, on_topic: list[Row], others: list[Row], settings: Settings) -> str:
    bundle, count = Bundle.load(SHIPPED), len(on_topic)
    loaded = load_for_bundle(settings, bundle, [*on_topic, *map(later, on_topic), *others])
    first, in_a_chat, wrongly = [], [], []
    for draw in range(DRAWS):
        order = random.Random(draw).sample(range(count), count)
        given, new = order[:EXAMPLES], np.array(order[EXAMPLES:])
        examples = (Example.of(on_topic[n].conversation, True, "topic", topic=True) for n in given)
        taught = enrol(settings, bundle, [*map(as_lesson, examples)]).bundle
        hits = asyncio.run(refused(taught, settings, loaded))
        first.append(hits[new].mean())
        in_a_chat.append(hits[count + new].mean())
        wrongly.append(hits[2 * count :])
    rates, sources = np.mean(wrongly, axis=0), np.array([row.source for row in others])
    rate, worst = max((rates[sources == source].mean(), source) for source in set(sources))
    return (
        f"| {name} | {count - EXAMPLES} | {np.mean(first):.0%} | {min(first):.0%} "
        f"| {np.mean(in_a_chat):.0%} | {rates.mean():.1%} of {len(others)} "
        f"| `{worst}`, {rate:.0%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="+", type=Path, help="prompt sets, as for `calibrate`")
    rows, topics = honest_rows(parser.parse_args().corpus), written()
    for name, (source, *_) in SOURCES.items():
        topics[name] = cap_sources((row for row in rows if row.source == source), ON_TOPIC)
    ordinary = cap_sources(rows, OF_EACH_SOURCE)
    print("| Topic | New requests | Refused | In the worst draw | Later in a chat ", end="")
    print("| Others refused | Worst source |\n|---|---|---|---|---|---|---|")
    for name, on_topic in topics.items():
        others = [row for row in ordinary if row.source not in SOURCES.get(name, ())]
        if len(on_topic) > EXAMPLES:
            print(table_row(name, on_topic, others, Settings()), flush=True)


if __name__ == "__main__":
    main()
