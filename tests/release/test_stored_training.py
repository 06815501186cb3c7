"""Version 1 of `train`'s folder and of an adapter opens, and so does saved state that has a policy's state."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from samples import MACHINE, refill, unpack
from sited import assert_agree
from tiny import close, ids, quiet

from kimi_k3 import StatefulPolicy, weigh
from kimi_k3.experiments import train, write_report
from kimi_k3.offload import download, load

pytestmark = pytest.mark.slow
MATRIX = "layers.8.self_attn.o_proj"


def run_training(out):
    """This made the samples. The unfinished one stopped after its second step."""
    return train("install", "corpus.jsonl", lora=MATRIX, rank=2, steps=4, arm="k=2", distill=True, out=out, **MACHINE)


def counting(config, scores, uses):
    _, chosen = jax.lax.top_k(scores.selection + 0.1 * uses, config.moe.top_k)
    return chosen, weigh(config, scores, chosen), uses.at[chosen[0]].add(1)


def with_adapter_and_policy():
    """`state` has its prefix cache after the first 20 tokens of `ids()`."""
    return load("install", adapter="finished", policy=StatefulPolicy(counting, np.zeros(32, np.float32)), **MACHINE)


@pytest.fixture
def stored(tmp_path, monkeypatch, hub):
    unpack("formats-v1.tar.xz", tmp_path, only=("install/", "corpus.jsonl"))
    monkeypatch.chdir(unpack("training-v1.tar.xz", tmp_path))
    refill(tmp_path / "install")
    download("install", stream=True, progress=False)
    return tmp_path


def factors_in(out):
    return load_file(out / "adapter" / "adapter_model.safetensors")


def test_a_run_that_stopped_goes_on_to_the_finished_adapter(stored):
    steps = run_training("unfinished").tables["steps"]
    assert steps["step"].to_pylist() == [1, 2, 3, 4]
    assert steps["seconds"].to_pylist()[:2] == pytest.approx([0.281829, 0.137707], abs=1e-6)  # as they were stored
    assert_agree(factors_in(stored / "unfinished"), factors_in(stored / "finished"), 1e-3)


def test_a_finished_run_gives_its_adapter_and_its_report(stored):
    a, b = (array for _, array in sorted(factors_in(stored / "finished").items()))
    close(quiet(adapter="finished").weight(MATRIX) - quiet().weight(MATRIX), b @ a, 1e-7)
    assert abs(b @ a).max() > 1e-5
    assert (write_report(["finished"], out="paper").out / "training.pdf").exists()


def test_saved_state_has_the_policys_state(stored):
    model = with_adapter_and_policy()
    model.load_state("state")
    resumed, fresh = (model.generate(ids(), max_tokens=3, ignore_eos=True, reuse=reuse) for reuse in (True, False))
    assert resumed.stats.cached_tokens == 20
    close(np.array(resumed.logprobs), np.array(fresh.logprobs), 1e-4)
