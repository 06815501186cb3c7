"""What commit 20bc4ac stored opens, through the public API alone. `samples.STUDIES` has the calls that made it."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file
from samples import MACHINE, STUDIES, assert_holds, refill, run_study, run_tasks, stamps, tables, unpack
from tiny import K3, add_tokenizer, close, expected, ids

from kimi_k3 import Capture, K3Error
from kimi_k3.experiments import prune, rank_experts, routing, verify, write_report
from kimi_k3.experiments.nano.recipe import Recipe
from kimi_k3.experiments.nano.train import train
from kimi_k3.offload import download, load

# What the model computed, by table. The figures that are derived from it may be corrected by a later release.
MEASURED = {
    "ablate": {"positions": ["arm", "document", "position", "token", "nll", "kl"]},
    "functions": {"positions": ["arm", "document", "position", "token", "nll", "kl"]},
    "scan": {"positions": ["arm", "document", "position", "token", "nll", "kl"]},
    "verify": {"positions": ["arm", "document", "position", "token", "nll", "kl"]},
    "routing": {"trace": ["document", "domain", "position", "token", "layer", "ids", "weights", "saliency"]},
    "capture": {"tokens": ["document", "position", "token", "domain", "shard", "row"]},
    "attribute": {"layers": ["layer", "site", "estimate"], "checks": ["estimate", "effect"]},
    "patching": {"patches": ["site", "layer", "position", "estimate"], "checks": ["estimate", "effect"]},
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack("formats-20bc4ac.tar.xz", tmp_path / "stored"))
    return tmp_path / "stored"


@pytest.fixture
def install(stored, hub):
    """The model of every sample. That commit writes an install as the first release did."""
    refill(unpack("formats-v1.tar.xz", stored, only="install/") / "install")
    download("install", stream=True, progress=False)
    return add_tokenizer(stored / "install")


def measured(name, out):
    found = tables(out)
    values = {table: found[table].select(columns).to_pylist() for table, columns in MEASURED[name].items()}
    for shard in out.glob("shard-*"):
        values[shard.name] = {site: array.tolist() for site, array in load_file(shard).items()}
    return values


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in STUDIES if name != "functions"])
def test_a_study_that_stopped_in_its_second_wave_and_one_that_finished(stored, install, name):
    wanted = measured(name, stored / "finished" / name)
    fresh = run_study(name, "fresh")
    assert_holds(measured(name, fresh.out), wanted, 2e-3, "fresh")
    for out in stored.glob(f"*finished/{name}"):
        before = stamps(out.glob("progress/**/*.parquet"))
        result = run_study(name, out)
        assert stamps(before) == before  # a layer that is computed again is written again
        assert result.summary["waves"] == (2 if out.parent.name == "unfinished" else 1)
        assert_holds(measured(name, out), wanted, 2e-3, out.parent.name)


@pytest.mark.slow
def test_a_study_with_a_rounding_function_is_left_alone(stored, install):
    """That commit knew the function by two matrices, so a changed one could pass for it."""
    fresh = run_study("functions", "fresh")
    assert_holds(measured("functions", fresh.out), measured("functions", stored / "finished/functions"), 2e-3, "fresh")
    for out in stored.glob("*finished/functions"):
        before = stamps(out.rglob("[!.]*.*"))
        with pytest.raises(K3Error, match=r"'rounded'.*knew a rounding function too little"):
            run_study("functions", out)
        assert stamps(out.rglob("[!.]*.*")) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", [*STUDIES, "eval"])
def test_a_finished_study_is_drawn_again(stored, name):
    write_report([stored / "finished" / name], out="paper")
    assert "<table" in Path("paper/report.html").read_text()


@pytest.mark.slow
def test_task_scores(stored, install, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    pytest.importorskip("lm_eval")
    wanted = pq.read_table("finished/eval/documents.parquet")
    for out in stored.glob("*finished/eval"):
        before = stamps(out.glob("progress/later/*"))
        documents = run_tasks(out).tables["documents"]
        assert before and stamps(out.glob("progress/later/*")) == before
        assert documents.select(wanted.column_names).to_pylist() == wanted.to_pylist()


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["int8", "mxfp4"])
def test_part_of_a_rounded_copy_with_its_checksums(stored, install, home, backbone):
    digest = hashlib.sha256(bytes(install.resolve())).hexdigest()[:16]
    copy = home / f"{backbone}-v1" / f"install-{digest}"
    unpack("formats-v1.tar.xz", stored, only="int8")
    for part in {"int8": ["int8", "int8-layers", "int8-checksums"], "mxfp4": ["mxfp4"]}[backbone]:
        shutil.copytree(part, copy, dirs_exist_ok=True)
    before = stamps(copy.iterdir())
    resumed, fresh = (load(model, backbone=backbone, **MACHINE).logits(ids("prompt5")) for model in (install, K3))
    assert stamps(before) == before and len(list(copy.glob("*.safetensors"))) == 10
    assert resumed.logits.tobytes() == fresh.logits.tobytes()


@pytest.mark.slow
def test_a_pruned_checkpoint_that_lacks_some_shards(stored, install):
    before = stamps(stored.glob("pruned/model-*"))
    config = Path("pruned/config.json").read_bytes()
    assert prune(install, "kept.json", out="pruned", progress=False).experts == 4
    assert before and stamps(before) == before and Path("pruned/config.json").read_bytes() == config
    masked = load(install, policy="mask=kept.json", **MACHINE).logits(ids("prompt5"))
    close(load("pruned", **MACHINE).logits(ids("prompt5")).logits, masked.logits, 1e-4)


@pytest.mark.slow
def test_logits_with_captures(stored):
    old = load_file("logits.safetensors")
    sites = ["embedding", "mlp_out@3", "expert_ids@2", "expert_weights@2", "final"]
    new = load(K3, **MACHINE).logits(old["input_ids"], capture=[Capture(site, positions=[0, -1]) for site in sites])
    for site in sites:
        close(new.captured[site], old[site], 1e-3)
    np.testing.assert_array_equal(np.sort(new.expert_ids), old["expert_ids"])
    assert not verify(K3, against="logits.safetensors", max_kl=1e-6, out="checked", **MACHINE).summary["failures"]


@pytest.mark.slow
def test_a_sealed_trace_and_a_mask(stored):
    assert routing(trace="trace.parquet", out="analysed").summary["trace"]["tokens"] == 7
    model = load(K3, policy="mask=mask.json", **MACHINE)
    ranking = rank_experts("trace.parquet", model.config)
    masked = json.loads(Path("mask.json").read_text())["masked"]
    chosen = model.logits(ids()).expert_ids
    for layer, routed in enumerate(expected()["prompt5.router_ids"], 1):
        assert set(routed.flat) <= set(ranking[layer][: 7 * 4])
        assert not np.isin(chosen[layer - 1], masked[str(layer)]).any()


@pytest.mark.slow
def test_a_training_run_with_its_checksums(stored):
    unpack("formats-v1.tar.xz", stored, only="training")  # the run that the checksums are of, and its corpus
    recipe = Recipe(layers=2, width=2, block_size=1, experts=1, top_k=1, steps=4, batch=1, length=16)
    losses = {}
    train("training-corpus", "training", recipe, save_every=2, report=losses.__setitem__)
    assert list(losses) == [4]
