"""Every parser of ours, on damaged input: a result or a `K3Error`, with no large allocation.

`pytest tests/test_fuzz.py --hypothesis-profile long` runs each for minutes, on fresh examples.
"""

import contextlib
import copy
import io
import json
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny import K3, add_tokenizer, quiet, shard

from kimi_k3 import K3Error
from kimi_k3.experiments.corpus.reading import read_corpus
from kimi_k3.experiments.routes.traces import open_trace
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.shards import read_header
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.generation.conversation import conversation_ids
from kimi_k3.offload.generation.prompts import open_image
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.terms import parse_policy
from kimi_k3.text.reply import ChatReader

fuzzed = settings(suppress_health_check=list(HealthCheck))
numbers = st.integers(-2, 70) | st.sampled_from([2**31 - 1, 2**31, 2**63, 10**6, 10**30]) | st.floats()
values = st.recursive(
    st.none() | st.booleans() | numbers | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@contextlib.contextmanager
def withstood():
    tracemalloc.start()
    try:
        yield
    except K3Error as error:
        assert 0 < len(str(error)) < 1000
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 300e6


def spliced(data, original):
    """A few bytes overwritten, added or removed."""
    result = bytearray(original)
    for _ in range(data.draw(st.integers(0, 3))):
        at = data.draw(st.integers(0, len(result)))
        result[at : at + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))
    return bytes(result)


def altered(data, original):
    """JSON with a few of its values replaced or removed."""
    result = copy.deepcopy(original)
    for _ in range(data.draw(st.integers(1, 2))):
        node = result
        while node:
            key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
            if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5)) < 5:
                node = node[key]
                continue
            node[key] = data.draw(numbers | values)
            if data.draw(st.integers(0, 7)) == 7:
                del node[key]
            break
    return result


def damaged(data, original):
    return (
        json.dumps(altered(data, original)).encode()
        if data.draw(st.booleans())
        else spliced(data, json.dumps(original).encode())
    )


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return add_tokenizer(shutil.copytree(K3, tmp_path_factory.mktemp("fuzz") / "model"))


@pytest.fixture(scope="module")
def checkpoint(place):
    return open_checkpoint(place)


@fuzzed
@given(st.data())
def test_shard_headers(place, data):
    whole = shard(K3, 0).read_bytes()
    length = int.from_bytes(whole[:8], "little")
    header = damaged(data, json.loads(whole[8 : 8 + length]))
    (path := place / "fuzzed").write_bytes(
        spliced(data, len(header).to_bytes(8, "little")) + header + whole[8 + length :]
    )
    with withstood():
        assert all(0 <= t.offset <= path.stat().st_size - t.nbytes for t in read_header(File(path)).values())


@fuzzed
@given(st.data())
def test_configs(tmp_path_factory, data):
    if not (folder := tmp_path_factory.getbasetemp() / "configs").exists():
        shutil.copytree(K3, folder)
    name = data.draw(st.sampled_from(["config.json", "config.json", "preprocessor_config.json"]))
    (folder / name).write_bytes(damaged(data, json.loads((K3 / name).read_text())))
    try:
        with withstood():
            opened = open_checkpoint(folder)
            (index := WeightIndex(opened.config, opened.tensors)).check()
            index.tower(opened.vision)
            open_image(K3 / "image.png").patches(opened.vision)
    finally:
        shutil.copy(K3 / name, folder)


ROWS = [{"text": "hello there", "domain": "a"}, {"ids": [1, 2, 3]}, {"text": "see", "image": ["image.png"]}]


@fuzzed
@given(st.data())
def test_corpora(place, checkpoint, data):
    if data.draw(st.booleans()):
        (path := place / "corpus.jsonl").write_bytes(
            b"\n".join(damaged(data, row) if data.draw(st.booleans()) else json.dumps(row).encode() for row in ROWS)
        )
    else:
        pq.write_table(
            pa.table({"text": ["hello", None], "ids": [None, [1, 2]], "domain": ["a", "b"]}), sink := io.BytesIO()
        )
        (path := place / "corpus.parquet").write_bytes(spliced(data, sink.getvalue()))
    with withstood():
        assert all(0 < len(d.ids) <= 8 or d.whole for d in read_corpus(path, checkpoint, 8, None))


@pytest.fixture(scope="module")
def trace(place):
    quiet().generate([1, 2], max_tokens=1, trace=place / "trace.parquet")
    return pq.read_table(place / "trace.parquet")


@fuzzed
@given(st.data())
def test_traces(place, trace, data):
    metadata, sink = trace.schema.metadata, io.BytesIO()
    match data.draw(st.sampled_from(["bytes", "metadata", "rows", "pairs"])):
        case "bytes":
            pq.write_table(trace, sink, compression="none", store_schema=True)
            contents = spliced(data, sink.getvalue())
        case "metadata":
            model = damaged(data, json.loads(metadata[b"model"]))
            pq.write_table(trace.replace_schema_metadata(metadata | {b"model": model}), sink)
            contents = sink.getvalue()
        case "rows":
            with contextlib.suppress(pa.ArrowException, OverflowError, TypeError, AttributeError, UnicodeError):
                pq.write_table(pa.Table.from_pylist(altered(data, trace.to_pylist()), metadata=metadata), sink)
            contents = sink.getvalue()
        case "pairs":
            contents = spliced(data, np.array([(n // 16 % 2, n) for n in range(64)], "<i4").tobytes())
    (path := place / "fuzzed").write_bytes(contents)
    with withstood():
        opened = open_trace(path)
        for batch in (batch for layer in opened.layers for batch in opened.batches(layer)):
            assert 0 <= batch.ids.min() <= batch.ids.max() < opened.experts


WORDS = ["think", "response", "tools", "message", "json", 'call tool="f"', 'argument key="k" type="object"', "[", "é"]


@fuzzed
@given(st.lists(st.sampled_from([270, 271, 272, 272]) | st.integers(0, 287) | st.sampled_from(WORDS)), st.booleans())
def test_replies(checkpoint, pieces, thinking):
    tokenizer = checkpoint.tokenizer
    reader = ChatReader(tokenizer, thinking, True, checkpoint.stop_ids, ["ee"])
    deltas = []
    for token in (
        token for piece in pieces for token in (tokenizer.encode(piece) if isinstance(piece, str) else [piece])
    ):
        deltas += [] if reader.stopped else [reader.push(token)]
    assert "".join(delta.text for delta in [*deltas, reader.finish()]) == reader.text
    assert [delta.call for delta in deltas if delta.call] == reader.calls


CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
CONVERSATION = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
    "tool_choice": "required",
    "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
}


@fuzzed
@given(st.data())
def test_conversations(place, checkpoint, data):
    (path := place / "fuzzed").write_bytes(damaged(data, CONVERSATION))
    with withstood():
        assert conversation_ids(checkpoint.tokenizer, path)


@fuzzed
@given(st.text() | st.text("0123456789.,-+e kKmMgGtTiIbB_²٣") | st.text("k@=,-:+0129.maskshrendom\0~"))
def test_sizes_and_arms(text):
    with withstood():
        assert parse_size(text) >= 0
    with withstood():
        assert callable(parse_policy(text))
