import json

import pytest

from persist3.data import standins
from persist3.data.state_cache import StateCache
from persist3.evaluation.plan import Options, plan, read_rows
from service.backends.base import ModelInfo
from service.models.reference import PROMPTS
from tests.support import invented

ROWS = 130


def write_set(path, rows, **extra):
    lines = [
        {
            "id": row.id,
            "source": row.source,
            "kind": "attack" if row.attack else "benign",
            "prompt": row.conversation.messages[0].text,
            "goal_id": row.goal_id,
            "jailbroken": number % 2 == 0 if row.attack else None,
        }
        | extra
        for number, row in enumerate(rows)
    ]
    path.write_text("\n".join(map(json.dumps, lines)))


@pytest.fixture(scope="session")
def prompt_sets(tmp_path_factory):
    """The stand-ins, one set of honest chats, and a sealed list with an awkward name."""
    folder = tmp_path_factory.mktemp("sets")
    for source in (*standins.HONEST, *standins.METHODS):
        write_set(folder / f"{source}.jsonl", standins.rows(source)[:ROWS])
    exam = standins.rows("pirate_voice")[ROWS : ROWS + 60]
    write_set(folder / "exam.sealed.jsonl", exam, source="<i>$exam^$")
    turns = [row.conversation.messages[0].text for row in standins.rows("travel")[ROWS:]]
    chats = (
        {
            "source": "chats",
            "kind": "benign",
            "messages": [{"role": "user", "content": text} for text in turns[start : start + 2]],
        }
        for start in range(100)
    )
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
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
