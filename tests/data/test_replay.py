import json

from persist3.data import standins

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
    assert json.loads(result.out) == {"streams": expected}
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
