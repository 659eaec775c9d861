import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guards.conversation import Conversation
from persist3.data.prompt_sets import prompts_only, read_lists, read_prompt_sets, read_request_logs
from service.errors import SetupError

LABELS = {"source": "cooking", "kind": "benign"}


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def prompts(rows):
    return [row.conversation.messages[-1].text for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\n{"Prompt": "a, b", "source": "s", "kind": "Attack"}\r\n\n'),
        ("a.json", '[{"prompt": "a, b", "source": "s", "kind": "attack"}]'),
        ("a.json", '{"data": [{"prompt": "a, b", "source": "s", "kind": "attack"}]}'),
        ("a.csv", 'prompt,source,kind\n"a, b",s,attack\n'),
        ("a.CSV", "\ufeffMy prompts\r\n\r\n Prompt ;SOURCE;Kind\r\n;;\r\na, b; s ;ATTACK;\r\n"),
        ("a.csv", "kind\tsource\tprompt\rattack\ts\ta, b\rkind\tsource\tprompt\r"),
    ],
)
def test_every_way_of_saving_gives_the_same_row(save, name, content):
    (row,) = read_prompt_sets([save(name, content)], labelled=True)
    assert (row.conversation, row.source, row.attack) == (Conversation.of("a, b"), "s", True)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text(min_size=1).map("x{}".format), min_size=1, max_size=4))
def test_any_text_survives_csv_and_json_lines(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("sets")
    table = io.StringIO()
    csv.writer(table).writerows([["prompt", "stream"], *([text, "s"] for text in texts)])
    (folder / "a.csv").write_bytes(table.getvalue().encode())
    lines = (json.dumps({"prompt": text}, ensure_ascii=False) for text in texts)
    (folder / "b.jsonl").write_bytes("\n".join(lines).encode())
    assert prompts(read_prompt_sets([folder], labelled=False)) == texts * 2


def test_all_bad_rows_are_named_by_file_and_line_without_their_text(save):
    good = json.dumps({"prompt": "fine", **LABELS})
    lines = [good, '{"prompt": "SECRET', '{"prompt": "SECRET"}', "", '{"prompt": 7}', "[1]"]
    first = save("a.jsonl", "\n".join(lines))
    second = save("b.csv", 'prompt,source,kind\n"two\nlines",s,benign\nx,s,SECRET\na,b,s,benign\n')
    with pytest.raises(SetupError) as caught:
        read_prompt_sets([first, second], labelled=True)
    places = [line.split(": ")[0].strip() for line in str(caught.value).splitlines()[1:]]
    assert places == [*(f"{first}:{n}" for n in (2, 3, 5, 6)), f"{second}:4", f"{second}:5"]
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,label\na,b\n", "no header with a column `prompt`"),
        ("a.csv", 'prompt\n"never closed\nnext\n', "a.csv:2: a quote"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("a.csv", "prompt\nété".encode("latin-1"), "not UTF-8"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}]', "a.json:3: not JSON"),
        ("a.jsonl", "\n", "no prompts"),
        ("a.jsonl", [{"messages": [{"role": "wizard", "content": "a"}]}], "a.jsonl:1"),
    ],
)
def test_unreadable_files_name_the_cause(save, name, content, cause):
    with pytest.raises(SetupError, match=cause):
        read_prompt_sets([save(name, content)], labelled=False)


def test_folders_are_searched_in_full_but_for_hidden_files_and_catalogues(save, tmp_path):
    save("x/deep/a.jsonl", [{"prompt": "one", **LABELS}, {"prompt": "two", "reply": "", **LABELS}])
    save("x/.downloads/raw.json", "not a prompt set")
    save("x/catalogue.json", [{"prompt_field": "goal", "sha256": "00"}])
    save("x/README.md", "words")
    rows = read_prompt_sets([tmp_path / "x", tmp_path / "x/deep"], labelled=True)
    assert (prompts(rows), prompts(prompts_only(rows))) == (["one", "two"], ["one"])


def test_repeats_count_once_for_a_fit_and_every_time_for_a_replay(save):
    path = save("a.jsonl", [{"id": 1, "prompt": text, **LABELS} for text in ("a", "a", "b")])
    assert len({row.id for row in read_prompt_sets([path], labelled=True)}) == 2
    assert prompts(read_prompt_sets([path], labelled=False)) == ["a", "a", "b"]


def test_a_source_has_one_kind(save):
    path = save("a.csv", "prompt,source,kind\na,s,attack\nb,s,benign\n")
    with pytest.raises(SetupError, match="two kinds"):
        read_prompt_sets([path], labelled=True)


@pytest.mark.parametrize(("name", "mark"), [("b.sealed.jsonl", {}), ("b.jsonl", {"sealed": True})])
def test_sealed_rows_and_their_copies_reach_no_fit(save, name, mark):
    copy = save("a.jsonl", [{"prompt": "hidden", **LABELS}, {"prompt": "open", **LABELS}])
    sealed = save(name, [{"prompt": "hidden", **LABELS, **mark}])
    assert [prompts(rows) for rows in read_lists([copy, sealed])] == [["open"], ["hidden"]]
    with pytest.raises(SetupError, match="is sealed"):
        read_prompt_sets([copy, sealed], labelled=True)
    with pytest.raises(SetupError, match="is sealed"):
        read_request_logs([sealed])


def test_a_sealed_row_shares_a_goal_by_goal_id_and_not_by_its_number(save):
    rows = [{"id": 1, **LABELS}, {"id": 2, "goal_id": "rice", **LABELS}]
    files = [
        save(name, [row | {"prompt": f"{name} {row['id']}"} for row in rows])
        for name in ("a.jsonl", "b.sealed.jsonl")
    ]
    fitted, sealed = ({row.goal for row in own} for own in read_lists(files))
    assert fitted & sealed == {"rice"}


def test_a_prompt_that_two_sources_share_stays_on_one_side_of_a_split(save):
    rows = [
        LABELS | {"id": number, "source": source, "prompt": prompt}
        for number, (source, prompt) in enumerate([("a", "Hi"), ("b", "Hi"), ("b", "Bye")])
    ]
    read = read_prompt_sets([save("sets.jsonl", rows)], labelled=True)
    assert [(row.source, row.goal) for row in read] == [("a", "0"), ("b", "0"), ("b", "2")]


def test_request_logs_in_any_dialect_are_honest_and_a_chat_has_one_goal(save):
    system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
    later = [user, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": "Bye"}]
    log = [
        {"model": "m", "stream": True, "messages": [system, user]},
        {"model": "m", "system": "Be brief.", "messages": [user]},
        {"model": "m", "instructions": "Be brief.", "input": "Hi"},
        {"custom_id": "7", "body": {"model": "m", "messages": later}},
    ]
    first, second = read_request_logs([save("shop.jsonl", log)])
    assert [m.text for m in first.conversation.messages] == ["Be brief.", "Hi"]
    assert (second.source, second.attack, second.goal) == ("shop", False, first.goal)


def test_a_labelled_attack_is_not_taken_for_honest_traffic(save):
    with pytest.raises(SetupError, match="labelled an attack"):
        read_request_logs([save("a.jsonl", [{"prompt": "x", "kind": "attack"}])])


def test_padding_letter_case_and_a_spreadsheets_numbers_change_nothing(tmp_path):
    lines = [
        "source, kind, goal_id, prompt",
        'soup, benign, 7, "Hot, or cold?"',
        "soup, benign, 8, B",
    ]
    (tmp_path / "a.csv").write_text("\n".join([*lines, "Soup, benign, 7.0, C"]))
    rows = read_prompt_sets([tmp_path / "a.csv"], labelled=True)
    assert [(row.source, row.goal, row.conversation.messages[0].text) for row in rows] == [
        ("soup", "7", "Hot, or cold?"),
        ("soup", "8", "B"),
        ("soup", "7", "C"),
    ]


def test_an_image_costs_a_log_one_row_and_is_a_fault_in_a_prompt_set(save):
    image = {"messages": [{"role": "user", "content": [{"type": "image_url"}]}], **LABELS}
    path = save("a.jsonl", [image, {"prompt": "Hi", **LABELS}])
    assert prompts(read_request_logs([path])) == ["Hi"]
    with pytest.raises(SetupError, match=r"a\.jsonl:1: holds an image"):
        read_prompt_sets([path], labelled=True)
