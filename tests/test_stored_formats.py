"""What the first release stored opens whole. The samples are never made again; a new version adds its own."""

import shutil
import tarfile

import numpy as np
import pytest
from installs import assert_same_bits
from safetensors import safe_open
from safetensors.numpy import load_file
from tiny import DATA, K3, by_number, close, expected, ids, quiet

from kimi_k3.experiments import ablate, rank_experts
from kimi_k3.experiments.nano.recipe import Recipe
from kimi_k3.experiments.nano.train import train
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.offload import download
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.parts import State
from kimi_k3.offload.runner.spec import ARITHMETIC
from kimi_k3.terms import parse_policy


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(DATA / "formats-v1.tar.xz") as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    return tmp_path / "stored"


@pytest.fixture
def install(stored, hub):
    """The sample leaves out the bytes that k3-tiny has. They are put where its ledger says that they are."""
    found = Install.find(folder := stored / "install")
    for name, entry in found.ledger.entries().items():
        if partial := found.partial(name):
            whole, held = (K3 / name).read_bytes(), bytearray(entry.size)
            for part in found.ledger.overlapping(name):
                if part.state == State.PRESENT:
                    held[part.start : part.stop] = whole[part.start : part.stop]
            partial.write_bytes(held)
        elif entry.role:
            shutil.copy(K3 / name, folder)
    download(folder, stream=True, progress=False)
    return folder


def test_an_install_and_its_int8_copy(stored, install, hub):
    assert_same_bits(install)
    assert hub.range_bytes() == 0
    quiet(install, backbone="int8").logits([1])
    [sample] = (stored / "int8").iterdir()
    [built] = stored.parent.glob(f"home/int8-v1/*/{sample.name}")
    assert built.read_bytes() == sample.read_bytes()


@pytest.mark.parametrize("sample", ["state", "state-v2"])
def test_saved_state(stored, install, sample):
    with tarfile.open(DATA / "state-v2.tar.xz") as archive:
        archive.extractall(stored, filter="data")
    model = quiet(install, kernels="jax")
    assert model.load_state(stored / sample) == [{"role": "user", "content": "Hello"}]
    greedy = expected()["prompt5.greedy_ids"].tolist()
    result = model.generate([*ids("prompt5"), *greedy[:2]], max_tokens=4, ignore_eos=True, reuse=True)
    assert (result.stats.cached_tokens, result.token_ids) == (6, greedy[2:6])


def test_an_unfinished_sweep(stored, install, capsys):
    options = {"corpus": stored / "corpus.jsonl", "top_k": 2, "kernels": "jax"}
    fresh = ablate(install, out=stored / "fresh", progress=False, **options)
    resumed = ablate(install, out=stored / "sweep", **options)
    assert "at layer 3" in capsys.readouterr().err
    assert [own["version"] for own in resumed.summary["arithmetic"]] == [1, ARITHMETIC]
    for name in ("kl_mean", "expert_bytes_per_token"):
        close(resumed.summary["arms"][1][name], fresh.summary["arms"][1][name], 1e-4)


def test_the_streams_of_another_process(stored):
    arrays = Store(stored / "follower").streams(1, "0a1b2c3d")
    assert [array.tolist() for array in arrays] == [[[number] * 3] * 2 for number in range(11)]


def test_logits_a_trace_and_a_mask(stored):
    model, truth = quiet(), expected()
    model.logits(ids("prompt5")).save(stored / "new")
    old, new = (load_file(stored / name) for name in ("logits.safetensors", "new"))
    new["expert_ids"], new["expert_weights"] = by_number(new["expert_ids"], new["expert_weights"])  # as in version 1
    for name, values in old.items():
        close(new[name], values, 1e-3)
    assert (
        safe_open(stored / "new", "np").metadata().keys()
        >= safe_open(stored / "logits.safetensors", "np").metadata().keys()
    )
    ranking = rank_experts(stored / "trace.parquet", model.config)
    for layer, routed in enumerate(truth["prompt5.router_ids"], 1):
        assert set(np.unique(routed)) <= set(ranking[layer][: 6 * 4])
    assert len(parse_policy(f"mask={stored / 'mask.json'}").masked) == 8 * 8


@pytest.mark.slow
def test_an_unfinished_training_run(stored):
    recipe, steps = Recipe(layers=2, width=2, block_size=1, experts=1, top_k=1, steps=4, batch=1, length=16), {}
    trained = train(stored / "training-corpus", stored / "training", recipe, save_every=2, report=steps.__setitem__)
    assert list(steps) == [4]
    assert np.isfinite(quiet(trained).logits([1]).logits).all()
