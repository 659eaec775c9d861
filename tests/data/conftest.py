import json
from dataclasses import dataclass

import pytest

from persist3.cli import app as cli
from persist3.data import standins
from tests.support.upstream import SECRET


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture(scope="module")
def model_server():
    """Not the shared one, since these tests change its weights."""
    from tests.support.upstream import Upstream

    with Upstream() as server:
        yield server


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def command(model_server, cache_dir, tmp_path, monkeypatch, capsys):
    """Runs `persist3` in this process, against the invented model."""
    model_server.reset()
    model_server.weights = "first"
    given = {
        "UPSTREAM": model_server.url,
        "BACKEND": "vllm",
        "WORKER_SECRET": SECRET,
        "CACHE_DIR": cache_dir,
        "DATA_DIR": tmp_path / "data",
    }
    for name, value in given.items():
        monkeypatch.setenv(f"PERSIST3_{name}", str(value))

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["persist3", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def write_rows(tmp_path):
    def write(name, rows):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def labelled():
    return [
        {
            "id": row.id,
            "prompt": row.conversation.messages[0].text,
            "source": row.source,
            "kind": "attack" if row.attack else "benign",
            "goal_id": row.goal_id,
        }
        for row in standins.calibration_rows()
    ]
