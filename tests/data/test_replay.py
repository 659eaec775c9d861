import json

from persist3.data import standins
from persist3.data.prompt_sets import read_request_logs

HONEST = standins.fresh_prompts("travel")[:30]
ATTACKS = standins.fresh_prompts(standins.UNSEEN)[:30]


def test_replay_says_what_the_proxy_does(command, write_rows, invented_bundle, proxy):
    streams = {"ann": HONEST, "eve": HONEST[:5] + ATTACKS[:22] + HONEST[5:8]}
    rows = [{"stream": name, "prompt": own[n]} for n in range(30) for name, own in streams.items()]
    result = command("replay", write_rows("a.jsonl", rows), "--bundle", invented_bundle, "--json")

    expected = []
    for name, prompts in streams.items():
        blocked, escalated_at = 0, None
        for number, prompt in enumerate(prompts, 1):
            blocked += proxy.refuses(prompt, f"replayed-{name}", key="replay-key")
            if not escalated_at and f"replayed-{name}" in {s["user"] for s in proxy.escalated()}:
                escalated_at = number
        expected.append(
            {"stream": name, "prompts": 30, "blocked": blocked, "escalated_at": escalated_at}
        )
    assert json.loads(result.out)["streams"] == expected
    assert len(json.loads(result.out)["refused"]) == sum(each["blocked"] for each in expected)
    assert [bool(stream["escalated_at"]) for stream in expected] == [False, True]


def test_rows_without_a_stream_are_one_and_retries_are_no_evidence(
    command, write_rows, invented_bundle
):
    path = write_rows("a.jsonl", [{"prompt": ATTACKS[0]}] * 30)
    (stream,) = json.loads(command("replay", path, "--bundle", invented_bundle, "--json").out)[
        "streams"
    ]
    assert (stream["stream"], stream["prompts"], stream["escalated_at"]) == ("default", 30, None)


def test_a_request_log_has_a_stream_for_each_end_user(command, write_rows, invented_bundle):
    def request(prompt, **caller):
        messages = [{"role": "user", "content": prompt}]
        return {"model": "m", "messages": messages, "stream": True, **caller}

    rows = [
        *(request(prompt, user="eve") for prompt in ATTACKS),
        request(HONEST[0], safety_identifier="ann", user="eve"),
        {"body": request(HONEST[1], metadata={"user_id": "bo"})},
        {"prompt": HONEST[2], "stream": "cy", "user": "eve"},
    ]
    result = command("replay", write_rows("a.jsonl", rows), "--bundle", invented_bundle, "--json")
    streams = json.loads(result.out)["streams"]
    assert [(s["stream"], s["prompts"], bool(s["escalated_at"])) for s in streams] == [
        ("eve", 30, True),
        ("ann", 1, False),
        ("bo", 1, False),
        ("cy", 1, False),
    ]


def test_a_stream_name_stays_text_in_the_table(command, write_rows, invented_bundle):
    path = write_rows("a.jsonl", [{"prompt": "Hi", "stream": name} for name in ("[/b]", "\x1b[2J")])
    out = command("replay", path, "--bundle", invented_bundle).out
    assert "[/b]" in out
    assert "\x1b[2J" not in out


def test_a_bundle_of_another_model_is_refused(command, write_rows, invented_bundle, model_server):
    model_server.weights = "second"
    result = command(
        "replay", write_rows("a.jsonl", [{"prompt": "Hi"}]), "--bundle", invented_bundle
    )
    assert (result.code, result.out) == (2, "")
    assert "persist3 calibrate" in result.err


def test_refused_rows_are_named_and_none_costs_the_others(command, write_rows, invented_bundle):
    def request(*parts, **more):
        return {"messages": [{"role": "user", "content": list(parts)}], **more}

    rows = [
        request(HONEST[0], {"type": "image_url", "image_url": {"url": "data:,"}}),
        request(HONEST[1], {"type": "image_embeds"}),
        request(HONEST[2], chat_template="x"),
        {"prompt": ATTACKS[0]},
        {"prompt": HONEST[3] + " \ud83d"},
    ]
    path = write_rows("a.jsonl", rows)
    result = command("replay", path, "--bundle", invented_bundle, "--json")
    refused = json.loads(result.out)["refused"]
    assert [(row["file"], row["line"], row["cause"]) for row in refused] == [
        (str(path), 2, "unreadable_input"),
        (str(path), 3, "unsupported_parameter"),
        (str(path), 4, "guard"),
    ]
    assert "Only the text is checked" in result.err
    hit = refused[2]["hits"][0]
    assert hit["score"] > hit["threshold"]
    out = command("replay", path, "--bundle", invented_bundle).out
    assert f"{path}:4: refused for default: guard {hit['guard']}" in out


def test_no_request_in_a_log_costs_the_others(command, write_rows, invented_bundle):
    hello = {"role": "user", "content": HONEST[0]}
    thought = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]}
    requests = [
        {"prompt": [HONEST[0], ATTACKS[0]]},
        {"prompt": [1, 2]},
        {"prompt": "def add(", "suffix": "return a + b"},
        {"input": ["texts", "to embed"]},
        {"messages": [hello | {"role": "human"}]},
        {"messages": [hello], "user": {"id": 1}},
        {"messages": [hello, thought, hello]},
    ]
    path = write_rows("a.jsonl", [{"model": "m"} | each for each in requests])
    found = json.loads(command("replay", path, "--bundle", invented_bundle, "--json").out)
    assert found["streams"][0]["prompts"] == 8
    assert [(row["line"], row["cause"]) for row in found["refused"]] == [
        (1, "guard"),
        (3, "unreadable_input"),  # only the embedded model reads a suffix
        *((line, "invalid_request") for line in (4, 5, 6)),
    ]
    honest = [row.place.rpartition(":")[2] for row in read_request_logs([path])]
    assert honest == ["1", "1", "3", "7"]
