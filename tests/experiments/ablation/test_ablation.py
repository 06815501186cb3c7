import json
import signal
import subprocess
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
import pytest
from command import kimi
from studies import corpus, positions
from tiny import DATA, K3, NAMES, close, expected, ids, quiet, with_room_for

from kimi_k3 import Edit, K3Error, Scores, TopK, weigh
from kimi_k3.experiments import ablate
from kimi_k3.experiments.ablation.forks import repetition_rate
from kimi_k3.experiments.sweep import waves
from kimi_k3.offload.checkpoint import index as index
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.terms import parse_policy

CONFIG = open_checkpoint(K3).config
DOCUMENTS = [ids("prompt150"), ids("prompt37"), ids("prompt5"), [9]]
LONG_DOCUMENTS = [np.resize(ids("prompt150"), 250), *DOCUMENTS[1:]]  # with room for 256 rows, the first is alone
EXPERT_BYTES = 3 * 64 * 32 * 17 // 32


def log_softmax(logits):
    return logits.astype(np.float64) - np.log(np.exp(logits.astype(np.float64)).sum(-1, keepdims=True))


@pytest.mark.parametrize("name", NAMES)
def test_the_figures_are_those_of_the_oracles_logits(tmp_path, monkeypatch, name):
    monkeypatch.setattr(index, "HEAD_ROWS", 100)  # so that the vocabulary is reduced in slices
    prompt, truth = ids(name=name), expected(name)
    result = ablate(DATA / name, corpus(tmp_path, [prompt]), out=tmp_path / "out", top_k=[1, 2], progress=False)
    base = log_softmax(truth["prompt37.logits"])
    for arm, key in zip(result.summary["arms"], ["logits", "logits_top2", "logits_top1"], strict=True):
        own = log_softmax(truth[f"prompt37.{key}"])
        kl = np.sum(np.exp(base) * (base - own), axis=-1)
        close([arm[f"kl_{n}"] for n in ("mean", "median", "max")], [kl.mean(), np.median(kl), kl.max()], 1e-4)
        close(np.log(arm["perplexity"]), -own[np.arange(36), prompt[1:]].mean(), 1e-4)
        assert arm["top1_agreement"] == np.mean(own.argmax(-1) == base.argmax(-1))


@pytest.mark.slow
def test_an_arm_depends_on_no_other_and_a_copy_of_the_baseline_is_exactly_it(tmp_path):
    def own_routing(config, scores):
        chosen = jax.lax.top_k(scores.selection, config.moe.top_k)[1]
        return chosen, weigh(config, scores, chosen)

    path, arms = corpus(tmp_path, DOCUMENTS, "aabb"), {"copy": own_routing, "random": "random", "half": "share=0.5"}
    many = ablate(K3, path, out=tmp_path / "many", top_k=[2, 6], arms=arms, generate=6, progress=False)
    few = ablate(K3, path, out=tmp_path / "few", top_k=[2], arms=["random"], progress=False)
    for name in ("k=4", "k=2", "random"):
        assert positions(many, name) == positions(few, name)
    figures = {arm["name"]: arm for arm in many.summary["arms"]}
    assert [figures["copy"][key] for key in ("kl_max", "top1_agreement", "perplexity_difference")] == [0, 1, 0]
    low, high = figures["k=2"]["kl_mean_interval"]
    assert 0 < low < figures["k=2"]["kl_mean"] < high
    assert figures["k=6"]["expert_bytes_per_token"] == 8 * 6 * EXPERT_BYTES
    assert 1 < figures["half"]["expert_bytes_per_token"] / (8 * EXPERT_BYTES) <= 2
    assert [figures["k=2"]["domains"][domain]["positions"] for domain in "ab"] == [187, 6]
    assert many.summary["disk_bytes"] < sum(path.stat().st_size for path in K3.glob("model-*"))

    rows = {row["arm"]: row for row in many.tables["generations"].to_pylist() if row["document"] == 2}
    alone = quiet().generate(ids("prompt5"), max_tokens=6, top_k=2, ignore_eos=True).token_ids
    assert (rows["k=2"]["token_ids"], rows["copy"]["first_fork"]) == (alone, None)
    fork = np.flatnonzero(expected()["prompt5.greedy_ids"][:6] != alone)[0]
    assert rows["k=2"]["first_fork"] == fork
    close(rows["k=2"]["fork_margin"], expected()["prompt5.greedy_margin"][fork], 1e-3)


def test_repetition():
    assert (repetition_rate([1, 2, 3, 4, 5]), repetition_rate([1, 2] * 4), repetition_rate([1])) == (0, 0.6, 0)


def choose(terms, layer=1):
    affinity = jnp.array([[0.8, 0.6, 0.4, 0.2] + [0.01] * 28])
    chosen, weights = parse_policy(terms)(CONFIG, Scores(affinity, affinity, jnp.int32(layer)))
    return {e: round(w, 4) for e, w in zip(chosen[0].tolist(), weights[0].tolist(), strict=True) if w}


@pytest.mark.parametrize(
    ("terms", "layer", "routes"),
    [
        ("k=2,renormalize=off", 1, {0: 0.4, 1: 0.3}),
        ("share=0.6", 1, {0: 0.5714, 1: 0.4286}),
        ("k@1-3=1", 3, {0: 0.8}),
        ("k@1-3=1", 4, {0: 0.4, 1: 0.3, 2: 0.2, 3: 0.1}),
        ("K=2, mask=1:0+2:1", 1, {1: 0.6, 2: 0.4}),
    ],
)
def test_the_terms_of_an_arm(terms, layer, routes):
    assert choose(terms, layer) == routes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arms": ["k=two"]}, "not a term"),
        ({"arms": ["k=4,k=8"]}, "sets k twice"),
        ({"top_k": 2.5}, "not 2.5"),
        ({"read_ahead": "off"}, "True or False"),
        ({"arms": ["k@5-9=2"]}, "not a range within 0-8"),
        ({"arms": ["mask=0:1"]}, "does not have"),
        ({"arms": ["k=32,mask=1:1"]}, "fewer than 32"),
        ({"arms": ["mask=absent.json"]}, "could not be read"),
        ({"arms": ["share=0"]}, "share must be"),
        ({"arms": {"flat": lambda config, scores: scores.affinity}}, "must return integer ids"),
        ({"arms": {"k=4": TopK(3)}}, "Two different arms"),
        ({"top_k": [33]}, "from 1 to 32"),
        ({"memory": "1MB"}, "minimum is"),
    ],
)
def test_a_bad_arm_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(K3Error, match=message):
        ablate(K3, corpus(tmp_path, DOCUMENTS), out=tmp_path / "out", progress=False, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("shift", "scale", "message"),
    [(99, 1, "expert outside"), (99, np.nan, "expert outside"), (0, np.nan, "weight that is NaN")],
)
def test_a_policy_that_goes_wrong_is_named_as_the_cause(tmp_path, shift, scale, message):
    def policy(config, scores):
        chosen, weights = TopK()(config, scores)
        return chosen + shift, weights * scale

    with pytest.raises(K3Error, match=message):
        ablate(K3, corpus(tmp_path, [ids()]), out=tmp_path / "out", arms={"own": policy}, progress=False)


def test_other_settings_and_other_peoples_folders_are_refused(tmp_path):
    path, out = corpus(tmp_path, [[1, 2, 3]]), tmp_path / "out"

    def policy(k):
        return {
            "mine": lambda config, scores: TopK(2)(config, Scores(scores.affinity, k * scores.selection, scores.layer))
        }

    first = ablate(K3, path, out=out, arms=policy(2.0), progress=False)
    assert ablate(K3, path, out=out, arms=policy(2.0), progress=False).summary["arms"] == first.summary["arms"]
    with pytest.raises(K3Error, match="differs in: arms"):
        ablate(K3, path, out=out, arms=policy(-2.0), progress=False)
    with pytest.raises(K3Error, match="differs in: corpus"):
        ablate(K3, path, out=out, arms=policy(2.0), seq_len=2, progress=False)
    with pytest.raises(K3Error, match="not empty"):
        ablate(K3, path, out=tmp_path, progress=False)


KILLED = """
import os, sys
from kimi_k3.experiments.sweep import resuming
from kimi_k3.experiments import ablate
from kimi_k3.experiments.sweep import store
from kimi_k3.experiments.sweep import waves

resuming.SAVE_SECONDS, plan, add_part, parts = 0, waves.plan_one_use, store.Store.add_part, []
waves.plan_one_use = lambda needs, *rest: plan(needs, *rest) if needs.least_rows <= 256 else None

def dying(*args):
    add_part(*args)
    parts.append(None)
    if len(parts) == 13:  # in the second wave, between a layer's results and the save that would cover them
        os.kill(os.getpid(), 9)

store.Store.add_part = dying
ablate(sys.argv[1], sys.argv[2], out=sys.argv[3], top_k=[2], numerics="approx", progress=False)
"""


@pytest.mark.slow
def test_a_killed_sweep_resumes_to_the_same_bits(tmp_path):
    path, out = corpus(tmp_path, LONG_DOCUMENTS), tmp_path / "out"
    assert subprocess.run([sys.executable, "-P", "-c", KILLED, K3, path, out]).returncode == -signal.SIGKILL
    run = kimi("ablate", "--model", K3, "--corpus", path, "--out", out, "--top_k", 2, "--numerics", "approx", "--json")
    assert "Resuming after 1 of 4 documents, at layer 3" in run.err
    whole = ablate(K3, path, out=tmp_path / "whole", top_k=[2], numerics="approx", progress=False)
    assert json.loads(run.out)["arms"] == whole.summary["arms"]
    assert pq.read_table(out / "positions.parquet") == pq.read_table(whole.out / "positions.parquet")


def test_a_small_budget_takes_more_waves(tmp_path, monkeypatch):
    """Short documents count as their tokens."""
    monkeypatch.setattr(waves, "plan_one_use", with_room_for(256))
    path = corpus(tmp_path, [*LONG_DOCUMENTS, *[ids("prompt5")] * 20])
    assert ablate(K3, path, out=tmp_path / "out", top_k=[4], device="cpu", progress=False).summary["waves"] == 2


def test_a_policy_whose_settings_change_between_calls_is_traced_again(tmp_path):
    @dataclass
    class Mine:
        k: int

        def __call__(self, config, scores):
            ids, _ = TopK()(config, scores)
            return ids, weigh(config, scores, ids, keep=np.arange(4) < self.k)

    path, policy, kls = corpus(tmp_path, DOCUMENTS[:1]), Mine(0), []
    for policy.k in (2, 4):
        result = ablate(K3, path, out=tmp_path / str(policy.k), arms={"mine": policy}, progress=False)
        kls.append(result.summary["arms"][1]["kl_mean"])
    assert kls[0] > 0.01
    assert kls[1] < 1e-9


def test_a_refused_policy_leaves_its_folder_free_even_inside_the_corpus(tmp_path):
    (folder := tmp_path / "texts").mkdir()
    corpus(folder, DOCUMENTS[:1])
    wrong = {"wrong": lambda config, scores: (TopK()(config, scores)[0] + 99, TopK()(config, scores)[1])}
    with pytest.raises(K3Error, match="outside"):
        ablate(K3, folder, out=folder / "out", arms=wrong, progress=False)
    first, again = (ablate(K3, folder, out=folder / "out", top_k=2, progress=False) for _ in "12")
    assert first.summary["arms"] == again.summary["arms"]


@pytest.mark.slow
def test_arms_with_edits_and_a_baseline_with_a_policy(tmp_path):
    zero, path = Edit.zero("shared_out@2-3"), corpus(tmp_path, [ids()[:20]])
    arms = {"same": Edit("mlp_out@1", lambda value, at: value), "zero": zero, "both": ["k=1", zero]}
    result = ablate(K3, path, out=tmp_path / "out", arms=arms, policy="k=2", progress=False)
    assert [(arm["name"], arm["top_k"]) for arm in result.summary["arms"]] == [
        ("k=2", 2),
        ("same", 2),
        ("zero", 2),
        ("both", 1),
    ]
    assert result.summary["arms"][1]["kl_mean"] == 0
    for arm, k in (2, 2), (3, 1):
        assert (
            positions(result, result.summary["arms"][arm]["name"])["top1"]
            == quiet().logits(ids()[:20], top_k=k, edits=zero).logits.argmax(1).tolist()
        )
    with pytest.raises(K3Error, match="differs in: arms"):
        ablate(K3, path, out=result.out, arms=arms | {"zero": Edit.zero("shared_out@2-3", index=0)}, policy="k=2")
