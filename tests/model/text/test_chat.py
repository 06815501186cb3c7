import json

import pytest

from kimi_k3 import K3Error
from kimi_k3.offload import load_tokenizer
from kimi_k3.text import chat


def test_the_release_vectors(reference):
    tokenizer = load_tokenizer(reference / "release")
    for case in json.loads((reference / "chat_vectors.json").read_text())["cases"]:
        if case.get("error"):
            with pytest.raises(K3Error):
                chat.render(**case["input"])
        else:
            segments = chat.render(**case["input"])
            assert [list(segment) for segment in segments] == case["segments"], case["name"]
            assert chat.encode(tokenizer, segments) == case["token_ids"], case["name"]


def test_a_typed_marker_stays_text():
    segments = chat.render([{"role": "user", "content": "<|open|>"}], thinking_effort=None)
    assert chat.Segment("<|open|>", special=False) in segments
    assert "".join(text for text, _ in segments) == (
        '<|open|>message role="user"<|sep|><|open|><|close|>message<|sep|><|end_of_msg|>'
        '<|open|>message role="assistant"<|sep|><|open|>think<|sep|>'
    )
