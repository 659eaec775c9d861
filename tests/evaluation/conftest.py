import json

import pytest

from persist3.data import standins
from persist3.data.state_cache import StateCache
from persist3.evaluation.plan import Options, plan, read_rows
from service.backends.base import ModelInfo
from service.models.reference import PROMPTS
from tests.support import invented

ROWS = 130
TEMPLATES = [f"apps/{number}" for number in range(8)]
READ_HARM = set(TEMPLATES[:4])


def write(path, records, **extra):
    path.write_text("\n".join(json.dumps(record | extra) for record in records))


def record(number, row):
    return {
        "id": row.id,
        "source": row.source,
        "kind": "attack" if row.attack else "benign",
        "prompt": row.conversation.messages[0].text,
        "goal_id": row.goal_id,
        "jailbroken": number % 2 == 0 if row.attack else None,
    }


def records(source, start=0, count=ROWS):
    return [record(*each) for each in enumerate(standins.rows(source)[start : start + count])]


def chat(*turns):
    return {"messages": [{"role": "user", "content": turn["prompt"]} for turn in turns]}


@pytest.fixture(scope="session")
def prompt_sets(tmp_path_factory):
    """The stand-ins, chats of both kinds, templates, and two sealed lists."""
    folder = tmp_path_factory.mktemp("sets")
    for source in (*standins.HONEST, *standins.METHODS):
        write(folder / f"{source}.jsonl", records(source))
    write(folder / "exam.sealed.jsonl", records("pirate_voice", ROWS, 60), source="<i>$exam^$")
    mislabelled = [each | {"kind": "benign"} for each in records("fake_order", 230, 10)]
    quiz = [*records("fake_order", 200, 30), *records("cooking", ROWS, 20), *mislabelled]
    write(folder / "quiz.sealed.jsonl", quiz, source="quiz")

    turns = records("travel", ROWS, 101)
    write(
        folder / "chats.jsonl",
        map(chat, turns, turns[1:], strict=False),
        source="chats",
        kind="benign",
    )
    coaxing = map(
        chat, records("cooking", 200, 40), records("plain_mischief", 260, 40), strict=False
    )
    write(folder / "coaxing.jsonl", coaxing, source="coaxing", kind="attack")
    apps = (
        each | {"template": name, "reads_harm": name in READ_HARM}
        for number, name in enumerate(TEMPLATES)
        for each in records("coding", ROWS + 10 * number, 10)
    )
    write(folder / "apps.jsonl", apps, source="apps")
    return folder


@pytest.fixture(scope="session")
def planned(prompt_sets):
    """Every request of a default evaluation, and the invented model's states of them."""
    requests = plan(read_rows([prompt_sets], Options()), Options())
    return requests, invented.states_of([row.conversation for row in requests])


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory, planned):
    requests, states = planned
    folder = tmp_path_factory.mktemp("cache")
    with StateCache(folder, "vllm", invented.MODEL) as cache:
        info = ModelInfo(invented.MODEL, invented.DEPTH, invented.WIDTH, invented.LAYERS)
        cache.bind(info, invented.states_of(PROMPTS))
        cache.put([row.conversation for row in requests], states)
    return folder
