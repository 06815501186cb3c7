"""Any argument of a public function may be given a wrong kind of value, and the error names it."""

import inspect

import numpy as np
import pytest
from tiny import K3, quiet

from kimi_k3 import K3Error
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
