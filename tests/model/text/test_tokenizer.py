import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import add_tokenizer

from kimi_k3 import K3Error
from kimi_k3.offload import load_tokenizer


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return load_tokenizer(add_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def test_the_release_vectors(reference):
    tokenizer = load_tokenizer(reference / "release")
    vectors = json.loads((reference / "chat_vectors.json").read_text())
    assert tokenizer.encode("The capital of France is") == [1008, 10484, 318, 15383, 387]
    assert (tokenizer.size, tokenizer.control["<|end_of_msg|>"]) == (163_840, 163_586)
    for case in vectors["texts"]:
        assert tokenizer.encode(case["text"]) == case["ordinary_ids"]
        assert tokenizer.encode(case["text"], special=True) == case["special_ids"]
    for case in vectors["long_texts"]:
        ids = tokenizer.encode(case["unit"] * case["repeat"] + case["tail"])
        assert hashlib.sha256(",".join(map(str, ids)).encode()).hexdigest() == case["sha256"]


def test_control_ids_come_from_the_files_and_only_on_request(small):
    assert small.encode("hello<|end_of_msg|><|reserved_token_260|>", special=True) == [256, 257, 111, 282, 260]
    assert max(small.encode("<|end_of_msg|>")) < 258


@given(text=st.text())
def test_streaming_gives_the_text_back(small, text):
    decoder = small.stream_decoder()
    assert "".join(decoder([token], False) for token in small.encode(text)) + decoder([], True) == text


def test_an_id_past_the_tokenizer_is_a_replacement_character(small):
    assert small.decode([65, 5000]) == "A\ufffd"


def test_files_saved_on_windows(tmp_path):
    for path in add_tokenizer(tmp_path).iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert load_tokenizer(tmp_path).encode("hello") == [256, 257, 111]


@pytest.mark.parametrize(("contents", "message"), [("not base64!", "not a list"), ("QQ== 0\n", "incomplete")])
def test_a_damaged_rank_file(tmp_path, contents, message):
    (add_tokenizer(tmp_path) / "tiktoken.model").write_text(contents)
    with pytest.raises(K3Error, match=message):
        load_tokenizer(tmp_path)
