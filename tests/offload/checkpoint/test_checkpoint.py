import contextlib
import gzip
import json
import os
import shutil

import huggingface_hub.constants
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import (
    K3,
    LAYER,
    all_tensors,
    close,
    decode_mxfp4,
    edit_json,
    edit_tensor,
    expected,
    ids,
    quiet,
    shard,
    single_file,
)

from kimi_k3 import K3Error, forward
from kimi_k3.experiments.bench import synthetic
from kimi_k3.experiments.bench.opening import write_hollow
from kimi_k3.offload import load_weights
from kimi_k3.offload.checkpoint.shards import read_header
from kimi_k3.offload.disk.files import File
from kimi_k3.schema import VISION_PREFIXES


def edit_text_config(folder, **changes):
    edit_json(folder / "config.json", lambda raw: raw["text_config"].update(changes))


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def point_outside(folder):
    edit_json(folder / "model.safetensors.index.json", lambda raw: raw["weight_map"].update(x="../secret"))


DAMAGE = {
    "missing the shard model-00004": lambda f: shard(f, 3).unlink(),
    "model-00004.* is truncated": lambda f: os.truncate(shard(f, 3), shard(f, 3).stat().st_size - 1),
    "model-00005.* is truncated": lambda f: os.truncate(shard(f, 4), 0),
    "model-00004.* corrupt header": lambda f: overwrite(shard(f, 3), 20, b"\xff\x00{"),
    "corrupt header .it claims": lambda f: overwrite(shard(f, 3), 0, b"\xff" * 8),
    "Git LFS pointer": lambda f: shard(f, 3).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    r"shape \[136, 56\], but config.json calls for \[128, 56\]": lambda f: edit_text_config(f, intermediate_size=128),
    "No shard holds .*layers.9": lambda f: edit_text_config(f, num_hidden_layers=10),
    "experts.17.w2.weight_scale .* shape": lambda f: edit_tensor(
        f, 2, "block_sparse_moe.experts.17.w2.weight_scale", lambda a: a[1:]
    ),
    "is F16": lambda f: edit_tensor(f, 2, "input_layernorm.weight", lambda a: a.astype(np.float16)),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "config.json could not be read": lambda f: (f / "config.json").unlink(),
    "has neither": lambda f: (f / "model.safetensors.index.json").unlink(),
    "outside its folder": point_outside,
    "no folder": shutil.rmtree,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_on_opening(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(K3Error, match=message):
        quiet(folder)


@given(
    offset=st.integers(0, 2500),
    data=st.binary(min_size=1, max_size=3) | st.sampled_from([b"-", b"9", b".", b"[", b'"']),
)
def test_any_damage_to_a_header_is_harmless_or_named(tmp_path_factory, offset, data):
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    shutil.copyfile(shard(K3, 0), path)
    overwrite(path, offset, data)
    with contextlib.suppress(K3Error):
        assert all(
            0 <= t.offset <= t.offset + t.nbytes <= path.stat().st_size for t in read_header(File(path)).values()
        )


def test_a_non_zero_tail_of_a_log_is_reported_and_ignored(folder, caplog):
    edit_tensor(folder, 1, "self_attn.A_log", lambda a: np.where(np.arange(len(a)) < 4, a, np.float32(np.nan)))
    close(quiet(folder).logits(ids()).logits, expected()["prompt37.logits"], 1e-3)
    assert "layers.1.self_attn.A_log" in caplog.text


def test_tensors_that_the_config_ignores_are_reported(folder, caplog):
    quiet(folder)
    assert not caplog.text
    edit_text_config(folder, attn_res_block_size=None)
    quiet(folder)
    assert "no use for 38 tensors" in caplog.text


def test_every_name_of_the_release_is_accounted_for(reference):
    with gzip.open(reference / "release/model.safetensors.index.json.gz") as file:
        names = set(json.load(file)["weight_map"])
    vision = {name for name in names if name.startswith(VISION_PREFIXES)}
    ours = synthetic.Pool(synthetic.K3, "original").source
    assert (len(names), len(vision)) == (497_220, 168)
    assert ours.keys() == names - vision
    shards = json.loads((reference / "release/shards.json").read_text())
    padding = 69 * 32 * 4  # of A_log
    assert sum(tensor.nbytes for tensor in ours.values()) + padding == sum(shard["data_bytes"] for shard in shards[:94])


@pytest.mark.slow
def test_a_checkpoint_of_the_release_size_opens(reference, tmp_path, caplog):
    assert write_hollow(json.loads((reference / "release/config.json").read_text()), tmp_path) == 497_220 - 168
    assert quiet(tmp_path).runtime.runner.weights.index.expert(92, 895).nbytes == 17_547_264
    assert not caplog.text


def test_one_float32_file_with_unpacked_experts(tmp_path):
    stored = all_tensors(K3)
    tensors = {name: array.astype(np.float32) for name, array in stored.items() if array.dtype != np.uint8}
    for name in (name.removesuffix("_packed") for name in stored if name.endswith("_packed")):
        tensors[name] = decode_mxfp4(stored[name + "_packed"], stored[name + "_scale"])
    close(quiet(single_file(tmp_path / "f32", tensors)).logits(ids()).logits, expected()["prompt37.logits"], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["original", "int8"])
def test_packed_backbone_matrices(tmp_path, backbone):
    rng, packed, unpacked = np.random.default_rng(0), all_tensors(K3), all_tensors(K3)
    for layer in range(1, 9):
        for part in ("routed_expert_up_proj", "shared_experts.down_proj"):
            name = f"{LAYER}.{layer}.block_sparse_moe.{part}.weight"
            codes, scales = rng.integers(0, 256, (56, 32), np.uint8), rng.integers(115, 118, (56, 2), np.uint8)
            del packed[name]
            packed |= {name + "_packed": codes, name + "_scale": scales}
            unpacked[name] = decode_mxfp4(codes, scales)
    config, weights = load_weights(single_file(tmp_path / "unpacked", unpacked))
    truth = jax.jit(forward, static_argnums=0)(config, weights, ids("prompt5")).logits
    logits = quiet(single_file(tmp_path / "packed", packed), backbone=backbone).logits(ids("prompt5")).logits
    error = np.abs(logits - truth)
    assert error.max() < 1e-3 if backbone == "original" else 1e-3 < np.median(error) < 0.3


def test_a_read_only_hub_cache_of_symbolic_links(tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--tiny"
    shutil.copytree(K3, repository / "blobs")
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    for path in K3.iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    snapshot.chmod(0o555)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    before = {path: path.lstat().st_mtime_ns for path in repository.rglob("*")}
    result = quiet("someone/tiny", backbone="int8").logits(ids())
    np.testing.assert_array_equal(result.logits, quiet(backbone="int8").logits(ids()).logits)
    assert {path: path.lstat().st_mtime_ns for path in repository.rglob("*")} == before
    with pytest.raises(K3Error, match="kimi-k3 download someone/else"):
        quiet("someone/else")


def test_fp8_is_not_called_corrupt(folder):
    shard(folder, 2).write_bytes(shard(folder, 2).read_bytes().replace(b'"BF16"', b'"F8_E"', 1))
    with pytest.raises(K3Error, match="is F8_E, a type that is not read"):
        quiet(folder)
