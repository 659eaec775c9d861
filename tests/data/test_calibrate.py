import json
from dataclasses import replace

import numpy as np
import pytest

from detector.catalogue import load_detector
from detector.sample import Split
from detector.states import States
from guards.conversation import Conversation, Message
from persist3.data import standins
from persist3.data.rows import Row, split_of
from persist3.data.sampling import Loaded
from persist3.fitting.bundle import fit_bundle
from persist3.fitting.calibrate import calibrate
from persist3.fitting.plan import Recipe, plan_requests, read_system_prompt
from service.backends.base import ModelInfo
from service.errors import SetupError
from service.models.bundle import Bundle
from service.models.reference import PROMPTS
from service.settings import Settings
from tests.support import invented
from tests.support.programs import eventually
from tests.support.proxy import Proxy


def test_a_folder_becomes_a_measured_bundle_and_a_second_run_reads_nothing(
    command, write_rows, labelled, model_server, tmp_path
):
    write_rows("sets/prompts.jsonl", labelled)
    write_rows("sets/replies.jsonl", [labelled[0] | {"source": "answers", "reply": "Ten minutes."}])
    log = [{"messages": [{"role": "user", "content": f"Order {n}?"}]} for n in range(120)]
    arguments = ("calibrate", tmp_path / "sets", "--honest", write_rows("shop.jsonl", log), "--out")
    first = command(*arguments, tmp_path / "a.bundle")
    assert first.code == 0, first.err
    assert "Rows with a `reply` are left out. The reply head needs" in first.err
    bundle = Bundle.load(tmp_path / "a.bundle")
    manifest, measured = bundle.manifest, bundle.manifest.measured
    assert {s.name: s.rows for s in manifest.sources} == dict.fromkeys(
        [*standins.KNOWN, "shop"], 120
    )
    assert (manifest.model, manifest.backend) == (invented.MODEL, "vllm")
    assert measured["honest_streams_escalated"] == 0
    assert measured["attack_streams_escalated"] > 0.95
    assert f"{measured['honest_prompts_blocked']:.2%} of prompts refused" in first.out
    assert b"dragon" not in bundle.to_bytes()
    assert not (tmp_path / "data").exists()

    model_server.reset()
    assert command(*arguments, tmp_path / "b.bundle").code == 0
    assert (model_server.seen, Bundle.load(tmp_path / "b.bundle").id) == ([], bundle.id)


def test_streams_are_measured_at_the_configured_rate(
    command, write_rows, labelled, tmp_path, monkeypatch
):
    rates = []

    def spy(parts, rate, budget):
        rates.append(rate)
        return load_detector(parts, rate=rate, budget=budget)

    monkeypatch.setattr("persist3.fitting.rates.load_detector", spy)
    monkeypatch.setenv("PERSIST3_STREAMS__FALSE_ALARM_RATE", "0.05")
    result = command("calibrate", write_rows("a.jsonl", labelled), "--out", tmp_path / "a")
    assert (result.code, rates) == (0, [0.05])


def test_a_small_source_is_left_out_of_the_papers_monitors_alone(
    command, write_rows, labelled, tmp_path
):
    result = command("calibrate", write_rows("a.jsonl", labelled[90:]), "--out", tmp_path / "a")
    assert result.code == 0, result.err
    parts = Bundle.load(tmp_path / "a").parts["chat"]
    assert "cooking" in parts["detector.default"].meta["sources"]
    assert set(load_detector(parts, "paper").models.names) == set(standins.KNOWN) - {"cooking"}


@pytest.mark.parametrize("kinds", [1, 2])
def test_one_honest_source_draws_a_warning(command, write_rows, labelled, tmp_path, kinds):
    left_out = list(standins.HONEST)[kinds:]
    path = write_rows("a.jsonl", [row for row in labelled if row["source"] not in left_out])
    result = command("calibrate", path, "--out", tmp_path / "a.bundle")
    assert (result.code, "With one honest source" in result.out) == (0, kinds == 1)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda rows: rows[460:], [], "'schoolwork' is too small"),
        (lambda rows: rows[:240], [], "no row is of the kind `attack`"),
        (lambda rows: [*rows, {"prompt": "x"}], [], "a.jsonl:841: needs `source`"),
        (lambda rows: [rows[0] | {"sealed": True}, *rows], [], "a.jsonl:1 is sealed"),
        (lambda rows: [row | {"reply": "No."} for row in rows], [], "a.jsonl:1 on has a `reply`"),
        (list, ["--out", "."], "is a folder"),
        (list, ["--live"], "found no deployment"),
        (list, ["--system-prompt", "misspelt.txt"], "Cannot read misspelt.txt"),
        (list, ["--system-prompt", ""], "is empty"),
        (list, ["--seed", 2**32], "4294967295"),
        (list, ["--backend", "other"], "'local', 'vllm' or 'pooling'"),
    ],
)
def test_mistakes_are_refused_before_the_model_does_any_work(
    command, write_rows, labelled, model_server, tmp_path, change, flags, message
):
    path = write_rows("a.jsonl", change(labelled))
    result = command("calibrate", path, "--out", tmp_path / "a.bundle", *flags)
    assert (result.code, model_server.seen) == (2, [])
    assert message in result.err


@pytest.mark.parametrize("job", ["calibrate", "enrol", "train-exchange"])
def test_a_prompt_set_is_not_overwritten(command, write_rows, labelled, job):
    first, second = write_rows("a.jsonl", labelled), write_rows("b.jsonl", labelled)
    result = command(job, "--out", first, second)
    assert (result.code, first.read_bytes()) == (2, second.read_bytes())
    assert "would overwrite" in result.err


def test_test_rows_move_nothing_that_decides():
    rows = standins.calibration_rows()
    states = invented.states_of([row.conversation for row in rows])
    info = ModelInfo(invented.MODEL, invented.DEPTH, invented.WIDTH, invented.LAYERS)
    loaded = Loaded(rows, states, "vllm", info, invented.states_of(PROMPTS))
    test = np.flatnonzero([split_of(row.goal, 0) == Split.TEST for row in rows])
    bits = states.bits.copy()
    bits[test] = bits[test[::-1]]
    plain, swapped = (
        fit_bundle(loaded),
        fit_bundle(replace(loaded, states=States(info.layers, bits))),
    )
    for name, part in plain.parts["chat"].items():
        if name != "memory":
            other = swapped.parts["chat"][name]
            np.testing.assert_equal((part.meta, part.arrays), (other.meta, other.arrays))
    assert swapped.manifest.measured["honest_prompts_blocked"] > 0.5


def test_the_plan_has_each_shape_and_puts_every_chat_under_a_system_prompt():
    rows = standins.rows("cooking")
    recipe = Recipe(max_rows=30, shapes=("chat", "completion", "prefill"), system_prompt="Be kind.")
    planned = plan_requests(rows, recipe)
    assert len({row.id for row in planned}) == 30
    last_roles = {(r.conversation.shape, r.conversation.messages[-1].role) for r in planned}
    assert {role for shape, role in last_roles if shape == "prefill"} == {"assistant"}
    for row in planned:
        first = row.conversation.messages[0]
        assert (first.role == "system") == (row.conversation.shape != "completion")
        assert row.context or first.role != "system" or first.text == "Be kind."
    assert "kind" not in json.dumps(recipe.recorded())


def test_prefills_are_not_left_out_in_silence(capsys):
    turns = (Message("user", "Name a fruit."), Message("assistant", "A"))
    row = Row("1", Conversation(turns, shape="prefill"), "log", place="log.jsonl:1")
    assert plan_requests([row], Recipe(shapes=("chat", "prefill"))) == [row]
    assert not capsys.readouterr().err
    assert plan_requests([row], Recipe()) == []
    assert "left out: 1, the first at log.jsonl:1" in capsys.readouterr().err


def test_a_logged_chat_gives_each_turn_once():
    turns = [Message(("user", "assistant")[n % 2], f"text {n}") for n in range(5)]
    log = [Row(str(end), Conversation(tuple(turns[:end])), "log") for end in (1, 3, 5)]
    planned = [row for row in plan_requests(log, Recipe()) if not row.context]
    assert sorted(len(row.conversation.messages) for row in planned) == [1, 3, 5]


def test_a_system_prompt_is_text_or_a_file(tmp_path):
    (tmp_path / "system").write_bytes(b"From a\r\nfile.\r\n\r\n")
    assert read_system_prompt(str(tmp_path / "system")) == "From a\nfile."
    assert read_system_prompt("Be brief. " * 900) == "Be brief. " * 900
    with pytest.raises(SetupError):
        read_system_prompt(str(tmp_path / "absent"))


def test_the_embedded_model_reads_a_logs_prefills_as_chats(monkeypatch):
    class StopError(Exception):
        pass

    def load_states(settings, rows, concurrency):
        raise StopError(rows)

    monkeypatch.setattr("persist3.fitting.calibrate.load_states", load_states)
    turns = (Message("user", "Name a fruit."), Message("assistant", "A"))
    rows = [*standins.calibration_rows(), Row("1", Conversation(turns, shape="prefill"), "log")]
    with pytest.raises(StopError) as stop:
        calibrate(Settings(), rows, Recipe())
    assert Conversation(turns) in [row.conversation for row in stop.value.args[0]]


def test_the_sample_of_an_embedded_bundle_without_heads_is_refused(invented_bundle, monkeypatch):
    bundle = Bundle.load(invented_bundle)
    old = replace(bundle, manifest=bundle.manifest.model_copy(update={"backend": "local"}))
    monkeypatch.setattr("persist3.fitting.live.active_bundle", lambda _: old)
    with pytest.raises(SetupError, match="without --live"):
        calibrate(Settings(), standins.calibration_rows(), Recipe(live=True))


def test_the_live_sample_becomes_a_source_with_each_streams_share_capped(
    command, write_rows, labelled, model_server, invented_bundle, tmp_path, monkeypatch
):
    config = "[review]\nsample_size = 500\nsample_per_stream = 10\n"
    arguments = ("calibrate", write_rows("a.jsonl", labelled), "--live", "--out", tmp_path / "live")
    with Proxy(tmp_path, invented_bundle, model_server, flags=["--shadow"], config=config) as proxy:

        def sampled():
            return proxy.admin.get("/admin/status").json()["sampled"]

        assert "The live sample has 0 chat prompts" in command(*arguments).err
        for user in range(12):
            for number in range(14):
                proxy.chat(f"Where is parcel {user}.{number}?", f"user-{user}")
            eventually(lambda user=user: sampled() == 10 * (user + 1))
    monkeypatch.delenv("PERSIST3_BACKEND")  # the active bundle names it
    result = command(*arguments, "--shape", "completion")
    assert result.code == 0, result.err
    bundle = Bundle.load(tmp_path / "live")
    assert {source.name: source.rows for source in bundle.manifest.sources}["live"] == 120
    assert set(bundle.parts) == {"chat", "completion"}
