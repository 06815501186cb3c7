"""Work that the first release left on the disk is taken up where it stopped, through the public API alone."""

import hashlib
import json
import shutil

import jax
import numpy as np
import pytest
from cluster import together
from command import kimi
from hub import ID
from samples import CLAIMED, PRESENT, assert_holds, refill, stamps, tables, unpack
from tiny import K3, close, expected, ids

from kimi_k3 import weigh
from kimi_k3.experiments import ablate, routing, verify
from kimi_k3.offload import download, load

EXPERT_BYTES, EXPERTS = 3 * 64 * 32 * 17 // 32, 8 * 32


def without_bias(config, scores):
    _, chosen = jax.lax.top_k(scores.affinity, config.moe.top_k)
    return chosen, weigh(config, scores, chosen)


ARMS = {
    "mask": "mask=mask.json",
    "share": "share=0.7",
    "terms": "k=3,k@2-4=2,renormalize=off,mask=3:17+5:2",
    "random": "random=1",
    "own": without_bias,
}
STUDIES = {
    "ablate": (ablate, {"arms": ARMS, "generate": 2}),
    "verify": (verify, {"arms": ["approx+int8", "float64", "decoding"]}),
    "routing": (routing, {}),
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack("formats-v1.tar.xz", tmp_path / "stored"))
    return tmp_path / "stored"


@pytest.fixture
def install(stored, hub):
    """The model of every sample: an install's fingerprint goes by hashes, and so is the same on every machine."""
    refill(stored / "install")
    download(stored / "install", stream=True, progress=False)
    return stored / "install"


def assert_same_tables(new, old):
    """The samples are from one processor, and another rounds otherwise.

    So an `approx` arm is held only to the size of its error, and the random arm, which is seeded by its scores' bits,
    likewise. A difference of perplexities may be all rounding, and is held through the perplexities themselves.
    The first release's intervals were too narrow, and are not held. Nor are its pinned cache and its loyalty.
    """
    for name, table in old.items():
        assert new[name].schema.metadata[b"format"] == table.schema.metadata[b"format"]
        assert new[name].select(table.column_names).schema == table.schema, name
        columns = [column for column in table.column_names if not column.startswith("perplexity_difference")]
        columns = [column for column in columns if "resampled" in table.column_names or "_interval" not in column]
        columns = [column for column in columns if column != "loyalty"]
        listed = (own.select(columns).to_pylist() for own in (new[name], table))
        rows = [[row for row in own if not row.get("arm", "").startswith(("approx", "random"))] for own in listed]
        rows = [[row for row in found if row.get("policy") != "pinned"] for found in rows]
        assert_holds(*rows, 2e-3, name)
    if "positions" in old:
        errors = [np.mean(own["positions"]["logit_error"].to_numpy()) for own in (new, old)]
        assert errors[0] == pytest.approx(errors[1], rel=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_a_study_that_stopped_in_its_second_wave_and_one_that_finished(stored, install, name):
    study, options = STUDIES[name]

    def run(out):
        return study("install", "corpus.jsonl", out=out, kernels="jax", device="cpu", progress=False, **options)

    fresh, finished = run(stored / "fresh"), stored / "finished" / name
    summary = json.loads((finished / "summary.json").read_text())
    assert summary.keys() <= fresh.summary.keys()
    assert_same_tables(tables(fresh.out), tables(finished))

    for out, waves in (stored / "unfinished" / name, 2), (finished, 1):
        before = stamps(out.glob("progress/*.parquet"))
        result = run(out)
        assert before and stamps(before) == before  # a layer that is computed again is written again
        assert result.summary["waves"] == waves
        assert_same_tables(tables(out), tables(fresh.out))
    assert [result.summary[key] for key in ("disk_bytes", "seconds")] == [summary["disk_bytes"], summary["seconds"]]


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="several processes need jax 0.10")
def test_a_sweep_that_two_processes_left(stored, install):
    fresh = ablate(install, "corpus.jsonl", out="fresh", top_k=2, kernels="jax", device="cpu", progress=False)
    out = stored / "unfinished/process0"
    before = stamps(out.glob("progress/*.parquet"))
    flags = ["--model", install, "--corpus", "corpus.jsonl", "--top_k", 2, "--kernels", "jax", "--device", "cpu"]
    runs = together([["ablate", *flags, "--out", f"unfinished/process{process}"] for process in (0, 1)])
    assert [run.status for run in runs] == [0, 0], runs
    assert before and stamps(before) == before
    assert_same_tables(tables(out), tables(fresh.out))


def test_a_full_download_that_was_killed(stored, hub):
    parts = refill(folder := stored / "installs/full")
    assert {CLAIMED, PRESENT} < {state for *_, state in parts}
    found = download(folder, progress=False)
    assert (found.whole_shards, found.missing_bytes, found.streaming) == (12, 0, False)
    assert hub.range_bytes() == sum(stop - start for _, start, stop, state in parts if state != PRESENT)
    for shard in K3.glob("model-*"):
        assert (folder / shard.name).read_bytes() == shard.read_bytes()


def test_one_hosts_share(stored, hub):
    refill(folder := stored / "installs/share")
    result = load(folder, kernels="jax", progress=False).logits(ids("prompt5"))
    close(result.logits, expected()["prompt5.logits"], 1e-3)
    lacking = {(layer, e) for layer, chosen in enumerate(result.expert_ids) for e in chosen.flat if e % 2 == 0}
    assert hub.range_bytes() == len(lacking) * EXPERT_BYTES
    report = json.loads(kimi("doctor", "--model", folder, "--deep", "--json").out)
    assert (report["share"], report["damaged"]) == ([2, 1], [])
    assert report["missing_experts"] == EXPERTS // 2 - len(lacking)


def test_a_bounded_streaming_install(stored, hub):
    refill(folder := stored / "installs/bounded")
    found = download(folder, stream=True, progress=False)
    assert (found.repository, found.disk_cache_bytes, hub.range_bytes()) == (ID, 20 * EXPERT_BYTES, 0)
    assert found.missing_experts == EXPERTS - 20
    close(load(folder, kernels="jax", progress=False).logits(ids()).logits, expected()["prompt37.logits"], 1e-3)
    assert download(folder, stream=True, progress=False).missing_experts == EXPERTS - 20


def test_an_int8_copy_that_lacks_some_layers(stored, install, home):
    digest = hashlib.sha256(bytes(install.resolve())).hexdigest()[:16]
    copy = shutil.copytree(stored / "int8-layers", home / "int8-v1" / f"install-{digest}")
    before = stamps(copy.iterdir())
    resumed, fresh = (load(model, backbone="int8", progress=False).logits(ids("prompt5")) for model in (install, K3))
    assert stamps(before) == before and len(list(copy.glob("*.safetensors"))) == 10
    assert resumed.logits.tobytes() == fresh.logits.tobytes()


def test_saved_state_with_an_image(stored, install):
    model = load(install, kernels="jax", device="cpu", progress=False)
    assert model.load_state(stored / "state-image") is None
    options = {"images": [K3 / "image.png"], "max_tokens": 3}
    resumed, fresh = (model.generate([*ids("image"), 5], reuse=reuse, **options) for reuse in (True, False))
    assert (resumed.stats.cached_tokens, resumed.token_ids) == (15, fresh.token_ids)
