import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from studies import corpus, undrawn
from tiny import K3, close, expected, ids, quiet, replanned

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate, routing
from kimi_k3.experiments.routes import cache_sim, traces
from kimi_k3.experiments.routes.analysis import analyse, file_order_rows
from kimi_k3.experiments.routes.tally import Tally
from kimi_k3.experiments.routes.traces import TraceRows, open_trace
from kimi_k3.experiments.sweep import resuming
from kimi_k3.offload.paging.cache import by_recency
from kimi_k3.offload.runner import loop

DOMAINS = ["<script>alert(1)</script>", "$x^$", "$x^$", "_\x1b[31m中文"]
DOCUMENTS = [ids("prompt150"), ids("prompt37"), ids("prompt5"), ids("prompt37")[::-1]]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routing")
    return routing(K3, corpus(folder, DOCUMENTS, DOMAINS), out=folder / "out", progress=False)


def test_the_trace_is_the_oracles_routing(study):
    rows = pq.read_table(study.out / "trace.parquet", filters=[("document", "=", 0)]).to_pydict()
    chosen, weights = (np.reshape(rows[name], (8, 150, 4)) for name in ("ids", "weights"))
    np.testing.assert_array_equal(np.sort(chosen), expected()["prompt150.router_ids"])
    close(np.take_along_axis(weights, chosen.argsort(), -1), expected()["prompt150.router_weights"], 2e-5)
    close(np.reshape(rows["margin"], (8, 150)), expected()["prompt150.router_margin"], 2e-5)
    assert (rows["token"][:150], rows["position"][:150]) == (DOCUMENTS[0].tolist(), list(range(150)))
    assert np.min(rows["saliency"]) > 0


def test_a_trace_alone_gives_the_same_tables_in_any_chunks(study, tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "BATCH_ROWS", 50)
    again = routing(trace=study.out / "trace.parquet", out=tmp_path / "out")
    for name in ("overlap", "union", "cache", "warming", "pairs", "tokens"):
        assert again.tables[name] == study.tables[name]


def test_a_trace_resumed_between_layers_is_the_same(study, tmp_path, monkeypatch, capsys):
    run_layer, path = loop.run_layer, corpus(tmp_path, DOCUMENTS, DOMAINS)

    def interrupted(layer, *rest):
        if layer == 2:
            raise KeyboardInterrupt
        run_layer(layer, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(resuming, "SAVE_SECONDS", 0)
        patch.setattr(loop, "run_layer", interrupted)
        routing(K3, path, out=tmp_path / "out", progress=False)
    resumed = routing(K3, path, out=tmp_path / "out")
    assert "at layer 2" in capsys.readouterr().err
    assert pq.read_table(resumed.out / "trace.parquet") == pq.read_table(study.out / "trace.parquet")


def test_the_mask_holds_the_least_salient_and_ablate_takes_it(study, tmp_path):
    masked = json.loads((study.out / "mask.json").read_text())["masked"]["3"]
    saliency = np.array([row["saliency"] for row in study.tables["experts"].to_pylist() if row["layer"] == 3])
    assert (len(masked), saliency[masked].max() <= np.delete(saliency, masked).min()) == (8, True)
    arms = {DOMAINS[1]: f"mask={study.out / 'mask.json'}"}
    result = ablate(K3, corpus(tmp_path, DOCUMENTS, DOMAINS), out=tmp_path / "out", arms=arms, progress=False)
    assert result.summary["arms"][1]["kl_mean"] > 0
    page = (result.out / "report.html").read_text()
    assert ("<script" in page, "\x1b" in page, "&lt;script&gt;" in page, "$x^$" in page) == (False, False, True, True)


@pytest.mark.parametrize("slots", [2, 9])
def test_the_simulator_predicts_the_real_caches_hits(tmp_path, slots):
    model = replanned(quiet(), cache_slots=slots)
    stats = model.generate(ids("prompt5"), max_tokens=25, ignore_eos=True, trace=tmp_path / "trace").stats
    trace, hits = open_trace(tmp_path / "trace"), 0
    for layer in trace.layers:
        [batch] = trace.batches(layer)
        hits += cache_sim.real_cache_hits(map(by_recency, np.split(batch.ids, range(5, 29))), slots)
    assert hits == stats.expert_hits > 0


def test_random_routes_sit_at_their_chance_levels():
    rng, count = np.random.default_rng(0), 20_000
    chosen, guess = rng.random((2, count, 70)).argsort()[..., :8]
    tally, token = Tally(70, 8, np.arange(30), count), rng.integers(30, size=count)
    tally.add(TraceRows(np.arange(count) // 100, np.arange(count) % 100, token % 3, chosen, token, guess=guess))
    figures = tally.figures()
    for name, tolerance in {
        "entropy_bits": 1e-3,
        "gini": 0.3,
        "token_bits": 0.2,
        "coactivation": 0.15,
        "lookahead_recall": 0.03,
    }.items():
        assert figures[name] == pytest.approx(figures[f"{name}_chance"], rel=tolerance)
    assert tally.overlap[2].tolist() == [pytest.approx(200 * 96 * 8 * 8 / 70, rel=0.03), 200 * 96 * 8]


@pytest.mark.parametrize("spread", [0.5, 2, 4])
def test_uneven_loads_alone_are_no_coactivation(spread):
    rng = np.random.default_rng(0)
    chances = 1 / (1 + np.exp(1 - spread * np.linspace(-1.5, 1, 40)))
    draws = rng.random((60_000, 40)) < chances
    k = round(chances.sum())
    chosen = np.nonzero(draws[draws.sum(axis=1) == k])[1].reshape(-1, k)
    tally, rows = Tally(40, k, np.arange(0), len(chosen)), np.arange(len(chosen))
    tally.add(TraceRows(rows // 100, rows % 100, rows * 0, chosen))
    assert tally.figures()["coactivation"] == pytest.approx(1, rel=0.25)
    assert (tally.expected_pairs() >= np.add.outer(tally.load, tally.load) - len(chosen) - 1e-6).all()


@pytest.mark.slow
def test_the_published_table_and_statistics(reference):
    trace = open_trace(reference / "real/expert_trace.bin")
    table = [
        [row["slots"], *(f"{100 * row[n]:.2f}" for n in ("lru", "belady", "pinned_lru"))]
        for row in file_order_rows(trace)
    ]
    assert table == [
        [455, "36.24", "39.42", "37.82"],
        [911, "36.24", "42.61", "39.42"],
        [1823, "36.24", "48.99", "42.57"],
        [3647, "36.24", "61.74", "48.66"],
        [7294, "49.19", "84.59", "62.86"],
        [10941, "90.00", "90.00", "90.00"],
    ]
    tokens, tables = analyse(trace, 3e9)
    overlap = np.array(tables["overlap"]["overlap"].to_pylist(), float).reshape(92, -1).mean(axis=0)
    union = np.array(tables["union"]["union"].to_pylist(), float).reshape(92, -1).mean(axis=0)
    assert (tokens, (100 * overlap[:4]).round(1).tolist()) == (12, [34.3, 23.4, 13.0, 9.4])
    assert union[:4].round(1).tolist() == [16, 26.5, 44.1, 75.5]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda table, path: path.write_text("layer,expert\n"), "not a routing trace"),
        (lambda table, path: pq.write_table(table.replace_schema_metadata({}), path), "lacks the format"),
        (
            lambda table, path: pq.write_table(
                table.replace_schema_metadata(table.schema.metadata | {b"version": b"2"}), path
            ),
            "later version",
        ),
        (lambda table, path: pq.write_table(table.sort_by("token"), path), "not sorted"),
        (lambda table, path: pq.write_table(table.slice(1), path), "does not have the tokens"),
    ],
)
def test_a_damaged_trace(study, tmp_path, damage, message):
    damage(pq.read_table(study.out / "trace.parquet"), path := Path(tmp_path / "trace"))
    with pytest.raises(K3Error, match=message):
        routing(trace=path, out=tmp_path / "out")


def test_an_edited_mask_is_not_replaced(tmp_path, monkeypatch):
    undrawn(monkeypatch)
    quiet().generate(ids(), max_tokens=1, trace=tmp_path / "trace.parquet")
    for share in (0.25, 0.5):
        routing(trace=tmp_path / "trace.parquet", out=tmp_path / "out", mask_share=share)
    mask = json.loads((path := tmp_path / "out/mask.json").read_text())
    assert len(mask["masked"]["1"]) == 16
    path.write_text(edited := json.dumps(mask | {"masked": {"1": [3]}}))
    with pytest.raises(K3Error, match=r"mask\.json has been edited"):
        routing(trace=tmp_path / "trace.parquet", out=tmp_path / "out")
    assert path.read_text() == edited
