"""Any argument of a public function may be given a wrong kind of value, and the error names it."""

import inspect
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pytest
from tiny import K3, quiet

from kimi_k3 import K3Error
from kimi_k3.arguments import checked
from kimi_k3.experiments import ablate, routing, verify, warm
from kimi_k3.offload import download, load, load_tokenizer, load_weights

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def calls():
    model, study = load(progress=False), {"out": "never made"}
    return {
        load: {},
        load_tokenizer: {},
        load_weights: {},
        download: {"model": K3},
        warm: {"model": K3, "traces": []},
        **dict.fromkeys((ablate, verify, routing), study),
        model.generate: {"prompt": "It"},
        model.generate_batch: {"prompts": ["It"]},
        model.chat: {"messages": HI},
        model.logits: {"prompt": "It"},
        model.logits_batch: {"prompts": ["It"]},
        model.save_state: {"folder": "never made"},
        model.load_state: {"folder": "never made"},
        model.tokenizer.encode: {"text": "It"},
    }


def test_a_wrong_kind_of_value(calls):
    tried = 0
    for function, given in calls.items():
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD or parameter.annotation is bool:
                continue
            for value in [object(), *[None] * ("None" not in str(parameter.annotation))]:
                with pytest.raises(K3Error, match=f"^{name} must be .*, not (None|<object)"):
                    function(**given | {name: value})
                tried += 1
    assert tried > 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": None}, "seed must be an integer, not None"),
        ({"seed": 1.5}, "seed must be an integer"),
        ({"top_k": True}, "top_k must be an integer or None, not True"),
        ({"top_k": np.True_}, "top_k must be an integer or None, not (np.)?True"),
        ({"temperature": "1"}, "temperature must be a number"),
        ({"ignore_eos": "no"}, "ignore_eos must be True or False"),
        ({"prompt": b"abc"}, "not bytes"),
        ({"on_text": "print"}, "on_text must be a function"),
        ({"trace": "a\0b"}, "is not a path"),
    ],
)
def test_the_message_says_what_is_wanted(options, message):
    with pytest.raises(K3Error, match=message):
        quiet().generate(**{"prompt": [1]} | options)


def test_numpys_numbers_and_whole_floats_are_taken():
    model = quiet(memory=np.float64(20e9 + 0.5), top_k=np.int64(2))
    plain = model.generate([1], max_tokens=3, seed=7, temperature=1)
    assert model.generate([1], max_tokens=3.0, seed=np.uint8(7), temperature=np.float32(1)).token_ids == plain.token_ids


@checked
def received(items: int | Sequence[int] | Mapping[str, int] = 0, rows: Iterable[int] = (), size: str | int = 0):
    return items, rows, size


@pytest.mark.parametrize("value", [[1, 2], (1,), range(3), np.arange(3), {"a": 1}, ["not looked at"]])
def test_a_collection_arrives_as_the_same_object(value):
    assert received(value)[0] is value


def test_a_generator_is_not_started():
    rows = (row for row in range(3))
    assert received(rows=rows)[1] is rows
    assert list(rows) == [0, 1, 2]


@pytest.mark.parametrize("value", [np.int8(3), 3.0, np.float32(3), np.array(3)])
def test_a_whole_number_arrives_as_pythons_integer(value):
    assert repr(received(value)[0]) == "3"


def test_only_a_size_in_bytes_is_rounded_down():
    assert repr(received(size=2.5)[2]) == "2"
    with pytest.raises(K3Error, match=r"^items must be an integer or a list or a dict, not 2\.5\.$"):
        received(2.5)
