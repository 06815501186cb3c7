"""Figures that are fitted on part of a trace or taken from a sample of it, on traces whose right values are known."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kimi_k3.experiments import write_report
from kimi_k3.experiments.routes import report, traces
from kimi_k3.experiments.routes.analysis import analyse
from kimi_k3.offload.runner.trace import FORMAT, SCHEMA

EXPERTS, K = 32, 4


def routes(tokens, experts=range(EXPERTS), seed=0):
    """Each token chooses K of the experts at random."""
    return np.array(experts)[np.random.default_rng(seed).random((tokens, len(experts))).argsort()[:, :K]]


def eight(number):
    return range(8 * number, 8 * number + 8)


@pytest.fixture
def analysed(tmp_path):
    def tables(documents, weights=(1,) * K, layers=(1,)):
        """`documents` are pairs of a domain and routes. Each token id occurs about four times."""
        total = sum(len(ids) for _, ids in documents)
        rows = [
            {"document": number, "domain": domain, "position": position, "ids": route}
            for number, (domain, ids) in enumerate(documents)
            for position, route in enumerate(ids.tolist())
        ]
        rows = [
            row | {"layer": layer, "token": number // 4, "weights": row_weights}
            for layer in layers
            for number, (row, row_weights) in enumerate(zip(rows, np.broadcast_to(weights, (total, K)), strict=True))
        ]
        about = {"layers": layers, "experts": EXPERTS, "top_k": K, "expert_bytes": 100}
        schema = SCHEMA.with_metadata({"format": FORMAT, "version": "1", "model": json.dumps(about)})
        pq.write_table(pa.Table.from_pylist(rows, schema), tmp_path / "trace")
        return analyse(traces.open_trace(tmp_path / "trace"), 100)[1]

    return tables


def cache(tables, policy, slots):
    [row] = (row for row in tables["cache"].to_pylist() if (row["policy"], row["slots_per_layer"]) == (policy, slots))
    return row


@pytest.mark.parametrize(
    "documents",
    [
        [("a", 200), ("b", 200)],
        [("a", 50)] * 4 + [("b", 50)] * 4,
        [("a", 50), ("b", 50)] * 4,
        [("a", 195), ("b", 5), ("b", 195), ("a", 5)],
    ],
)
def test_the_pinned_cache_is_fitted_on_the_domains_that_it_is_scored_on(analysed, documents):
    """The two domains use 16 experts between them."""
    found = analysed([(name, routes(size, eight(2 + "ab".index(name)), n)) for n, (name, size) in enumerate(documents)])
    assert cache(found, "pinned", 16)["hit_rate"] == 1


def test_what_is_fitted_on_random_routes_sits_at_chance(analysed):
    found = analysed([("a", routes(100, seed=seed)) for seed in range(10)])
    assert cache(found, "pinned", 8)["hit_rate"] == pytest.approx(8 / EXPERTS, abs=0.02)
    assert np.mean(found["tokens"]["loyalty"].to_numpy()) == pytest.approx(K / EXPERTS, abs=0.02)


def test_the_curves_of_a_long_trace_have_each_domain_in_its_share(analysed, monkeypatch):
    """A quarter of the tokens repeat one route. The others go round all the experts, and never hit a small LRU."""
    for module in ("analysis", "replay"):
        monkeypatch.setattr(f"kimi_k3.experiments.routes.{module}.CACHE_REQUESTS", 512 * K)
    documents = [("a", np.tile(range(K), (1024, 1))), ("b", np.arange(3072 * K).reshape(-1, K) % EXPERTS)]
    row = cache(analysed(documents), "scheduler", 8)
    assert (row["tokens"], row["hit_rate"]) == (512, pytest.approx(0.25, abs=0.01))


def test_a_domain_with_two_documents_is_in_the_warming_matrix(analysed):
    found = analysed([(name, routes(50, eight("ab".index(name)), n)) for n, name in enumerate("abba")])
    assert found["warming"]["hit_rate"].to_pylist() == [1, 0, 0, 1]


def test_experts_with_no_weight_count_in_no_figure(analysed):
    ids = np.hstack([routes(400, range(16))[:, :2], np.tile([30, 31], (400, 1))])
    found = analysed([("a", ids)], weights=(1, 1, 0, 0))
    load = found["experts"]["load"].to_numpy()
    assert (load.sum(), load[30:].tolist()) == (800, [0, 0])
    overlap = found["overlap"].to_pylist()[0]
    assert (overlap["overlap"], overlap["chance"]) == (pytest.approx(2 / 16, abs=0.03), 2 / EXPERTS)
    assert found["union"]["union"][0].as_py() == 2
    assert set(found["tokens"]["count"].to_pylist()) == {4}
    row = cache(found, "scheduler", 16)
    assert (row["hit_rate"], row["projected_seconds_per_token"]) == pytest.approx((1 - 16 / 800, 16 / 400))


def test_routes_of_uneven_sizes_have_no_coactivation(analysed):
    weights = np.arange(K) <= np.arange(400)[:, None] % K
    assert analysed([("a", routes(400))], weights.astype(float))["layers"]["coactivation"].to_pylist() == [None]


def test_the_overall_chance_is_that_of_all_layers_whatever_their_k(analysed):
    first, second = (analysed([("a", routes(40))], weights) for weights in ((1, 1, 0, 0), (1, 1, 1, 1)))
    both = {name: pa.concat_tables([first[name], second[name]]) for name in ("layers", "overlap")}
    assert report.overall(both)["overlap"]["chance"] == 3 / EXPERTS


def test_the_halves_do_not_depend_on_the_batches(analysed, monkeypatch):
    documents = [(name, routes(70 + 30 * n, seed=n)) for n, name in enumerate("abacb")]
    whole = analysed(documents, layers=(1, 2))
    monkeypatch.setattr(traces, "BATCH_ROWS", 17)
    batched = analysed(documents, layers=(1, 2))
    assert all(batched[name] == whole[name] for name in ("cache", "warming", "tokens"))


@pytest.mark.slow
def test_an_earlier_analysis_is_drawn_without_its_wrong_figures(analysed, tmp_path):
    found = analysed([("a", routes(40))])
    found["cache"] = found["cache"].drop_columns("trace_tokens")
    summary = {"format": "kimi-k3-summary", "version": 1, "study": "routing", "disk_rate": 100}
    summary["trace"] = {"tokens": 40, "top_k": K, "experts": EXPERTS}
    (study := tmp_path / "study").mkdir()
    (study / "summary.json").write_text(json.dumps(summary))
    for name, table in found.items():
        pq.write_table(table, study / f"{name}.parquet")
    drawn = write_report(study, out=tmp_path / "report")
    assert "LRU" in str(drawn).split() and "pinned" not in str(drawn).split()
    assert "Run the `routing` command again" in (tmp_path / "report" / "report.html").read_text()
