import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import K3

from kimi_k3 import Config, K3Error
from kimi_k3.experiments.bench import synthetic

RAW = json.loads((K3 / "config.json").read_text())


def with_text(**changes):
    return RAW | {"text_config": RAW["text_config"] | changes}


def test_the_release_is_the_model_that_bench_runs(reference):
    assert Config.from_dict(json.loads((reference / "release/config.json").read_text())) == synthetic.K3


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (RAW | {"model_type": "kimi_k31"}, "K3.1"),
        (with_text(dsa_config={"topk": 2048}), "K3.1"),
        (RAW | {"model_type": "llama"}, "'llama'"),
        ({"model_type": "qwen3"}, "'qwen3'"),
        (with_text(hidden_size=None), "lacks hidden_size"),
        (with_text(hidden_size="56"), "hidden_size must be a positive integer"),
        (with_text(hidden_act="gelu"), "hidden_act must be silu or situ"),
        (with_text(num_experts_per_token=33), "exceeds num_experts"),
        (with_text(num_hidden_layers=10**9), "limit"),
        (with_text(mla_use_nope=False), "rotary"),
    ],
)
def test_refusals_name_the_cause(raw, message):
    with pytest.raises(K3Error, match=message):
        Config.from_dict(raw)


def test_missing_situ_caps():
    assert Config.from_dict(with_text(activation_situ_beta=0, activation_situ_linear_beta=None)).situ_caps == (1, None)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)


@given(
    st.dictionaries(st.sampled_from(sorted(RAW["text_config"])), scalars | st.lists(scalars, max_size=2), max_size=3)
)
def test_any_value_gives_a_config_or_a_clear_error(changes):
    with contextlib.suppress(K3Error):
        assert isinstance(hash(Config.from_dict(with_text(**changes))), int)
