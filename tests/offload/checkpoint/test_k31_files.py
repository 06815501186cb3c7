"""Kimi K3.1's files: the indexer's tensors, its download, and the release's sizes."""

import gzip
import json
from types import SimpleNamespace

import numpy as np
import pytest
from hub import ID
from installs import install
from tiny import K31, LAYER, all_tensors, quiet, single_file

from kimi_k3 import Config, K3Error, experiments
from kimi_k3.experiments.bench import synthetic
from kimi_k3.experiments.bench.opening import write_hollow
from kimi_k3.offload.checkpoint.folder import shards_of_layers
from kimi_k3.offload.checkpoint.rounded import RoundedCopy
from kimi_k3.offload.hub.repository import Repository
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.schema import VISION_PREFIXES

INDEXER = ("wq_b.weight", "wk.weight", "k_norm.weight", "k_norm.bias", "weights_proj.weight")
SPARSE_LAYER = open_checkpoint(K31).config.layers_of("dsa")[0]


@pytest.mark.parametrize("tensor", INDEXER)
def test_a_missing_indexer_tensor_is_refused_by_name(tmp_path, tensor):
    tensors = all_tensors(K31)
    del tensors[name := f"{LAYER}.{SPARSE_LAYER}.self_attn.indexer.{tensor}"]
    folder = single_file(tmp_path / "lacking", tensors, K31)
    for layers in (None, SPARSE_LAYER + 1):
        with pytest.raises(K3Error, match=f"No shard holds {name}"):
            quiet(folder, layers=layers)


@pytest.mark.parametrize("backbone", ["int8", "mxfp4"])
def test_the_indexer_is_not_rounded(backbone):
    original = open_checkpoint(K31).index
    source = RoundedCopy(original, K31, backbone).source
    assert {name: (t.dtype, t.shape) for name, t in source.items() if ".indexer." in name} == {
        name: (t.dtype, t.shape) for name, t in original.source.items() if ".indexer." in name
    }
    assert any(name.startswith(f"{LAYER}.{SPARSE_LAYER}.self_attn.q_b_proj.weight_") for name in source)


def test_the_first_layers_and_then_all_are_downloaded(hub):
    hub.serve(K31)
    prompt, sites = np.arange(150), f"index_ids@{SPARSE_LAYER},block_sum@{SPARSE_LAYER}"
    whole = quiet(K31).logits(prompt, capture=sites)
    assert len(prompt) > open_checkpoint(K31).config.indexer.top_k
    install(layers=SPARSE_LAYER + 1, stream=True)
    first = quiet(ID, layers=SPARSE_LAYER + 1).activations(prompt, capture=sites)
    for key, values in whole.captured.items():
        np.testing.assert_array_equal(first.captured[key], values, strict=True)
    install()
    np.testing.assert_array_equal(quiet(ID).logits(prompt).logits, whole.logits)


def test_its_revision_is_pinned(monkeypatch):
    def model_info(self, id, revision, timeout):
        return SimpleNamespace(sha=revision)

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", model_info)
    assert Repository.at("moonshotai/Kimi-K3.1-Pro", None).commit.startswith("d9e99b07")


def weight_map_of(release):
    with gzip.open(release / "model.safetensors.index.json.gz") as file:
        return json.load(file)["weight_map"]


def test_every_name_of_the_release_is_accounted_for(reference):
    weight_map = weight_map_of(reference / "release31")
    config = Config.from_dict(json.loads((reference / "release31/config.json").read_text()))
    ours = synthetic.Pool(config, "original").source
    assert ours.keys() == {name for name in weight_map if not name.startswith(VISION_PREFIXES)}
    shards = json.loads((reference / "release31/shards.json").read_text())
    padding = 69 * 32 * 4  # of A_log
    assert sum(tensor.nbytes for tensor in ours.values()) + padding == sum(shard["data_bytes"] for shard in shards[:94])
    assert shards_of_layers(weight_map, 2) == [shards[number]["file"] for number in (0, 1, 93)]


@pytest.mark.slow
def test_a_checkpoint_of_the_release_size_opens(reference, tmp_path, caplog):
    assert write_hollow(json.loads((reference / "release31/config.json").read_text()), tmp_path) == 497_340 - 168
    assert quiet(tmp_path).runtime.index.expert(92, 895).nbytes == 17_547_264
    assert not caplog.text


@pytest.mark.slow
def test_the_release_plans(reference):
    def bytes_a_wave(study, **options):
        rows = np.ones((16, 512), int)
        plan = study(reference / "release31", rows, plan=True, memory="16GB", device="cpu", **options).summary["plan"]
        return plan["disk_bytes"] / plan["waves"]

    assert bytes_a_wave(experiments.ablate) == pytest.approx(1.56e12, rel=0.01)
    assert bytes_a_wave(experiments.routing, layers=2) == pytest.approx(19.33e9, rel=0.001)
