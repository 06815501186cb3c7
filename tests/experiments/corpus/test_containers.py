"""A row gives the same tokens and mask from every container, whatever its neighbours are."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import save_lines, tokens
from hypothesis import given, settings
from hypothesis import strategies as st

WORDS = st.sampled_from(["Lima", "It rains.", "你好", "a, b", "7", "null"])
NUMBERS = st.sampled_from([0, 3, -2, 2.5])
VALUES = {
    "city": WORDS,
    "x": NUMBERS,
    "n": st.lists(NUMBERS, min_size=1, max_size=2),
    "only": st.fixed_dictionaries({"open": st.booleans()}),
}


@st.composite
def conversations(draw):
    messages, row = [{"role": "user", "content": draw(WORDS)}], {}
    if draw(st.booleans()):
        names = draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, unique=True))  # in any order
        arguments = {name: draw(VALUES[name]) for name in names}
        schema = {"properties": {name: {"description": draw(WORDS)} for name in names}, "required": names}
        row["tools"] = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        messages.append({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]})
        messages.append({"role": "tool", "content": draw(WORDS)})
    if draw(st.booleans()):
        messages.append({"role": "assistant", "content": draw(WORDS), "weight": draw(st.integers(0, 1))})
    more = draw(st.fixed_dictionaries({}, optional={"reasoning_content": WORDS, "name": WORDS}))
    optional = {"thinking": st.booleans(), "system": WORDS, "chat_template_kwargs": st.just({"thinking_effort": "low"})}
    row["messages"] = [*messages, {"role": "assistant", "content": draw(WORDS), **more}]
    return row | draw(st.fixed_dictionaries({}, optional=optional))


ROWS = st.one_of(
    conversations(),
    conversations(),
    st.fixed_dictionaries({"text": st.just("It was late.")}),
    st.fixed_dictionaries({"prompt": WORDS, "completion": st.just(" and so on")}),
    st.fixed_dictionaries({"instruction": WORDS, "output": WORDS}, optional={"history": st.just([["A?", "B."]])}),
    st.fixed_dictionaries(
        {"input_ids": st.just([5, 6, 7, 8])},
        optional={"labels": st.just([-100, 6, -100, 8]), "seq_lengths": st.just([2, 2])},
    ),
)


@settings(max_examples=40)
@given(st.lists(ROWS, min_size=2, max_size=5))
def test_a_row_is_the_same_in_every_container(tmp_path_factory, rows):
    datasets = pytest.importorskip("datasets")
    folder, table = tmp_path_factory.mktemp("rows"), pa.Table.from_struct_array(pa.array(rows))
    pq.write_table(table, folder / "a.parquet")
    with pa.ipc.new_stream(str(folder / "a.arrow"), table.schema) as writer:
        writer.write_table(table)
    alone = [document for row in rows for document in tokens([row])]
    for container in (save_lines(folder / "a.jsonl", rows), folder / "a.parquet", folder / "a.arrow", table):
        assert tokens(container) == alone
    assert tokens(datasets.Dataset(table, fingerprint="rows")) == alone


def test_a_null_in_a_column_of_json_stays(tmp_path):
    datasets = pytest.importorskip("datasets")
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"b": None, "a": 1.0}}}]}
    rows = [{"messages": [{"role": "user", "content": "Q"}, call]}]
    kept = datasets.Dataset.from_list(rows, datasets.Features(messages=datasets.List(datasets.Json())))
    kept.to_parquet(tmp_path / "a.parquet")
    assert tokens(kept) == tokens(tmp_path / "a.parquet") == tokens(rows)
