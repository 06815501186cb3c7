"""Adapters in PEFT's layout."""

import json
import shutil

import numpy as np
import pytest
from command import kimi
from safetensors.numpy import load_file, save_file
from sited import in_memory
from studies import corpus, undrawn
from tiny import DATA, K3, close, edit_json, edit_tensor, ids, quiet
from variants import factors, lora, mean_kl

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate
from kimi_k3.offload.checkpoint.adapters import CONFIG, TENSORS, write_adapter
from kimi_k3.offload.installer.opening import open_checkpoint

PAIRS = factors(in_memory()[0], "layers.[18].self_attn.o_proj", rank=4)
KEY = "base_model.model.language_model.model.layers.8.self_attn.o_proj.lora_{}.weight"


@pytest.fixture
def adapter(tmp_path):
    write_adapter(tmp_path / "lora", open_checkpoint(K3), "k3-tiny", PAIRS, alpha=8)
    return tmp_path / "lora"


def change_in(model):
    return model.weight("layers.8.self_attn.o_proj") - quiet().weight("layers.8.self_attn.o_proj")


def test_the_layout(adapter):
    config, tensors = json.loads((adapter / CONFIG).read_text()), load_file(adapter / TENSORS)
    assert (config["peft_type"], config["r"], config["lora_alpha"]) == ("LORA", 4, 8)
    assert config["target_modules"] == [f"language_model.model.{name}" for name in PAIRS] and len(tensors) == 4
    assert np.array_equal(tensors[KEY.format("B")], PAIRS["layers.8.self_attn.o_proj"]["b"])


@pytest.mark.parametrize(
    ("fields", "scale"),
    [
        ({}, 2),
        ({"use_rslora": True}, 4),
        ({"alpha_pattern": {"8.self_attn.o_proj": 2}}, 0.5),
        ({"r": 1, "rank_pattern": {"o_proj": 4}}, 2),
    ],
)
def test_the_scale_is_pefts(adapter, fields, scale):
    edit_json(adapter / CONFIG, lambda config: config.update(fields))
    pair = PAIRS["layers.8.self_attn.o_proj"]
    close(change_in(quiet(adapter=adapter)), scale * pair["b"] @ pair["a"], 1e-6)


@pytest.mark.slow
def test_wherever_the_model_runs(adapter, tmp_path, monkeypatch):
    edits = lora({name: pair | {"b": 2 * pair["b"]} for name, pair in PAIRS.items()})
    plain, true = (quiet().logits(ids(), edits=own).logits for own in ([], edits))
    assert np.array_equal(quiet(adapter=adapter).logits(ids()).logits, true)
    flags = "--model", K3, "--adapter", adapter, "--backbone", "original", "--json"
    run = kimi("generate", "--ids", ",".join(map(str, ids())), "--max_tokens", 3, *flags)
    assert json.loads(run.out)["token_ids"] == quiet().generate(ids(), max_tokens=3, edits=edits).token_ids
    undrawn(monkeypatch)
    path = corpus(tmp_path, [ids()])
    _, arm = ablate(K3, path, out=tmp_path / "arm", arms=[f"adapter={adapter}"]).summary["arms"]
    assert arm["kl_mean"] == pytest.approx(mean_kl(plain, true), rel=1e-3) and not arm["as_released"]
    baseline, _ = ablate(K3, path, out=tmp_path / "all", top_k=2, adapter=adapter).summary["arms"]
    assert baseline["perplexity"] == pytest.approx(arm["perplexity"], rel=1e-5) and not baseline["as_released"]
    for study in ["routing"], ["verify"], ["capture", "--sites", "final"]:
        run = kimi(*study, "--corpus", path, "--out", tmp_path / study[0], "--model", K3, "--adapter", adapter)
        assert run.status == 0 and "o_proj" in (tmp_path / study[0] / "summary.json").read_text(), run.err


def test_no_adapter_is_dropped_or_added_in_silence(adapter, tmp_path):
    study = "--model", K3, "--out", tmp_path / "out", "--adapter", adapter
    for message, command in {
        "given twice": ["generate", "--ids", "1", "--adapter", adapter, "--adapter", tmp_path],
        "on top of it": ["ablate", *study, "--corpus", corpus(tmp_path, [ids()]), "--arm", f"adapter={adapter}"],
        "no model runs": ["routing", *study, "--trace", tmp_path / "trace.parquet"],
    }.items():
        run = kimi(*command)
        assert run.status == 2 and message in run.err, run.err


def test_another_models_adapter_is_refused(adapter, folder):
    with pytest.raises(K3Error, match="another model"):
        quiet(DATA / "linear-tiny", adapter=adapter)
    quiet(folder, adapter=adapter)
    edit_tensor(folder, 1, "block_sparse_moe.gate.weight", np.negative)
    with pytest.raises(K3Error, match="another model, which has other weights"):
        quiet(folder, adapter=adapter)


def rewrite(adapter, change):
    save_file(change(load_file(adapter / TENSORS)), adapter / TENSORS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda path: edit_json(path / CONFIG, lambda config: config.update(use_dora=True)),
            "plain LoRA. For use_dora",
        ),
        (lambda path: edit_json(path / CONFIG, lambda config: config.update(r=2)), "a rank of 2"),
        (lambda path: (path / CONFIG).write_text("{"), "as JSON"),
        (lambda path: (path / TENSORS).unlink(), "has no adapter_model"),
        (lambda path: (path / TENSORS).write_bytes((path / TENSORS).read_bytes()[:-9]), "adapter_model"),
        (lambda path: rewrite(path, lambda all: {KEY.format("A"): all[KEY.format("A")]}), "only one of the two"),
        (lambda path: rewrite(path, lambda all: all | {"lm_head.weight": np.ones(1)}), "not a factor"),
        (lambda path: rewrite(path, lambda all: {key: np.nan * one for key, one in all.items()}), "NaN"),
        (shutil.rmtree, "not an adapter"),
    ],
)
def test_what_would_give_another_result_is_refused(adapter, damage, message):
    damage(adapter)
    with pytest.raises(K3Error, match=message):
        quiet(adapter=adapter)
