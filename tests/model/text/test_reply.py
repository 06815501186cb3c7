import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimi_k3.offload import load_tokenizer
from kimi_k3.text import chat
from kimi_k3.text.reply import ChatReader, TextReader

TOKENIZER = load_tokenizer()
END = TOKENIZER.control[chat.END_OF_MESSAGE]
texts = st.lists(st.sampled_from(["a", "b", " ", "\n", "é", "你", "🙂", '"', "&amp;", "<|close|>", "<|sep|>"])).map(
    "".join
)
values = st.recursive(st.none() | st.booleans() | st.integers() | texts, st.lists, max_leaves=4)
calls = st.lists(st.tuples(texts.filter(bool), st.dictionaries(texts, values, max_size=3)), max_size=2)


def written(message, thinking=True):
    """What the model would write after the generation prompt."""
    form = {"thinking": thinking, "thinking_effort": None}
    whole = chat.encode(TOKENIZER, chat.render([{"role": "assistant", **message}], add_generation_prompt=False, **form))
    return whole[len(chat.encode(TOKENIZER, chat.render([], **form))) :]


def read(reader, ids):
    deltas = [reader.push(token) for token in ids if not reader.stopped] + [reader.finish()]
    assert "".join(delta.text for delta in deltas) == reader.text
    assert "".join(delta.reasoning for delta in deltas) == reader.reasoning
    assert [delta.call for delta in deltas if delta.call] == reader.calls
    return reader


@given(texts.filter(str.strip), texts, calls, st.booleans(), st.data())
def test_what_is_rendered_is_read_back_and_may_be_cut_anywhere(reasoning, text, calls, thinking, data):
    listed = [{"name": name, "arguments": arguments} for name, arguments in calls]
    ids = written({"reasoning_content": reasoning, "content": text, "tool_calls": listed}, thinking)
    whole = read(ChatReader(TOKENIZER, thinking, True, [END]), ids)
    assert (whole.reasoning, whole.text) == (reasoning * thinking, text)
    assert [(call.name, json.loads(call.arguments)) for call in whole.calls] == calls
    cut = read(ChatReader(TOKENIZER, thinking, True, [END]), ids[: data.draw(st.integers(0, len(ids)))])
    assert text.startswith(cut.text.rstrip("\ufffd")) and cut.calls == whole.calls[: len(cut.calls)]


@given(st.lists(st.sampled_from([*range(4082, 4086), *TOKENIZER.encode('call tool="f" think argument json'), 200])))
def test_any_tokens_can_be_read(ids):
    for call in read(ChatReader(TOKENIZER, True, True, [END], ["k"]), ids).calls:
        assert call.name


@given(texts, st.lists(texts.filter(bool), max_size=2))
def test_a_stop_string_ends_the_text_even_across_split_characters(text, stops):
    reader = read(TextReader(TOKENIZER, stops=stops), list(text.encode()))
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert (reader.text, reader.stopped) == (text[: min(ends)[1]] if ends else text, bool(ends))


def test_a_stop_string_leaves_the_thinking_alone():
    reader = read(ChatReader(TOKENIZER, True, False, [END], ["."]), written({"reasoning": "A. B.", "content": "C. D"}))
    assert (reader.reasoning, reader.text, reader.stopped) == ("A. B.", "C", True)


def test_arguments_that_are_not_json_stay_as_they_are():
    ids = written({"tool_calls": [{"name": "f", "arguments": "{oops"}]})
    assert read(ChatReader(TOKENIZER, True, True, [END]), ids).calls[0].arguments == "{oops"


@pytest.mark.parametrize("tool_calls", [[], [{"name": "f", "arguments": {"a": 1}}]])
def test_the_expected_tags_are_those_that_come(tool_calls):
    ids = written({"reasoning": "Hm", "content": "Yes", "tool_calls": tool_calls})
    reader, foreseen = ChatReader(TOKENIZER, True, bool(tool_calls), [END]), 0
    for place, token in enumerate(ids, 1):
        reader.push(token)
        assert ids[place:][: len(reader.expected())] == reader.expected()
        foreseen += bool(reader.expected())
    assert foreseen >= 11
