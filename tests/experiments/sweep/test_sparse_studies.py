"""The studies on K3.1."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from studies import corpus, positions
from tiny import K31, close, expected, ids, quiet

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate, attribute, capture, prune, routing, verify

TRUTH = expected("k31-tiny")
IDS = ids("prompt37", "k31-tiny")


def mean_kl(logits, others):
    p, q = (x - np.logaddexp.reduce(x.astype(np.float64), axis=1, keepdims=True) for x in (logits, others))
    return (np.exp(p) * (p - q)).sum(axis=1)


def test_index_k_as_an_arm_and_as_a_scan(tmp_path):
    arms = {"few": "index_k=5", "dense": "index_k=64", "same": "index_k=16"}
    result = ablate(K31, corpus(tmp_path, [IDS]), arms=arms, scan="index_k=5", out=tmp_path / "out", progress=False)
    for name, key in ("few", "_index5"), ("dense", "_dense"), ("same", ""):
        found = positions(result, name)["kl"]
        close(found, mean_kl(TRUTH["prompt37.logits"], TRUTH[f"prompt37.logits{key}"])[: len(found)], 1e-3)
    described = {arm["name"]: arm for arm in result.summary["arms"]}
    assert [name for name in described if "@" in name] == ["index_k@3=5", "index_k@7=5", "index_k@8=5"]
    assert (described["few"]["index_k"], described["few"]["as_released"]) == ("5@3+7-8", False)
    found = positions(result, "index_k@7=5")["kl"]
    alone = quiet(K31).logits(IDS, policy="index_k@7=5").logits
    close(found, mean_kl(TRUTH["prompt37.logits"], alone)[: len(found)], 1e-3)
    with pytest.raises(K3Error):
        ablate(K31, corpus(tmp_path, [IDS]), arms={"few": "index_k=6"}, out=tmp_path / "out", progress=False)


def test_verify_counts_changed_keys(tmp_path):
    arms = ["kernels", "index_k@8=5", "index_k@8=1000000"]
    result = verify(K31, corpus(tmp_path, [IDS]), arms=arms, out=tmp_path / "out", progress=False)
    rows = {(row["arm"], row["layer"]): row for row in result.tables["layers"].to_pylist()}
    figures = {key: (row["key_sets_changed"], row["keys_lost"]) for key, row in rows.items()}
    assert [figures["kernels", layer] for layer in (2, 3, 8)] == [(None, None), (0, 0), (0, 0)]
    kept = np.minimum(np.arange(6, 38), 16).sum()  # by the reference, for the tokens that have more than 5 keys
    assert figures["index_k@8=5", 8] == (1, (kept - 5 * 32) / kept)
    assert figures["index_k@8=1000000", 8] == (1, 0)
    assert "Key sets changed" in result.text and list(result.out.rglob("keys.*"))


@pytest.mark.slow
def test_the_other_studies(tmp_path):
    path = corpus(tmp_path, [ids("prompt150", "k31-tiny"), IDS])
    routed = routing(K31, path, out=tmp_path / "routes", progress=False)
    assert routed.tables["experts"]["load"].to_numpy().sum() == 187 * 8 * 4
    pruned = prune(K31, routed.out / "mask.json", out=tmp_path / "pruned", progress=False)
    masked = quiet(K31).logits(IDS, policy=f"mask={routed.out / 'mask.json'}")
    close(quiet(pruned.out).logits(IDS).logits, masked.logits, 1e-4)
    assert json.loads((pruned.out / "config.json").read_text())["text_config"]["dsa_config"]["index_topk"] == 16

    captured = capture(K31, path, sites="index_ids@3,index_scores@3", out=tmp_path / "captures", progress=False)
    shards = [load_file(file) for file in sorted(captured.out.rglob("*.safetensors"))]
    kept, scores = (np.concatenate([s[key] for s in shards if key in s]) for key in ("index_ids@3", "index_scores@3"))
    np.testing.assert_array_equal(kept[150:], TRUTH["prompt37.index_ids"][0])
    close(scores[150:, :37], TRUTH["prompt37.index_scores"][0], 2e-4)
    assert np.isneginf(scores[150:, 37:]).all()

    why = attribute(K31, prompt=IDS.tolist(), target=5, out=tmp_path / "why", progress=False)
    assert np.isfinite(why.tables["heads"]["estimate"]).all()


def test_an_index_k_that_can_drop_nothing_gets_a_warning(tmp_path, caplog):
    arms = ["index_k=11", "index_k=12", "index_k=64"]
    ablate(K31, corpus(tmp_path, [IDS[:12]]), arms=arms, plan=True, progress=False)
    assert "changes nothing in the arm index_k=12 and 1 more" in caplog.text
    caplog.clear()
    ablate(K31, corpus(tmp_path, [IDS]), arms=arms, plan=True, progress=False)
    assert "changes nothing" not in caplog.text
    routing(K31, corpus(tmp_path, [IDS]), layers=3, policy="index_k=2", plan=True, progress=False)
    assert "changes nothing" in caplog.text
