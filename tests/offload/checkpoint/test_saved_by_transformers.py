"""Kimi-Linear as transformers saves it: in the original format, and with `save_original_format=False`."""

import json
import shutil

import numpy as np
import pytest
from hub import ID
from installs import install
from safetensors.numpy import load_file, save_file
from tiny import DATA, close, expected, ids, quiet, single_file

from kimi_k3 import Config, K3Error, experiments
from kimi_k3.offload.installer.opening import open_checkpoint

SAVED = DATA / "outside" / "save_pretrained"
ROUND_TRIP, FROM_CONFIG = SAVED / "round_trip", SAVED / "from_config"
PROMPT = ids("prompt37", "linear-tiny")
EXPERT_BYTES = 3 * 16 * 32 * 4


def as_in_memory(tensors):
    """The names and layouts of transformers' own modules."""
    tensors = {name.replace(".block_sparse_moe.", ".mlp."): array for name, array in tensors.items()}
    for scope in [name.removesuffix("q_conv1d.weight") for name in tensors if "q_conv1d" in name]:
        tensors[scope + "conv1d.weight"] = np.concatenate([tensors.pop(f"{scope}{x}_conv1d.weight") for x in "qkv"])
        for name in ("f_a_proj.weight", "f_b_proj.weight", "dt_bias", "A_log"):
            tensors[f"{scope}forget_gate.{name}"] = tensors.pop(scope + name)
    for scope in [name.removesuffix("gate.weight") for name in tensors if name.endswith(".gate.weight")]:
        experts = range(len(tensors[scope + "gate.weight"]))
        gate, down, up = (np.stack([tensors.pop(f"{scope}experts.{e}.w{n}.weight") for e in experts]) for n in "123")
        tensors[scope + "experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[scope + "experts.down_proj"] = down
    return tensors


@pytest.fixture
def fused(tmp_path):
    """In three shards, each of which has some tensors of every layer."""
    folder = tmp_path / "fused"
    folder.mkdir()
    shutil.copy(FROM_CONFIG / "config.json", folder)
    tensors = as_in_memory(load_file(FROM_CONFIG / "model.safetensors"))
    weight_map = {name: f"model-{1 + n % 3:05}-of-00003.safetensors" for n, name in enumerate(sorted(tensors))}
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def logit_bytes(model, **options):
    return quiet(model, **options).logits(PROMPT).logits.tobytes()


def test_the_logits_are_transformers(caplog):
    close(quiet(ROUND_TRIP).logits(PROMPT).logits, expected("linear-tiny")["prompt37.logits"], 1e-3)
    close(quiet(FROM_CONFIG).logits(PROMPT).logits, np.load(SAVED / "from_config_logits_prompt37.npy"), 1e-3)
    assert not caplog.text
    assert open_checkpoint(ROUND_TRIP).config == open_checkpoint(DATA / "linear-tiny").config


def test_fused_tensors_are_read_in_place(fused, home, caplog):
    assert logit_bytes(fused) == logit_bytes(FROM_CONFIG)
    assert not list(home.rglob("*.safetensors")) and not caplog.text
    assert logit_bytes(fused, backbone="int8") == logit_bytes(FROM_CONFIG, backbone="int8")


def test_fused_experts_are_streamed_one_by_one(fused, hub):
    hub.serve(fused)
    assert install(stream=True, layers=2).missing_experts == 8
    assert install(stream=True).missing_experts == 16
    hub.requests.clear()
    result = quiet(ID).logits(PROMPT[:2])
    assert result.logits.tobytes() == quiet(FROM_CONFIG).logits(PROMPT[:2]).logits.tobytes()
    assert hub.range_bytes() == EXPERT_BYTES * sum(len(np.unique(chosen)) for chosen in result.expert_ids)
    assert install().whole_shards == 3


def test_a_study_and_a_pruning_of_fused_experts(fused, tmp_path):
    experiments.routing(fused, [{"input_ids": PROMPT.tolist()}], out=tmp_path / "routes", progress=False)
    mask = tmp_path / "routes" / "mask.json"
    pruned = experiments.prune(fused, mask, out=tmp_path / "pruned", progress=False)
    assert pruned.experts == 6
    masked = quiet(FROM_CONFIG).logits(PROMPT, policy=f"mask={mask}")
    close(quiet(pruned.out).logits(PROMPT).logits, masked.logits, 1e-4)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mlp.experts.gate_up_proj", lambda array: array[:, 1:], "gate_up_proj .* multiple of 2 along axis 1"),
        ("mlp.experts.gate_up_proj", lambda array: array[0], "gate_up_proj .* three axes"),
        ("mlp.experts.down_proj", lambda array: array.swapaxes(1, 2), r"w2.weight .* calls for \[32, 16\]"),
        ("mlp.experts.down_proj", lambda array: array[:-1], "No shard holds .*experts.7.w2"),
        ("self_attn.q_conv1d.weight", lambda _: np.zeros((32, 1, 4), np.float32), "q_conv1d.weight twice"),
    ],
)
def test_a_misshapen_fused_tensor_is_refused(tmp_path, name, change, message):
    tensors = as_in_memory(load_file(FROM_CONFIG / "model.safetensors"))
    tensors[f"model.layers.1.{name}"] = change(tensors.get(f"model.layers.1.{name}"))
    with pytest.raises(K3Error, match=message):
        quiet(single_file(tmp_path / "bad", tensors, FROM_CONFIG))


def config_with(**changes):
    return Config.from_dict(json.loads((FROM_CONFIG / "config.json").read_text()) | changes)


def test_the_config_has_transformers_defaults_and_names():
    assert config_with(rms_norm_eps=None, routed_scaling_factor=None, mlp_layer_types=None) == config_with()
    assert config_with(mlp_layer_types=["sparse", "dense", "sparse"]).moe_layers == (0, 2)
    assert not config_with(moe_renormalize=None, norm_topk_prob=False).moe.renormalize
    stale = config_with(linear_attn_config={"kda_layers": [3], "num_heads": 5})
    assert (stale.mixers, stale.kda.heads, stale.kda.head_size) == (("kda", "kda", "mla"), 5, 16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["linear_attention"]}, "layer_types has 1 entries"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types must be a list of linear_attention and"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types has 1 entries"),
        ({"attention_bias": True}, "attention_bias must be false"),
        ({"num_experts_per_token": 1}, "moe_renormalize with one expert"),
    ],
)
def test_a_config_that_would_run_as_another_model_is_refused(changes, message):
    with pytest.raises(K3Error, match=message):
        config_with(**changes)
