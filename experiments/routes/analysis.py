"""From a trace to the tables of a routing study."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.report.cells import spell
from kimi_k3.experiments.routes import cache_sim
from kimi_k3.experiments.routes.examples import Examples
from kimi_k3.experiments.routes.tally import LAGS, WINDOWS, Tally
from kimi_k3.experiments.routes.traces import MAX_TOKEN, PairsTrace, Trace
from kimi_k3.experiments.sweep.figures import Row
from kimi_k3.text.tokenizer import Tokenizer

FREQUENT_TOKENS = 256
TOP_PAIRS = 10
CACHE_REQUESTS = 1_500_000  # the cache curves replay the first tokens of a trace, up to this many requests
CACHE_SHARES = (1 / 128, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)  # of a layer's experts
WARM_SHARE = 1 / 4
FILE_ORDER_GB = (8, 16, 32, 64, 128, 192)


def analyse(trace: Trace, disk_rate: float, tokenizer: Tokenizer | None = None) -> tuple[int, dict[str, pa.Table]]:
    """The trace's number of tokens, and the tables."""
    tokens, frequent = _census(trace)
    rows: dict[str, list[Row]] = defaultdict(list)
    experts, by_domain, openings, examples = [], [], [], Examples(trace, tokens, tokenizer)
    warm = np.zeros((2, len(trace.domains), len(trace.domains)))
    cache_tokens = min(tokens, max(2, CACHE_REQUESTS // (len(trace.layers) * trace.top_k)))
    for layer in trace.layers:
        tally, opening = Tally(trace.experts, trace.top_k, frequent, tokens), []
        for batch in trace.batches(layer):
            opening.append(batch.ids[: max(0, cache_tokens - tally.tokens)].copy())
            examples.add(batch, tally.tokens)
            tally.add(batch)
        if tally.tokens != tokens or len(trace.domains) != warm.shape[1]:
            raise K3Error(f"{trace.path}: layer {layer} does not have the tokens of layer {trace.layers[0]}.")
        openings.append(np.concatenate(opening))
        experts.append(_experts(layer, tally))
        by_domain.append(_expert_domains(layer, tally, trace.domains))
        examples.finish(layer)
        warm += _warm_hits(tally, len(trace.domains))
        for name, found in _layer_rows(tally, frequent).items():
            rows[name] += [{"layer": layer, **row} for row in found]

    rows["cache"] = _cache_rows(trace, np.stack(openings), disk_rate)
    for a, b in np.ndindex(warm.shape[1:]):
        pair = {"warmed_on": trace.domains[a], "used_on": trace.domains[b], "hit_rate": _ratio(*warm[:, a, b])}
        rows["warming"].append(pair | {"chance": _warm_slots(trace.experts) / trace.experts})
    if isinstance(trace, PairsTrace):
        rows["cache_file_order"] = file_order_rows(trace)
    tables = {name: pa.Table.from_pylist(found) for name, found in rows.items() if found}
    if "tokens" in tables:
        form = "“{}”" if tokenizer else "{}"
        spelled = {token: form.format(spell(tokenizer, token)) for token in frequent.tolist()}
        tables["tokens"] = tables["tokens"].append_column("text", [[spelled[row["token"]] for row in rows["tokens"]]])
    tables |= {"expert_domains": pa.concat_tables(by_domain), **examples.tables()}
    return tokens, {"experts": pa.concat_tables(experts)} | tables


def _census(trace: Trace) -> tuple[int, NDArray[np.intp]]:
    """Count the first layer's rows, and find its most frequent tokens."""
    tokens, counts = 0, np.zeros(MAX_TOKEN, np.int64)
    for batch in trace.batches(trace.layers[0]):
        tokens += len(batch.ids)
        if batch.token is not None:
            np.add.at(counts, batch.token, 1)
    [repeated] = np.nonzero(counts > 1)
    return tokens, np.sort(repeated[np.argsort(-counts[repeated], kind="stable")[:FREQUENT_TOKENS]])


def _ratio(total: float, count: float) -> float | None:
    return float(total / count) if count else None


def _experts(layer: int, tally: Tally) -> pa.Table:
    saliency = pa.nulls(tally.experts, pa.float64()) if tally.saliency is None else tally.saliency / tally.tokens
    places = {"layer": np.full(tally.experts, layer), "expert": np.arange(tally.experts)}
    return pa.table(
        places | {"load": tally.load, "saliency": saliency, "reap": _reap(tally.reap_sums.sum(axis=1), tally)}
    )


def _expert_domains(layer: int, tally: Tally, domains: list[str]) -> pa.Table:
    """A row for each expert and each domain that chose it."""
    load = tally.by_domain.sum(axis=0)
    domain, expert = np.nonzero(load)
    saliency = tally.reap_sums[0, domain, expert] * tally.top_k / load.sum(axis=1)[domain]
    columns = {"layer": np.full(len(expert), layer), "expert": expert, "domain": pa.array(domains).take(domain)}
    columns |= {
        "load": load[domain, expert],
        "saliency": pa.array(saliency, mask=np.full(len(expert), tally.saliency is None)),
    }
    return pa.table(columns | {"reap": _reap(tally.reap_sums[:, domain, expert], tally)})


def _reap(sums: NDArray[np.float64], tally: Tally) -> pa.Array:
    """REAP's criterion: weight times output norm, averaged over the tokens that chose the expert; 0 if none did."""
    saliency, choices = sums
    return pa.array(saliency / np.maximum(choices, 1), mask=np.full(len(choices), tally.saliency is None))


def _layer_rows(tally: Tally, frequent: NDArray[np.intp]) -> dict[str, list[Row]]:
    share, scores, expected = tally.top_k / tally.experts, tally.pair_scores(), tally.expected_pairs()
    strongest = np.argsort(-np.where(expected >= 5, scores, np.nan), axis=None, kind="stable")[:TOP_PAIRS]
    together = tally.pairs
    ranks = [] if tally.rank_shares is None else (tally.rank_shares / tally.tokens).tolist()
    favourites = np.sort(tally.by_token)[:, -tally.top_k :].sum(axis=1)
    totals, bests = tally.by_token.sum(axis=1).tolist(), tally.by_token.argmax(axis=1).tolist()
    return {
        "layers": [tally.figures()],
        "ranks": [{"rank": rank, "weight": weight, "chance": 1 / tally.top_k} for rank, weight in enumerate(ranks, 1)],
        "overlap": [{"lag": lag, "overlap": _ratio(*tally.overlap[n]), "chance": share} for n, lag in enumerate(LAGS)],
        "union": [
            {"window": window, "union": _ratio(*sums), "chance": tally.experts * (1 - (1 - share) ** window)}
            for window, sums in zip(WINDOWS, tally.union, strict=True)
        ],
        "tokens": [
            {"token": token, "count": total // tally.top_k, "loyalty": _ratio(own, total), "favourite": best}
            for token, total, own, best in zip(frequent.tolist(), totals, favourites, bests, strict=True)
        ],
        "pairs": [
            {"first": a, "second": b, "together": int(together[a, b]), "chance": expected[a, b], "score": scores[a, b]}
            for a, b in zip(*np.unravel_index(strongest, scores.shape), strict=True)
            if expected[a, b] >= 5 and np.isfinite(scores[a, b])
        ],
    }


def _warm_slots(experts: int) -> int:
    return max(1, round(WARM_SHARE * experts))


def _warm_hits(tally: Tally, domains: int) -> NDArray[np.float64]:
    """Hits and requests of each domain's second half, in a cache of the experts most used by each domain's first."""
    first, second = tally.by_domain[:, :domains]
    kept = np.argsort(-first, kind="stable")[:, : _warm_slots(tally.experts)]
    hits = np.stack([second[:, experts].sum(axis=1) for experts in kept])
    return np.stack([hits, np.outer(first.any(axis=1), second.sum(axis=1))]).astype(np.float64)


def _cache_rows(trace: Trace, routes: NDArray[np.int32], disk_rate: float) -> list[Row]:
    slots = sorted({max(1, round(share * trace.experts)) for share in CACHE_SHARES})
    token_seconds = len(trace.layers) * trace.top_k * trace.expert_bytes / disk_rate
    return [
        {
            "policy": policy,
            "slots_per_layer": count,
            "budget_bytes": count * len(trace.layers) * trace.expert_bytes,
            "hit_rate": rate,
            "chance": count / trace.experts,
            "projected_seconds_per_token": None if rate is None else (1 - rate) * token_seconds,
            "tokens": routes.shape[1],
        }
        for policy, rates in cache_sim.curves(routes, trace.experts, slots).items()
        for count, rate in zip(slots, rates, strict=True)
    ]


def file_order_rows(trace: PairsTrace) -> list[Row]:
    """One cache for all layers over the requests as they stand in the file, repeated prefixes and all."""
    requests = (trace.pairs[:CACHE_REQUESTS] @ [trace.experts, 1]).tolist()
    policies = {"lru": cache_sim.lru_hits, "belady": cache_sim.belady_hits, "pinned_lru": cache_sim.pinned_lru_hits}
    sizes = {size: size * 10**9 // trace.expert_bytes for size in FILE_ORDER_GB}
    return [
        {"gb": size, "slots": slots} | {name: hits(requests, slots) / len(requests) for name, hits in policies.items()}
        for size, slots in sizes.items()
    ]
