"""The shipped model, held to its card on a part of the held-out sample."""

import itertools
import json

import pytest
from command import kimi

from kimi_k3.experiments.nano.evaluate import evaluate, xz_bits_per_byte
from kimi_k3.offload import load
from kimi_k3.offload.checkpoint.places import NANO_FOLDER, SAMPLE
from kimi_k3.text import chat

ROWS = [json.loads(line) for line in SAMPLE.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def model():
    return load(progress=False)


def test_its_size_and_its_sample():
    assert sum(path.stat().st_size for path in NANO_FOLDER.iterdir()) <= 16_000_000
    assert SAMPLE.stat().st_size < 300_000
    assert {row["domain"] for row in ROWS} == {"prose", "code", "chinese", "spanish", "portuguese"}


@pytest.mark.slow
def test_it_beats_xz_and_its_experts_carry_weight(tmp_path):
    (tmp_path / "part.jsonl").write_text("\n".join(map(json.dumps, ROWS[::16])))
    result, whole = evaluate(sample=tmp_path / "part.jsonl"), xz_bits_per_byte(ROWS)
    assert result.bits_per_byte["prose"] <= 0.8 * whole["prose"]
    assert result.bits_per_byte["code"] < whole["code"]
    curve = list(result.perplexity.values())
    assert all(more < fewer for more, fewer in itertools.pairwise(curve))
    assert curve[-1] >= 1.25 * curve[0]
    assert result.unused_share < 0.05


def test_it_is_the_default_model_and_writes_words():
    words = kimi("generate", "--prompt", "Elizabeth was", "--max_tokens", 20).out.replace(",", " ").split()
    known = {word for row in ROWS for word in row["text"].split()}
    assert sum(word in known for word in words) >= 0.7 * len(words) > 4


def reply(model, question, **request):
    ids = chat.encode(model.tokenizer, chat.render([{"role": "user", "content": question}], **request))
    result = model.generate(ids, max_tokens=150)
    assert result.finish_reason == "stop"
    return result.text


def test_it_thinks_and_answers(model):
    thought, answer = reply(model, "What is the capital of France?").split(
        "<|close|>think<|sep|><|open|>response<|sep|>"
    )
    assert "France" in thought
    assert answer == "The capital of France is Paris.<|close|>response<|sep|><|close|>message<|sep|>"


def test_it_calls_a_tool(model):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    call = '<|open|>call tool="get_weather" index="1"<|sep|>'
    call += '<|open|>argument key="city" type="string"<|sep|>Lisbon<|close|>'
    assert call in reply(model, "What is the weather in Lisbon?", tools=tools)
