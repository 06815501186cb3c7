"""Each back end against float64, on checkpoints whose values have the real model's sizes and a few huge channels.

The real running sum has a standard deviation from 0.006 to 43, and its embedding 0.022. Wherever a channel is made a
thousand times the rest, what reads it is divided by as much. So the small channels count, and losing them would show.
"""

import functools
import re

import jax.numpy as jnp
import numpy as np
import pytest
from tiny import DATA, all_tensors, ids, nvidia, on_instruction_set, quiet, single_file

from kimi_k3 import Edit, forward
from kimi_k3.compat import allow_float64
from kimi_k3.kernels import library
from kimi_k3.offload import load_weights
from kimi_k3.offload.installer.opening import open_checkpoint

HUGE = 1000
SUMS = [0.012, 0.05, 0.4, 1.55, 0.006, 0.02, 3, 10, 43]  # after each layer
IN_STREAM, AFTER_NORMS = [5, 30], [11, 40]  # the huge channels
WRITERS = r"(o_proj|mlp\.down_proj|shared_experts\.down_proj|routed_expert_up_proj)\.weight"
READERS = (
    r"(\.([qkvgb]|f_a|q_a|weights|routed_expert_down)_proj|mqa|wk|\.gate|(mlp|shared_experts)\.(gate|up)_proj|lm_head)"
    r"\.weight"
)
NORMS = r"(input_layernorm|post_attention_layernorm|model\.norm)\.weight"
SETS = ["auto", "jax", *library.instruction_sets()[1:], *["cuda"] * bool(nvidia())]
TOKENS, PROMPT = ids("prompt150", "k31-tiny"), 140


def huge_at(size, *channels):
    return np.where(np.isin(np.arange(size), channels), HUGE, 1.0)


def inside_mla(name, values, config):
    """A channel of the latent, of the shared key, of each head's key and value, and of the indexer's key."""
    mla, index = config.mla, config.indexer
    latent, key, shared = huge_at(mla.latent_size, 3), huge_at(mla.key_size, 2), huge_at(mla.shared_key_size, 1)
    value = huge_at(mla.value_size, 4)
    match name.partition("self_attn.")[2]:
        case "kv_a_layernorm.weight":
            return values * latent
        case "kv_a_proj_with_mqa.weight":
            return values * np.concatenate([np.ones(mla.latent_size), shared])[:, None]
        case "kv_b_proj.weight":
            return values / latent * np.tile(np.concatenate([key, value]), mla.heads)[:, None]
        case "q_b_proj.weight":
            return values / np.tile(np.concatenate([key, shared]), mla.heads)[:, None]
        case "o_proj.weight":
            return values / np.tile(value, mla.heads)
        case "indexer.k_norm.weight" | "indexer.k_norm.bias":
            return values * huge_at(index.head_size, 7)
        case "indexer.wq_b.weight":
            return values / np.tile(huge_at(index.head_size, 7), index.heads)[:, None]
    return values


def enlarged(name, values, config):
    stream, normed = huge_at(config.width, *IN_STREAM), huge_at(config.width, *AFTER_NORMS)
    stream /= np.sqrt(np.mean(stream**2))
    layer = int(found[1]) if (found := re.search(r"layers\.(\d+)", name)) else None
    if layer is not None and config.mixers[layer] != "kda":
        values = inside_mla(name, values, config)
    if "embed_tokens" in name:
        return values * stream * 0.022 / values.std()
    if re.search(WRITERS, name):
        return values * stream[:, None] * SUMS[layer] / 0.02
    if re.search(READERS, name):
        return values / normed
    if re.search(NORMS, name):
        return values / stream * normed
    return values / stream if "res_norm" in name else values


@pytest.fixture(scope="module", params=["k31-tiny", pytest.param("k3-tiny", marks=pytest.mark.slow)])
def folder(request, tmp_path_factory):
    source = DATA / request.param
    config = open_checkpoint(source).config
    tensors = {
        name: array if ".experts." in name else enlarged(name, array.astype(np.float64), config).astype(array.dtype)
        for name, array in all_tensors(source).items()
        if name.startswith("language_model.")
    }
    return single_file(tmp_path_factory.mktemp("large") / "model", tensors, source)


@functools.cache
def in_float64(folder):
    with allow_float64(True):
        sites = "embedding,attn_out,mlp_out,block_sum,final"
        output = forward(*load_weights(folder, kernels="jax"), TOKENS, dtype=jnp.float64, capture=sites)
        return {key: np.asarray(value) for key, value in output.captured.items()}


def relative_error(actual, desired):
    """The worst channel's, over its own size."""
    return (np.linalg.norm(actual - desired, axis=-2) / np.linalg.norm(desired, axis=-2)).max()


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "auto")) for name in SETS])
def test_a_prompt_and_decoded_tokens_have_float32_accuracy(monkeypatch, folder, name):
    options = {"kernels": name}
    if name not in ("auto", "jax"):
        on_instruction_set(name, monkeypatch)
        options = {"gpu": "nvidia"} if name == "cuda" else {"device": "cpu"}
    truth = in_float64(folder)
    sums = np.stack([truth[f"block_sum@{layer}"] for layer in range(len(SUMS))])
    spreads, channel_sizes = sums.std(axis=(1, 2)), sums.std(axis=1)
    assert spreads.min() < 0.01 and spreads.max() > 30
    assert (channel_sizes.max(axis=1) > 300 * np.median(channel_sizes, axis=1)).all()

    # Each layer starts from the true values, since a random model of this kind multiplies any error by 4 a layer.
    rounded = {key: value.astype(np.float32) for key, value in truth.items()}
    edits = [Edit.replace(site, rounded) for site in ("embedding", "block_sum")]
    steps, sites = len(TOKENS) - PROMPT + 1, "attn_out,mlp_out,final"
    result = quiet(folder, **options).generate(
        TOKENS[:PROMPT], max_tokens=steps, ignore_eos=True, edits=edits, capture=sites
    )
    for rows in slice(PROMPT), slice(PROMPT, None):
        errors = {key: relative_error(found[rows], truth[key][rows]) for key, found in result.captured.items()}
        assert max(errors.values()) < 3e-5, errors
