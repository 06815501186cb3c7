"""Conversations as data sets spell them give the tokens of K3's chat format, or are refused by name."""

import json
from collections import Counter

import pytest
from corpora import CORPORA, ENDING, MODEL, read, rendered, scored, texts, tokens, turns

from kimi_k3 import K3Error

PERU = turns("What is the capital of Peru?", "Lima.")
THOUGHT = [PERU[0], PERU[1] | {"reasoning_content": "It is Lima."}]


def ids(row, **options):
    [document] = read([row], **options)
    return document.ids.tolist()


def call(arguments):
    return [PERU[0], {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    "name",
    [
        "tool_table/rows.parquet",
        "json_column/rows.parquet",
        "inline_think/rows.jsonl",
        "packed/seq_lengths.jsonl",
        "packed/position_ids.jsonl",
        "turn_loss/rows.jsonl",
        "alpaca_history/rows.json",
    ],
)
def test_a_published_shape_gives_the_tokens_of_the_plain_one(name):
    assert tokens(CORPORA / name) == tokens((CORPORA / name).with_name("right.jsonl"))


@pytest.mark.parametrize(
    "name", ["tool_table/right.jsonl", "json_column/right.jsonl", "hermes/right_single_turn.jsonl"]
)
def test_calls_are_rendered_as_in_a_chat(name):
    rows = map(json.loads, (CORPORA / name).read_text().splitlines())
    assert [d.ids.tolist() for d in read(CORPORA / name)] == [rendered(**row, thinking=False) for row in rows]


def test_arguments_stay_as_json_wrote_them():
    messages = call({"z": None, "a": 3.0})
    assert ids(messages) == rendered(messages, thinking=False) != ids(call({"a": 3.0}))


def test_a_table_that_was_saved_as_json_loses_its_padding():
    def row(**padding):
        schema = {"type": "object", "properties": {"a": {"type": "integer"}, **padding}}
        return {"messages": call({"a": 1, **padding}), "tools": [{"function": {"name": "f", "parameters": schema}}]}

    assert ids(row(b=None)) == ids(row())


@pytest.mark.parametrize("name", ["rows.jsonl", "single_turn.jsonl"])
def test_another_models_calls_are_refused(name):
    with pytest.raises(K3Error, match=r"line 1: `conversations\[2\]` spells .* with <tool_call>.*`tool_calls`"):
        read(CORPORA / "hermes" / name)
    assert "<tool_call>" in scored(CORPORA / "hermes/single_turn.jsonl", ignore="<tool_call>")[0]
    assert read([turns("How do I call?", "Write <tool_call> first.")])


@pytest.mark.parametrize("name", ["role_text.jsonl", "parts.jsonl"])
def test_other_names_for_a_turns_content(name):
    assert tokens(CORPORA / name) == tokens([turns("What is the capital of Peru?", "It is Lima.")])


@pytest.mark.parametrize(
    ("turn", "key"),
    [
        ({"train": False}, "train"),
        ({"channel": "analysis"}, "channel"),
        ({"partial": True}, "partial"),
        ({"text": "Quito."}, "text"),
        ({"content": [{"text": "Lima.", "thought": True}]}, "thought"),
    ],
)
def test_an_unknown_key_is_refused_by_name_and_can_be_ignored(turn, key):
    row = [PERU[0], PERU[1] | turn]
    with pytest.raises(K3Error, match=rf"row 1: `{key}`, at `row\[1\].*--ignore {key} "):
        read([row])
    assert tokens([row], ignore=key.upper()) == tokens([PERU])


def test_harmless_and_empty_keys():
    assert tokens([[turn | {"Timestamp": 5, "refusal": None, "audio": {}} for turn in PERU]]) == tokens([PERU])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([PERU[0], {"role": "assistant"}], r"`row\[1\]` has no `content`"),
        ([PERU[0], PERU[1] | {"weight": 0.5}], r"`row\[1\].weight`"),
        ([PERU[0] | {"reasoning": "Hm."}, PERU[1]], "is not the assistant's"),
        (turns("Q", [{"type": "tool_use", "text": "f"}]), "not 'tool_use'"),
        (turns("Q", "<think>It goes on"), "never closes"),
        ([PERU[0], THOUGHT[1] | {"content": "<think>Or Quito.</think>Lima."}], "another as its reasoning"),
        ({"messages": PERU, "chat_template_kwargs": {"persona": "x"}}, "--ignore persona"),
        ({"messages": PERU, "thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "twice"),
        ({"messages": PERU, "labels": [-100, 5]}, "`labels` fits no tokens"),
        ([{"role": "system", "content": "A.", "tools": [{"name": "f"}]}, *PERU], "drops that text"),
        ({"messages": str(PERU)}, "not valid JSON"),
        ({"messages": [{"role": "system", "content": "A."}, *PERU], "system": "B."}, "--ignore system"),
        ({"prompt": "A", "completion": "B", "completion_mask": [0, 1]}, "fits no tokens"),
        (turns([{"type": "image"}], "A cat."), "1 places for images, and the row has 0"),
    ],
)
def test_what_cannot_be_read_rightly(row, message):
    with pytest.raises(K3Error, match=f"row 1: .*{message}"):
        read([row])


def test_a_mask_beside_messages():
    with pytest.raises(K3Error, match="line 1: `loss_mask` fits no tokens"):
        read(CORPORA / "mask_beside_messages.jsonl")
    assert scored(CORPORA / "mask_beside_messages.jsonl", ignore=["loss_mask"])[0].count("Lima") == 2


@pytest.mark.parametrize(
    ("row", "messages", "form"),
    [
        ({"messages": PERU}, PERU, {"thinking": False}),
        ({"messages": THOUGHT}, THOUGHT, {}),
        ({"instruction": "", "input": PERU[0]["content"], "output": "Lima."}, PERU, {"thinking": False}),
        ({"messages": PERU, "thinking": "TRUE"}, PERU, {}),
        ({"messages": THOUGHT, "thinking": 0}, PERU, {"thinking": False}),
        ({"messages": PERU, "thinking": "It is Lima."}, THOUGHT, {}),
        ({"messages": PERU, "thinking_effort": "low"}, PERU, {"thinking_effort": "low"}),
        ({"messages": PERU, "chat_template_kwargs": {"enable_thinking": True, "xml_tools": []}}, PERU, {}),
        ({"messages": THOUGHT, "chat_template_kwargs": '{"thinking": false}'}, PERU, {"thinking": False}),
        ({"messages": PERU, "chat_template_kwargs": {"reasoning_effort": "medium"}}, PERU, {"thinking_effort": "high"}),
        (turns(PERU[0]["content"], "<think>\n\n</think>\n\nLima."), PERU, {"thinking": False}),
        (turns(PERU[0]["content"], "It is Lima.\n</think>\n\nLima."), THOUGHT, {}),
        ({"instruction": PERU[0]["content"], "output": "◁think▷It is Lima.◁/think▷Lima."}, THOUGHT, {}),
    ],
)
def test_thinking_is_on_only_with_reasoning_or_when_the_row_says_so(row, messages, form):
    assert ids(row) == rendered(messages, **form)


def test_false_in_a_csv():
    found = read(CORPORA / "thinking_false.csv")
    assert found[0].ids.tolist() == rendered(turns(PERU[0]["content"], "The capital of Peru is Lima."), thinking=False)
    assert tokens(CORPORA / "thinking_false.csv") == tokens(CORPORA / "thinking_false.csv", ignore="thinking")


def test_a_preferred_answer_has_its_prompt():
    assert tokens(CORPORA / "preference.jsonl", column="chosen") == tokens(
        [turns(PERU[0]["content"], "The capital of Peru is Lima.")]
    )
    question = PERU[0]["content"]
    for row in (
        {"prompt": question, "chosen": PERU},
        {"prompt": PERU[:1], "chosen": PERU},
        {"prompt": question, "chosen": json.dumps(PERU[1:])},
        {"question": question, "chosen": "Lima."},
        {"instruction": question, "input": "", "chosen": "Lima."},
        {"conversations": PERU[:1], "chosen": {"from": "gpt", "value": "Lima."}},
    ):
        assert tokens([row], column="chosen") == tokens([PERU]), row
    for chosen in (" is blue.", "The sky is blue."):
        assert texts([{"prompt": "The sky", "chosen": chosen}], column="chosen") == ["The sky is blue."]


def test_two_columns_are_paired():
    path = CORPORA / "question_answer.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert scored(path, prompt_column="Question", column="answer") == [row["answer"] for row in rows]
    assert texts(path, prompt_column="question", column="answer") == ["".join(row.values()) for row in rows]
    assert tokens([{"a": [1, 2], "b": [3]}], prompt_column="a", column="b") == [([1, 2, 3], [-1, -1, 3])]
    row = {"q": "More?", "a": "No.", "history": [["Hello?", "Yes."]]}
    assert scored([row], prompt_column="q", column="a") == [f"No.{ENDING}"]
    with pytest.raises(K3Error, match="no column 'ask'"):
        read(path, prompt_column="ask", column="answer")


@pytest.mark.parametrize("score", ["assistant", "all"])
def test_a_conversation_is_never_cut_and_no_domain_vanishes(score):
    path = CORPORA / "long_chats.jsonl"
    whole = [rendered(json.loads(line)["messages"], thinking=False) for line in path.read_text().splitlines()]
    assert [d.ids.tolist() for d in read(path, 256, score=score)] == whole and max(map(len, whole)) > 256
    for most in (10, 1000):
        drawn = read(path, max_tokens=most, score=score)
        assert all(document.ids.tolist() in whole for document in drawn)
        assert Counter(document.domain for document in drawn).keys() == {"long", "a", "b", "c"}
    assert 900 < sum(len(document.ids) for document in drawn) <= 1000


def test_nor_is_a_completion_or_a_masked_row():
    rows = [{"prompt": "It was " * 20, "completion": "late."}, {"ids": [5] * 30, "labels": [-100] * 25 + [5] * 5}]
    assert tokens(rows, seq_len=8) == tokens(rows)
    assert len(read([{"ids": [5] * 30, "labels": [5] * 30}], seq_len=10)) == 3
    beside = [{"messages": turns("Why? " * 200, "So."), "domain": "chat"}, {"text": "It was. " * 200}]
    assert [len(document.ids) for document in read(beside, max_tokens=100)][1] == 50
    with pytest.raises(K3Error, match="not cut away from its question"):
        read([{"ids": [5] * (count := MODEL.config.max_positions + 1), "loss_mask": [0, 0] + [1] * (count - 2)}])


def test_all_of_a_files_questions_are_put_in_one_way():
    pair, options = {"question": "Why?", "response": "So."}, {"prompt_column": "question", "column": "response"}
    rows = [pair | {"system_prompt": "Be brief."}, pair | {"system_prompt": ""}]
    assert scored(rows, **options) == [f"So.{ENDING}"] * 2
    with pytest.raises(K3Error, match="row 2: its question and answer make one text, and those of earlier rows"):
        read([rows[0], pair], **options)


@pytest.mark.parametrize("answer", [json.dumps(PERU), '[{"role": "CEO"}]', '[{"from": "Paris", "to": "Rome"}]'])
def test_an_answer_that_is_json_stays_text(answer):
    assert scored([{"instruction": "Write JSON.", "output": answer}]) == [answer + ENDING]
    assert scored([{"q": "Write JSON.\n", "a": answer}], prompt_column="q", column="a") == [answer]


def test_no_part_of_a_prompt_is_lost_beside_a_whole_conversation():
    system = {"role": "system", "content": "Be brief."}
    assert tokens([{"prompt": [system, PERU[0]], "chosen": PERU}], column="chosen") == tokens([[system, *PERU]])
    assert tokens([{"prompt": PERU[:1], "chosen": [system, *PERU]}], column="chosen") == tokens([[system, *PERU]])
    with pytest.raises(K3Error, match="a question of its own"):
        read([{"prompt": "Another?", "chosen": PERU}], column="chosen")
