"""Mistakes that ports of the model have made, and damage to its files, each as a change of its tensors or its config.

`python -P tests/support/mistakes.py` prints the table of docs/known-answer.md.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

sys.path.insert(0, str(Path(__file__).parent))

from tiny import K3, all_tensors, edit_json, ids, quiet, single_file

from kimi_k3.experiments.doctor.layer_check import judge
from kimi_k3.experiments.doctor.published import LayerFigures, Published
from kimi_k3.offload import load_tokenizer
from kimi_k3.offload.checkpoint.places import NANO_FOLDER, SAMPLE

TOKENS = 34


def changing(pattern, change):
    def mistake(tensors, config):
        names = [name for name in tensors if re.search(pattern, name)]
        assert names, pattern
        tensors |= {name: change(tensors[name]) for name in names}

    return mistake


def exchanging(pattern, one, other):
    def mistake(tensors, config):
        names = [name for name in tensors if re.search(pattern, name) and one in name]
        assert names, pattern
        for name in names:
            partner = name.replace(one, other)
            tensors[name], tensors[partner] = tensors[partner], tensors[name]

    return mistake


def other_latent_epsilon(tensors, config):
    """A norm with 1e-6 of values over the root of ten is a norm with 1e-5 of the values."""
    for name in [name for name in tensors if re.search("q_a_proj|kv_a_proj", name)]:
        tensors[name] = tensors[name].astype(np.float32)
        tensors[name][: config["kv_lora_rank"] if "kv_a" in name else None] /= np.sqrt(np.float32(10))


def no_shared_key(tensors, config):
    for name in [name for name in tensors if "kv_a_proj" in name]:
        tensors[name] = tensors[name].copy()
        tensors[name][config["kv_lora_rank"] :] = 0


def setting(**values):
    return lambda tensors, config: config.update(values)


MISTAKES = {
    "MXFP4's nibbles swapped": changing("weight_packed", lambda codes: codes << 4 | codes >> 4),
    "the experts' `w1` and `w3` swapped": exchanging(r"\.experts\.", ".w1.", ".w3."),
    "convolution taps reversed": changing("conv1d", lambda taps: taps[..., ::-1]),
    "the softplus decay for the bounded one": lambda _, config: config["linear_attn_config"].pop("gate_lower_bound"),
    "`A_log` ignored": changing("A_log", np.zeros_like),
    "SiLU for SiTU": setting(hidden_act="silu"),
    "epsilon 1e-6 in the layers' norms": setting(rms_norm_eps=1e-6),
    "epsilon 1e-5 in MLA's latent norms": other_latent_epsilon,
    "MLA's shared key dropped": no_shared_key,
    "AttnRes's queries ignored": changing(r"layers\..*_res_proj", np.zeros_like),
    "the router's bias ignored": changing("e_score_correction_bias", np.zeros_like),
    "the router's rows in reverse order": changing(r"moe\.gate\.", lambda rows: rows[::-1]),
    "the experts of layers 5 and 6 exchanged": exchanging(r"\.experts\.", "layers.5.", "layers.6."),
    "layer 5's experts all zeros": changing(r"layers\.5\..*weight_packed", np.zeros_like),
    "one expert of layer 5 all zeros": changing(r"layers\.5\..*experts\.7\..*weight_packed", np.zeros_like),
    "float32 tensors rounded to bf16": changing(
        "",
        lambda values: values.astype(ml_dtypes.bfloat16).astype(np.float32) if values.dtype == np.float32 else values,
    ),
    "the final mix's query ignored": changing("output_attn_res_proj", np.zeros_like),
}


def with_mistake(folder, mistake, source=K3):
    tensors = all_tensors(source)
    raw = json.loads((source / "config.json").read_text())
    mistake(tensors, raw["text_config"])
    edit_json(single_file(folder, tensors, source) / "config.json", lambda config: config.update(raw))
    return folder


def measure(folder, tokens):
    """The model's figures as they would be published, and its logits."""
    with quiet(folder) as model:
        result = model.logits(tokens, capture=["embedding", "block_sum"])
    experts = dict(zip(model.config.moe_layers, (len(np.unique(own)) for own in result.expert_ids), strict=True))
    deviations = {site: float(values.astype(np.float64).std()) for site, values in result.captured.items()}
    layers = [
        LayerFigures(experts.get(layer, 0), np.nan, deviations[f"block_sum@{layer}"])
        for layer in range(model.config.layers)
    ]
    return Published(model.config, tuple(map(int, tokens)), deviations["embedding"], tuple(layers)), result.logits


def outcome(right, wrong):
    """Of two results of `measure`: the first layer that is off, the largest change of a figure, and of a logit."""
    checks = [judge(right[0], layer, figures.deviation) for layer, figures in enumerate(wrong[0].layers)]
    first_off = next((check.layer for check in checks if not check.passed), None)
    change = max(abs(check.deviation / check.published_deviation - 1) for check in checks)
    return first_off, change, float(abs(right[1] - wrong[1]).max())


def table():
    text = json.loads(SAMPLE.read_text().splitlines()[0])["text"]
    prompts = {K3: ids()[:TOKENS], NANO_FOLDER: load_tokenizer().encode(text)[:TOKENS]}
    right = {source: measure(source, tokens) for source, tokens in prompts.items()}
    for name, mistake in MISTAKES.items():
        cells = [name]
        for source, tokens in prompts.items():
            with tempfile.TemporaryDirectory() as scratch:
                wrong = measure(with_mistake(Path(scratch) / "model", mistake, source), tokens)
            first_off, change, logit_change = outcome(right[source], wrong)
            cells += ["missed" if first_off is None else f"layer {first_off}", f"{change:.1%}", f"{logit_change:.1f}"]
        yield cells


if __name__ == "__main__":
    for cells in table():
        print(f"| {' | '.join(cells)} |", flush=True)
