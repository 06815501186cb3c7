import itertools

import numpy as np
import pyarrow.parquet as pq
import pytest
from studies import corpus
from tiny import K3, ids, quiet

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate
from kimi_k3.experiments.ablation.scan import scan_arms
from kimi_k3.experiments.ablation.schedule import cheapest
from kimi_k3.experiments.bench import synthetic

EXPERT_BYTES = 3 * 64 * 32 * 17 // 32


def test_the_arms_of_a_scan():
    assert len(scan_arms(synthetic.K3, ["k=4"], 1, None)[1]) == 92
    steps, arms = scan_arms(synthetic.K3, ["random,quantize=dense:int4"], 48, "k=8")
    assert arms == {name: ["k=8", name] for name in ("random@0-47,quantize=dense:int4@0-47", "random@48-92")}
    assert [(step["first"], step["last"]) for step in steps["random,quantize=dense:int4"]] == [(0, 47), (48, 92)]


def test_the_cheapest_schedule_is_that_of_a_full_search():
    costs, ks, sizes = np.random.default_rng(0).random((4, 3)), np.arange(2, 5), [2, 3, 3, 1]
    for experts in (18, 25, 31):
        allowed = (own for own in itertools.product(ks, repeat=4) if np.dot(own, sizes) <= experts)
        assert tuple(cheapest(list(costs), ks, sizes, experts)[0]) == min(
            allowed, key=lambda own: costs[range(4), np.array(own) - 2].sum()
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 1000}, "from a scan"),
        ({"budget": 1000, "scan": "k=2"}, "must be from"),
        ({"budget": 1000, "scan": "share=0.5"}, "a scan of a k below 4"),
        ({"scan": "k@1=2"}, "leave out the @"),
        ({"scan": "numerics=approx"}, "no meaning by layer"),
        ({"scan": "k=2", "scan_layers": 0}, "from 1 to 9"),
    ],
)
def test_mistakes_are_refused_before_the_sweep(tmp_path, options, message):
    with pytest.raises(K3Error, match=message):
        ablate(K3, [ids(), ids()], out=tmp_path / "out", progress=False, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_scan_and_then_a_schedule_that_is_measured_on_other_documents(tmp_path):
    documents = [ids("prompt150")[start:][:37] for start in range(0, 100, 25)]
    options = {"corpus": corpus(tmp_path, documents), "out": tmp_path / "out", "scan": "k=1", "progress": False}
    scan = ablate(K3, **options)
    layers = scan.summary["token_layers"]
    assert layers["computed"] / layers["if_alone"] <= 0.6 and (scan.out / "scan.png").exists()

    result = ablate(K3, **options, budget=20 * EXPERT_BYTES)
    schedule, rows = result.summary["schedule"], pq.read_table(scan.out / "positions.parquet").to_pylist()
    assert result.summary["waves"] == 1
    assert [(arm["name"], arm["expert_bytes_per_token"] / EXPERT_BYTES) for arm in schedule["arms"]] == [
        ("k=4", 32),
        ("schedule", 20),
        ("k=2", 16),
        ("k=3", 24),
    ]
    costs = [
        sum(row["kl"] for row in rows if row["arm"] == f"k@{n}=1" and row["document"] % 2 == 0) for n in range(1, 9)
    ]
    ks = [step["k"] for step in schedule["layers"]]
    assert sorted(ks) == [ks[n] for n in np.argsort(costs)]
    logits = [run.logits.astype(np.float64) for run in quiet().logits_batch(documents[1::2], policy=schedule["terms"])]
    nll = [
        np.log(np.exp(own).sum(axis=1))[:-1] - own[range(36), d[1:]]
        for own, d in zip(logits, documents[1::2], strict=True)
    ]
    assert np.log(schedule["arms"][1]["perplexity"]) == pytest.approx(np.mean(nll), abs=1e-3)
    assert ablate(K3, **options).summary["schedule"]["terms"] == schedule["terms"]
