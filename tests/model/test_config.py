import json
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import K3, K31

from kimi_k3 import Config, K3Error
from kimi_k3.config import VisionConfig
from kimi_k3.experiments.bench import synthetic

RAW = json.loads((K3 / "config.json").read_text())
SPARSE = json.loads((K31 / "config.json").read_text())["text_config"]["dsa_config"]


def with_text(**changes):
    return RAW | {"text_config": RAW["text_config"] | changes}


def with_sparse(**changes):
    return with_text(dsa_config=SPARSE | changes)


def test_the_indexers_epsilon_is_the_configs_unless_it_has_its_own():
    assert Config.from_dict(with_sparse()).indexer.eps == 1e-5
    assert Config.from_dict(with_sparse(index_norm_eps=1e-6)).indexer.eps == 1e-6


@pytest.mark.parametrize(("folder", "config"), [("release", synthetic.K3), ("release31", synthetic.K31)])
def test_the_release_is_the_model_that_bench_runs(reference, folder, config):
    assert Config.from_dict(json.loads((reference / folder / "config.json").read_text())) == config


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (RAW | {"model_type": "kimi_k31"}, "K3.1's, and lacks text_config.dsa_config"),
        (RAW | {"dsa_config": SPARSE}, "lacks text_config.dsa_config"),
        (with_text(dsa_config=[]), "dsa_config must be an object"),
        (with_text(dsa_config={}), "lacks dsa_config.dsa_layers"),
        (with_text(dsa_config=SPARSE, q_lora_rank=None), "dsa_config and no q_lora_rank"),
        (with_sparse(topk=2048), "dsa_config has the unknown key 'topk'"),
        (with_sparse(dsa_layers=[3, 7, 8]), r"dsa_layers must be the MLA layers, .* \[4, 8, 9\]; not \[3, 7, 8\]"),
        (with_sparse(index_topk=0), "dsa_config.index_topk must be a positive integer"),
        (with_sparse(index_num_heads=None), "lacks dsa_config.index_num_heads"),
        (with_sparse(index_head_dim=None), "lacks dsa_config.index_head_dim"),
        (with_sparse(index_k_norm_type=None), "lacks dsa_config.index_k_norm_type"),
        (with_sparse(index_k_norm_type="rmsnorm"), "index_k_norm_type must be layernorm"),
        (with_sparse(index_rope_dim=64), "index_rope_dim must be 0"),
        (with_sparse(index_topk_freq=2), "index_topk_freq must be 1"),
        (with_sparse(indexer_use_fp8=True), "indexer_use_fp8 must be false"),
        (with_text(num_experts_per_layer=8), "num_experts_per_layer must be a list of integers"),
        (with_text(num_experts_per_layer=[8] * 8), "has 8 numbers, and there are 9 layers"),
        (with_text(num_experts_per_layer=[8] * 9), "must be 0 for layer 0, which is dense"),
        (with_text(num_experts_per_layer=[0, *[8] * 7, 3]), r"\(4\) to num_experts \(32\) for layer 8, not 3"),
        (with_text(num_experts_per_layer=[0, 33, *[8] * 7]), "for layer 1, not 33"),
        (with_text(num_experts_per_layer=[0, *[8] * 8], num_expert_group=2), "cannot go with groups"),
        (RAW | {"model_type": "llama"}, "'llama'"),
        ({"model_type": "qwen3"}, "'qwen3'"),
        (with_text(hidden_size=None), "lacks hidden_size"),
        (with_text(hidden_size="56"), "hidden_size must be a positive integer"),
        (with_text(hidden_act="gelu"), "hidden_act must be silu or situ"),
        (with_text(num_experts_per_token=33), "exceeds num_experts"),
        (with_text(num_hidden_layers=10**9), "limit"),
        (with_text(mla_use_nope=False), "rotary"),
        (with_text(hidden_size=True), r"^config\.json: hidden_size must be a positive integer, not True\.$"),
        (with_text(rms_norm_eps=float("nan")), "rms_norm_eps must be a number of 0 or more, not nan"),
        (with_text(rms_norm_eps=-1), "rms_norm_eps must be a number of 0 or more, not -1"),
        (with_text(eos_token_id=[1, "2"]), r"eos_token_id must be integers, not \[1, '2'\]"),
        (with_text(linear_attn_config=[]), r"linear_attn_config must be an object, not \[\]"),
        (with_text(linear_attn_config={"num_heads": 1}), "lacks head_dim"),
        (RAW | {"text_config": 3}, "text_config must be an object, not 3"),
        ([], r"config\.json must hold an object, not \[\]"),
    ],
)
def test_refusals_name_the_cause(raw, message):
    with pytest.raises(K3Error, match=message):
        Config.from_dict(raw)


def test_missing_situ_caps():
    assert Config.from_dict(with_text(activation_situ_beta=0, activation_situ_linear_beta=None)).situ_caps == (1, None)


def test_a_limit_that_is_not_used_is_not_checked():
    assert Config.from_dict(with_text(max_position_embeddings=99, model_max_length=1e30)).max_positions == 99
    assert Config.from_dict(with_text(max_position_embeddings=None, model_max_length=77)).max_positions == 77


def test_a_null_background_is_none_and_an_absent_one_is_k3s():
    assert VisionConfig.from_dict(RAW, {}).chessboard == (8, 255, 180)
    assert VisionConfig.from_dict(RAW, {"media_proc_cfg": {"transparent_bg_config": None}}).chessboard is None


@pytest.mark.parametrize(
    ("tower", "media", "message"),
    [
        ({"attn_bias": True}, {}, "^config.json: attn_bias must be false, not True"),
        ({"merge_kernel_size": [2, 3]}, {}, "^config.json: merge_kernel_size must be a square"),
        ({"vt_num_attention_heads": 7}, {}, "^config.json: vt_num_attention_heads must be a divisor"),
        ({}, {"image_std": [1, 0, 1]}, "^preprocessor_config.json: image_std must be three numbers above 0"),
        ({}, {"transparent_bg_config": {"pattern": "x"}}, "^preprocessor_config.json: pattern must be chessboard"),
    ],
)
def test_a_towers_refusals_name_the_file_and_the_field(tower, media, message):
    with pytest.raises(K3Error, match=message):
        VisionConfig.from_dict(RAW | {"vision_config": RAW["vision_config"] | tower}, {"media_proc_cfg": media})


def test_importing_the_config_does_not_wait_for_pydantic():
    program = "import sys; from kimi_k3 import Config; print('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True).stdout == "False\n"


def outcome(raw):
    """A config, or the words of its refusal."""
    try:
        return Config.from_dict(raw)
    except K3Error as error:
        return str(error)


@pytest.mark.parametrize("key", RAW["text_config"])
def test_a_null_counts_as_absent(key):
    without = {name: value for name, value in RAW["text_config"].items() if name != key}
    assert outcome(with_text(**{key: None})) == outcome(RAW | {"text_config": without})


SIZES = {"hidden_size": "width", "vocab_size": "vocabulary", "intermediate_size": "dense_inner_size"}
scalars = st.booleans() | st.integers() | st.integers(-1, 99) | st.floats() | st.text(max_size=3)
values = scalars | st.lists(scalars, max_size=2)


@given(st.sampled_from(list(SIZES)), values)
def test_a_size_is_taken_exactly_if_it_is_a_positive_integer(key, value):
    if type(value) is int and 0 < value < 2**31:
        wanted = replace(Config.from_dict(RAW), **{SIZES[key]: value})
    else:
        limit = " below 2147483648" * (type(value) is int and value >= 2**31)
        wanted = f"config.json: {key} must be a positive integer{limit}, not {value!r:.80}."
    assert outcome(with_text(**{key: value})) == wanted


@pytest.mark.parametrize("key", RAW["text_config"])
@given(values)
def test_any_value_gives_a_hashable_config_or_an_error_that_names_its_field(key, value):
    found = outcome(with_text(**{key: value}))
    if isinstance(found, str):
        assert key in found or (key == "num_experts" and "equal groups" in found)
    else:
        assert found in {Config.from_dict(with_text(**{key: value}))}
