import json

import jax.numpy as jnp
import numpy as np
import pytest
from command import kimi
from hub import ID
from installs import EXPERT_BYTES, streaming
from safetensors.numpy import save_file
from tiny import K3, LAYER, all_tensors, close, edit_json, ids, quiet

from kimi_k3 import K3Error, WeightEdit
from kimi_k3.experiments import prune
from kimi_k3.offload.checkpoint.shards import Shard

KEPT = {layer: sorted(np.random.default_rng(layer).permutation(32)[:12].tolist()) for layer in range(1, 9)}


def mask(folder, **listed):
    (folder / "mask.json").write_text(json.dumps({"format": "kimi-k3-mask", "version": 1, **listed}))
    return folder / "mask.json"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "pruning.json"}


def test_bytes_are_copied_and_the_logits_are_the_masked_arms(tmp_path):
    done = prune(K3, path := mask(tmp_path, kept=KEPT), out=tmp_path / "out", progress=False)
    assert (done.experts, done.original_bytes - done.bytes) == (12, 8 * 20 * (EXPERT_BYTES + 2 * 56 + 4))
    old, new = all_tensors(K3), all_tensors(done.out)
    name = f"{LAYER}.5.block_sparse_moe.experts.{{}}.w2.weight_packed".format
    assert new[name(7)].tobytes() == old[name(KEPT[5][7])].tobytes()
    assert all(
        new[name].tobytes() == old[name].tobytes() for name in old if ".experts." not in name and ".gate." not in name
    )
    close(quiet(done.out).logits(ids()).logits, quiet().logits(ids(), policy=f"mask={path}").logits, 1e-4)


def test_it_resumes_and_a_streaming_install_fetches_only_what_is_kept(tmp_path, hub, monkeypatch):
    whole = prune(K3, mask(tmp_path, kept=KEPT), out=tmp_path / "whole", progress=False)
    path = mask(tmp_path, masked={layer: sorted(set(range(32)) - set(kept)) for layer, kept in KEPT.items()})
    streaming(hub)
    written, write = [], Shard.write

    def failing(self, pieces):
        written.append(self.path.name)
        if len(written) == 4:
            raise KeyboardInterrupt
        write(self, pieces)

    monkeypatch.setattr(Shard, "write", failing)
    with pytest.raises(KeyboardInterrupt):
        prune(ID, path, out=tmp_path / "out", progress=False)
    with pytest.raises(K3Error, match=r"config\.json"):
        quiet(tmp_path / "out")
    prune(ID, path, out=tmp_path / "out", progress=False)
    assert len(written) == len(set(written)) + 1 and hub.range_bytes() == 8 * 12 * EXPERT_BYTES
    assert contents(tmp_path / "out") == contents(whole.out)


def test_refusals(tmp_path, folder):
    for listed, out, message in [
        ({"kept": {layer: [0, 1] for layer in KEPT}}, "out", "fewer than 4"),
        ({"kept": KEPT | {1: [32]}}, "out", "does not have expert 32"),
        ({"kept": KEPT}, folder, "not empty"),
    ]:
        with pytest.raises(K3Error, match=message):
            prune(K3, mask(tmp_path, **listed), out=tmp_path / out, progress=False)
    prune(K3, mask(tmp_path, kept=KEPT), out=tmp_path / "out", progress=False)
    with pytest.raises(K3Error, match="another mask"):
        prune(K3, mask(tmp_path, kept=KEPT | {1: KEPT[2]}), out=tmp_path / "out", progress=False)
    edit_json(folder / "config.json", lambda config: config["text_config"].update(moe_router_activation_func="softmax"))
    with pytest.raises(K3Error, match="softmax"):
        prune(folder, tmp_path / "mask.json", out=tmp_path / "other", progress=False)


@pytest.mark.parametrize("name", ["config.json", "model-00003-of-000012.safetensors"])
def test_a_file_that_was_put_in_the_folder_since_is_left_alone(tmp_path, name):
    out = prune(K3, path := mask(tmp_path, kept=KEPT), out=tmp_path / "out", progress=False).out
    (out / ".notes.partial").write_text("mine")
    prune(K3, path, out=out, progress=False)
    (out / name).write_text("mine")
    with pytest.raises(K3Error, match="left alone"):
        prune(K3, path, out=out, progress=False)
    assert (out / name).read_text() == (out / ".notes.partial").read_text() == "mine"


def test_a_mask_may_keep_a_different_number_in_each_layer(tmp_path):
    kept = {layer: experts[: 4 + layer] for layer, experts in KEPT.items()}
    done = prune(K3, path := mask(tmp_path, kept=kept), out=tmp_path / "uneven", progress=False)
    text = json.loads((done.out / "config.json").read_text())["text_config"]
    assert (text["num_experts"], text["num_experts_per_layer"]) == (32, [0, *range(5, 13)])
    assert (done.experts, done.experts_by_layer[1]) == (12, 5)
    close(quiet(done.out).logits(ids()).logits, quiet().logits(ids(), policy=f"mask={path}").logits, 1e-4)

    even = prune(
        done.out, mask(tmp_path, kept=dict.fromkeys(KEPT, (0, 2, 3, 4))), out=tmp_path / "even", progress=False
    )
    text = json.loads((even.out / "config.json").read_text())["text_config"]
    assert (text["num_experts"], "num_experts_per_layer" in text) == (4, False)


def test_it_says_what_other_engines_need(tmp_path, folder):
    def add_auto_maps(config):
        config["auto_map"] = {"AutoConfig": "configuration.Config", "AutoModel": "someone/other--remote.Model"}
        config["text_config"]["auto_map"] = {"AutoModel": "modeling.Model"}

    edit_json(folder / "config.json", add_auto_maps)
    (folder / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["tokenization.Tokenizer", null]}}')
    (folder / "configuration.py").write_text("")
    done = kimi("prune", "--model", folder, "--mask", mask(tmp_path, kept=KEPT), "--out", tmp_path / "out")
    assert done.status == 0 and "auto_map names: modeling.py, tokenization.py, and" in done.out
    assert "suits 2, 3, 4, 6, 12 GPUs. For 8 GPUs" in done.out and "num_experts_per_layer" not in done.out
    uneven, divided = prune(K3, mask(tmp_path, masked={3: list(range(8))}), out=tmp_path / "other").notes
    assert "must read num_experts_per_layer" in uneven and divided.endswith("suits 2, 4, 8 GPUs.")


def test_new_weights_are_written_in_the_releases_formats(tmp_path):
    model, expert = quiet(), f"layers.5.block_sparse_moe.experts.{KEPT[5][7]}.w2"
    given = {name: -2 * model.weight(name) for name in (expert, "layers.5.block_sparse_moe.gate", "lm_head")}
    given["layers.2.self_attn.o_proj"] = 1.001 * model.weight("layers.2.self_attn.o_proj")
    save_file(given, tmp_path / "new.safetensors")
    path = mask(tmp_path, kept=KEPT)
    run = kimi(
        "prune", "--model", K3, "--mask", path, "--weights", tmp_path / "new.safetensors", "--out", tmp_path / "out"
    )
    assert run.status == 0 and "in layers.2.self_attn.o_proj" in run.out + run.err
    plain, new = (all_tensors(out) for out in (prune(K3, path, out=tmp_path / "plain").out, tmp_path / "out"))
    assert {name: (one.shape, one.dtype) for name, one in new.items()} == {
        n: (a.shape, a.dtype) for n, a in plain.items()
    }
    rounded = {name: one.astype(jnp.bfloat16).astype(np.float32) for name, one in given.items()}
    edits = [WeightEdit(name, lambda weight, name: rounded[name]) for name in given]
    close(
        quiet(tmp_path / "out").logits(ids()).logits,
        model.logits(ids(), policy=f"mask={path}", edits=edits).logits,
        2e-4,
    )
    with pytest.raises(K3Error, match="other weights"):
        prune(K3, path, out=tmp_path / "out", weights=given | {"lm_head": 0 * given["lm_head"]})


def test_wrong_weights_are_refused_before_anything_is_written(tmp_path):
    gone = min(set(range(32)) - set(KEPT[5]))
    for weights, message in [
        ({"lm_hed": np.ones(2)}, "nearest names are lm_head"),
        ({"lm_head": np.ones(2)}, r"shape \[288, 56\]"),
        ({"lm_head": np.full((288, 56), 1e39)}, "too large"),
        ({f"layers.5.block_sparse_moe.experts.{gone}.w2": np.ones(2)}, "leaves that expert out"),
    ]:
        with pytest.raises(K3Error, match=message):
            prune(K3, mask(tmp_path, kept=KEPT), out=tmp_path / "out", weights=weights)
    assert not (tmp_path / "out").exists()
