"""Every parser of ours gives the right result for sound input. Damaged input gives a sound result, or a refusal that
names its cause, with no large allocation.

`pytest tests/test_fuzz.py --hypothesis-profile long` runs each for minutes, on fresh examples.
"""

import contextlib
import copy
import io
import json
import re
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from tiny import K3, add_tokenizer, quiet, shard

from kimi_k3 import K3Error, TopK
from kimi_k3.experiments.corpus.reading import read_corpus
from kimi_k3.experiments.routes.traces import open_trace
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.shards import DTYPES, read_header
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
def sound_or_refused(cause):
    """A refusal must match the pattern `cause`. The block asserts what a sound result is."""
    tracemalloc.start()
    try:
        yield
    except K3Error as error:
        assert re.search(cause, str(error)), f"the refusal does not match {cause!r}"
        assert len(str(error)) < 1000
    finally:
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes < 300e6


def naming(path, then=""):
    return f"^{re.escape(str(path))}{then}"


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


tensors = st.dictionaries(
    st.text(max_size=5),
    arrays(st.sampled_from(["u1", "<i4", "<f2", "<f4", "?"]), array_shapes(min_dims=0, min_side=0)),
    max_size=4,
)


def described(array):
    return array.dtype, array.shape, array.tobytes()


@fuzzed
@given(tensors)
def test_a_shard_gives_the_tensors_that_safetensors_wrote(place, written):
    (path := place / "fuzzed").write_bytes(safetensors.numpy.save(written))
    contents = path.read_bytes()
    found = {
        name: (tensor.dtype, tensor.shape, contents[tensor.offset : tensor.offset + tensor.nbytes])
        for name, tensor in read_header(File(path)).items()
    }
    assert found == {name: described(array) for name, array in written.items()}


@fuzzed
@given(st.data())
def test_damaged_shard_headers(place, data):
    whole = shard(K3, 0).read_bytes()
    length = int.from_bytes(whole[:8], "little")
    header = damaged(data, json.loads(whole[8 : 8 + length]))
    contents = spliced(data, len(header).to_bytes(8, "little")) + header + whole[8 + length :]
    (path := place / "fuzzed").write_bytes(contents)
    with sound_or_refused(naming(path, r" (has a corrupt header \(.+\)|is truncated)") + "|a type that is not read"):
        found = read_header(File(path))
        data_start = 8 + int.from_bytes(contents[:8], "little")
        entries = json.loads(contents[8:data_start])
        assert found.keys() == entries.keys() - {"__metadata__"}
        for name, tensor in found.items():
            begin = tensor.offset - data_start
            assert (tensor.dtype, tensor.shape) == (DTYPES[entries[name]["dtype"]], tuple(entries[name]["shape"]))
            assert [begin, begin + tensor.nbytes] == entries[name]["data_offsets"]
            assert data_start <= tensor.offset <= len(contents) - tensor.nbytes


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    return shutil.copytree(K3, tmp_path_factory.mktemp("configs") / "model")


@contextlib.contextmanager
def replaced(path, contents):
    path.write_bytes(contents)
    try:
        yield
    finally:
        shutil.copy(K3 / path.name, path)


def respelled(data, original):
    """The same JSON with its keys in another order, among others that mean nothing."""
    if not isinstance(original, dict):
        return original
    items = [(key, respelled(data, value)) for key, value in original.items()]
    return dict(data.draw(st.permutations([*items, ("unheard_of", data.draw(values))])))


config_names = st.sampled_from(["config.json", "config.json", "preprocessor_config.json"])


@fuzzed
@given(st.data(), config_names)
def test_a_config_means_the_same_however_it_is_spelled(configs, checkpoint, data, name):
    with replaced(configs / name, json.dumps(respelled(data, json.loads((K3 / name).read_text()))).encode()):
        opened = open_checkpoint(configs)
        assert (opened.config, opened.vision) == (checkpoint.config, checkpoint.vision)


@fuzzed
@given(st.data(), config_names)
def test_damaged_configs(configs, data, name):
    contents = damaged(data, json.loads((K3 / name).read_text()))
    causes = rf"\b{name}\b|Kimi K3\.1|no vision tower|\b(language_model|vision_tower|mm_projector)\.\w+"
    with replaced(configs / name, contents), sound_or_refused(causes):
        opened = open_checkpoint(configs)
        (index := WeightIndex(opened.config, opened.tensors)).check()
        index.tower(opened.vision)
        open_image(K3 / "image.png").patches(opened.vision)
        text = json.loads((configs / "config.json").read_bytes())["text_config"]
        assert (opened.config.layers, opened.config.width) == (text["num_hidden_layers"], text["hidden_size"])
        assert opened.config.moe.top_k == text["num_experts_per_token"]


rows = st.fixed_dictionaries({"ids": st.lists(st.integers(0, 255), min_size=2, max_size=8), "domain": st.just("a")})
rows |= st.fixed_dictionaries({"text": st.text("abcé", min_size=2, max_size=4), "domain": st.just("b")})


@fuzzed
@given(st.lists(rows, min_size=1, max_size=4), st.sampled_from(["jsonl", "parquet"]))
def test_a_corpus_gives_a_document_for_each_row(place, checkpoint, written, suffix):
    path = place / f"corpus.{suffix}"
    if suffix == "jsonl":
        path.write_text("\n".join(map(json.dumps, written)))
    else:
        pq.write_table(pa.table({key: [row.get(key) for row in written] for key in ("text", "ids", "domain")}), path)
    found = [(document.ids.tolist(), document.domain) for document in read_corpus(path, checkpoint, 8, None)]
    assert found == [(row.get("ids") or list(row["text"].encode()), row["domain"]) for row in written]


ROWS = [{"text": "hello there", "domain": "a"}, {"ids": [1, 2, 3]}, {"text": "see", "image": ["image.png"]}]


@fuzzed
@given(st.data())
def test_damaged_corpora(place, checkpoint, data):
    if data.draw(st.booleans()):
        (path := place / "corpus.jsonl").write_bytes(
            b"\n".join(damaged(data, row) if data.draw(st.booleans()) else json.dumps(row).encode() for row in ROWS)
        )
    else:
        pq.write_table(
            pa.table({"text": ["hello", None], "ids": [None, [1, 2]], "domain": ["a", "b"]}), sink := io.BytesIO()
        )
        (path := place / "corpus.parquet").write_bytes(spliced(data, sink.getvalue()))
    with sound_or_refused(re.escape(path.name)):
        documents = read_corpus(path, checkpoint, 8, None)
        assert documents
        for document in documents:
            assert 0 < len(document.ids) <= 8 or document.whole
            assert 0 <= document.ids.min() <= document.ids.max() < checkpoint.config.vocabulary
            assert path.name in document.source


@pytest.fixture(scope="module")
def trace(place):
    quiet().generate([1, 2], max_tokens=1, trace=place / "trace.parquet")
    return pq.read_table(place / "trace.parquet")


def routes_in(path):
    opened = open_trace(path)
    return {layer: [ids for batch in opened.batches(layer) for ids in batch.ids.tolist()] for layer in opened.layers}


@fuzzed
@given(st.integers(1, 20), st.sampled_from(["none", "zstd", "snappy"]))
def test_a_trace_gives_its_routes_however_it_is_stored(place, trace, group_rows, compression):
    pq.write_table(trace, path := place / "fuzzed", row_group_size=group_rows, compression=compression)
    routes = {}
    for row in trace.to_pylist():
        routes.setdefault(row["layer"], []).append(row["ids"])
    assert routes_in(path) == routes


@fuzzed
@given(arrays(np.int32, st.tuples(st.integers(1, 3), st.integers(1, 3), st.just(16)), elements=st.integers(0, 895)))
def test_pairs_give_their_routes(place, routes):
    """`routes` is [layer, position, expert]."""
    pairs = [(layer, expert) for layer, experts in enumerate(routes) for expert in experts.flat]
    np.array(pairs, "<i4").tofile(path := place / "fuzzed")
    assert routes_in(path) == dict(enumerate(routes.tolist()))


@fuzzed
@given(st.data())
def test_damaged_traces(place, trace, data):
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
    with sound_or_refused(naming(path, r"( is not a routing trace|, layer -?\d+| is damaged| could not be read): .")):
        opened = open_trace(path)
        for batch in (batch for layer in opened.layers for batch in opened.batches(layer)):
            assert 0 <= batch.ids.min() <= batch.ids.max() < opened.experts
            assert batch.ids.shape == (len(batch.position), opened.top_k)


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


messages = st.fixed_dictionaries({"role": st.sampled_from(["system", "user"]), "content": st.text(min_size=1)})


@fuzzed
@given(st.lists(messages, min_size=1, max_size=3))
def test_a_conversations_tokens_spell_its_messages_in_order(place, checkpoint, written):
    (path := place / "fuzzed").write_text(json.dumps({"messages": written}))
    text = checkpoint.tokenizer.decode(conversation_ids(checkpoint.tokenizer, path))
    turns = [f'<|open|>message role="{turn["role"]}"<|sep|>{turn["content"]}<|close|>message' for turn in written]
    assert re.search(".*".join(map(re.escape, turns)), text, re.DOTALL)


@fuzzed
@given(st.data())
def test_damaged_conversations(place, checkpoint, data):
    (path := place / "fuzzed").write_bytes(damaged(data, CONVERSATION))
    causes = r": (Not valid JSON|.*([Mm]essage|[Tt]ool|response_format|This field is not supported))"
    with sound_or_refused(naming(path, causes)):
        text = checkpoint.tokenizer.decode(conversation_ids(checkpoint.tokenizer, path))
        for message in json.loads(path.read_bytes())["messages"]:
            assert f'role="{message["role"]}"' in text


UNITS = {"": 1, "B": 1, "k": 10**3, "MB": 10**6, "gb": 10**9, "TB": 10**12, "KiB": 2**10, "Mi": 2**20, "GiB": 2**30}


@fuzzed
@given(st.integers(0, 10**9), st.sampled_from(["", " "]), st.sampled_from(list(UNITS)))
def test_a_size_is_its_number_times_its_unit(hundredths, space, unit):
    whole, fraction = divmod(hundredths, 100)
    assert parse_size(f"{whole}{space}{unit}") == whole * UNITS[unit]
    assert parse_size(f"{whole}.{fraction:02}{space}{unit}") == hundredths * UNITS[unit] // 100


@fuzzed
@given(st.text() | st.text("0123456789.,-+e kKmMgGtTiIbB_²٣"))
def test_any_text_as_a_size(text):
    with sound_or_refused(r" is not a size\. Write"):
        size_bytes = parse_size(text)
        assert size_bytes >= int(float(re.match(r"\s*([\d.]+)", text)[1]) * 0.999)


pairs = st.tuples(st.integers(0, 99), st.integers(0, 999))


@fuzzed
@given(st.data(), st.integers(1, 99), st.floats(0.01, 1), st.lists(pairs, min_size=1, max_size=3, unique=True))
def test_a_policy_has_its_terms_in_any_order(data, k, share, masked):
    assert parse_policy(f"k={k}") == TopK(k)
    mask = "+".join(f"{layer}:{expert}" for layer, expert in masked)
    terms = data.draw(st.permutations([f"k={k}", f" share = {share}", f"mask={mask}", "renormalize=off"]))
    policy = parse_policy(",".join(terms))
    assert (policy.k, policy.share, set(policy.masked), policy.renormalize) == (k, share, set(masked), False)


terms = st.tuples(
    st.sampled_from(["k", "k@1-2", "share", "mask", "keep", "random", "renormalize", "kk"]),
    st.text("@=,-:+0129.on\0~", max_size=4),
).map("=".join)


@fuzzed
@given(st.text() | st.text("k@=,-:+0129.maskshrendom\0~") | st.lists(terms, min_size=1, max_size=2).map(",".join))
def test_any_text_as_a_policy(text):
    with sound_or_refused(r"is not a term of an arm|sets .* twice|^The mask .* could not be read|is not a path"):
        policy = parse_policy(text)
        keys = {re.match(r"\s*([a-z]*)", term.lower())[1] for term in text.split(",")}
        assert keys <= {"k", "share", "mask", "keep", "random", "renormalize"}
        assert policy == parse_policy(",".join(f" {term} " for term in text.split(",")))
