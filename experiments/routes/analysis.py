"""From a trace to the tables of a routing study."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import MAX_DOMAINS
from kimi_k3.experiments.report.cells import spell
from kimi_k3.experiments.routes import cache_sim
from kimi_k3.experiments.routes.examples import Examples
from kimi_k3.experiments.routes.replay import CACHE_REQUESTS, Replay
from kimi_k3.experiments.routes.tally import LAGS, WINDOWS, Tally, used_places
from kimi_k3.experiments.routes.traces import MAX_TOKEN, PairsTrace, Trace
from kimi_k3.experiments.sweep.figures import Row
from kimi_k3.text.tokenizer import Tokenizer

FREQUENT_TOKENS = 256
TOP_PAIRS = 10
CACHE_SHARES = (1 / 128, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)  # of a layer's experts
WARM_SHARE = 1 / 4
FILE_ORDER_GB = (8, 16, 32, 64, 128, 192)


def analyse(trace: Trace, disk_rate: float, tokenizer: Tokenizer | None = None) -> tuple[int, dict[str, pa.Table]]:
    """The trace's number of tokens, and the tables."""
    domain_tokens, frequent = _census(trace)
    tokens = int(domain_tokens.sum())
    rows: dict[str, list[Row]] = defaultdict(list)
    experts = []
    by_domain = []
    examples = Examples(trace, tokens, tokenizer)
    replay = Replay(trace, domain_tokens)
    warm = np.zeros((2, len(trace.domains), len(trace.domains)))
    for layer in trace.layers:
        tally = Tally(trace.experts_in(layer), trace.top_k, frequent, tokens)
        replay.begin_layer()
        for batch in trace.batches(layer):
            replay.add(batch, used_places(batch))
            examples.add(batch, tally.tokens)
            tally.add(batch)
        if not np.array_equal(tally.domain_tokens, domain_tokens):
            raise K3Error(f"{trace.path}: layer {layer} does not have the tokens of layer {trace.layers[0]}.")
        experts.append(_experts(layer, tally))
        by_domain.append(_expert_domains(layer, tally, trace.domains))
        examples.finish(layer)
        warm += _warm_hits(tally, len(trace.domains))
        for name, found in _layer_rows(tally, frequent).items():
            rows[name] += [{"layer": layer, **row} for row in found]

    rows["cache"] = _cache_rows(trace, replay.requests(), tokens, disk_rate)
    for a, b in np.ndindex(warm.shape[1:]):
        pair = {"warmed_on": trace.domains[a], "used_on": trace.domains[b], "hit_rate": _ratio(*warm[:, a, b])}
        rows["warming"].append(pair | {"chance": _chance_of_hit(trace, _warm_slots)})
    if isinstance(trace, PairsTrace):
        rows["cache_file_order"] = file_order_rows(trace)
    tables = {name: pa.Table.from_pylist(found) for name, found in rows.items() if found}
    if "tokens" in tables:
        form = "“{}”" if tokenizer else "{}"
        spelled = {token: form.format(spell(tokenizer, token)) for token in frequent.tolist()}
        tables["tokens"] = tables["tokens"].append_column("text", [[spelled[row["token"]] for row in rows["tokens"]]])
    tables |= {"expert_domains": pa.concat_tables(by_domain), **examples.tables()}
    return tokens, {"experts": pa.concat_tables(experts)} | tables


def _census(trace: Trace) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """Count the first layer's rows by domain, and find its most frequent tokens."""
    domain_tokens = np.zeros(MAX_DOMAINS, np.int64)
    counts = np.zeros(MAX_TOKEN, np.int64)
    for batch in trace.batches(trace.layers[0]):
        domain_tokens += np.bincount(batch.domain, minlength=MAX_DOMAINS)
        if batch.token is not None:
            np.add.at(counts, batch.token, 1)
    [repeated] = np.nonzero(counts > 1)
    return domain_tokens, np.sort(repeated[np.argsort(-counts[repeated], kind="stable")[:FREQUENT_TOKENS]])


def _ratio(total: float, count: float) -> float | None:
    return float(total / count) if count else None


def _experts(layer: int, tally: Tally) -> pa.Table:
    saliency = pa.nulls(tally.experts, pa.float64()) if tally.saliency is None else tally.saliency / tally.tokens
    places = {"layer": np.full(tally.experts, layer), "expert": np.arange(tally.experts)}
    reap = _reap(tally.domain_saliency.sum(axis=0), tally.load, tally)
    return pa.table(places | {"load": tally.load, "saliency": saliency, "reap": reap})


def _expert_domains(layer: int, tally: Tally, domains: list[str]) -> pa.Table:
    """A row for each expert and each domain that chose it."""
    load = tally.by_domain.sum(axis=0)
    domain, expert = np.nonzero(load)
    sums = tally.domain_saliency[domain, expert]
    saliency = sums / tally.domain_tokens[domain]
    columns = {"layer": np.full(len(expert), layer), "expert": expert, "domain": pa.array(domains).take(domain)}
    columns |= {
        "load": load[domain, expert],
        "saliency": pa.array(saliency, mask=np.full(len(expert), tally.saliency is None)),
    }
    return pa.table(columns | {"reap": _reap(sums, load[domain, expert], tally)})


def _reap(saliency: NDArray[np.float64], choices: NDArray[np.int64], tally: Tally) -> pa.Array:
    """REAP's criterion: weight times output norm, averaged over the tokens that chose the expert; 0 if none did."""
    return pa.array(saliency / np.maximum(choices, 1), mask=np.full(len(choices), tally.saliency is None))


def _layer_rows(tally: Tally, frequent: NDArray[np.intp]) -> dict[str, list[Row]]:
    mean_k = tally.mean_k
    share = mean_k / tally.experts
    scores = tally.pair_scores()
    expected = tally.expected_pairs()
    strongest = np.argsort(-np.where(expected >= 5, scores, np.nan), axis=None, kind="stable")[:TOP_PAIRS]
    together = tally.pairs
    ranks = [] if tally.rank_shares is None else (tally.rank_shares / tally.tokens).tolist()
    return {
        "layers": [tally.figures()],
        "ranks": [
            {"rank": rank, "weight": weight, "chance": _ratio(np.clip(mean_k - rank + 1, 0, 1), mean_k)}
            for rank, weight in enumerate(ranks, 1)
        ],
        "overlap": [{"lag": lag, "overlap": _ratio(*tally.overlap[n]), "chance": share} for n, lag in enumerate(LAGS)],
        "union": [
            {"window": window, "union": _ratio(*sums), "chance": tally.experts * (1 - (1 - share) ** window)}
            for window, sums in zip(WINDOWS, tally.union, strict=True)
        ],
        "tokens": _token_rows(tally, frequent),
        "pairs": [
            {"first": a, "second": b, "together": int(together[a, b]), "chance": expected[a, b], "score": scores[a, b]}
            for a, b in zip(*np.unravel_index(strongest, scores.shape), strict=True)
            if expected[a, b] >= 5 and np.isfinite(scores[a, b])
        ],
    }


def _token_rows(tally: Tally, frequent: NDArray[np.intp]) -> list[Row]:
    """A token's favourites are taken from one half of its occurrences, and counted in the other."""
    favourites = np.argsort(-tally.by_token, kind="stable")[..., : round(tally.mean_k)]
    loyal = np.take_along_axis(tally.by_token[::-1], favourites, axis=-1).sum(axis=(0, 2))
    counts = tally.occurrences.counts.tolist()
    return [
        {"token": token, "count": count, "loyalty": _ratio(hits, load.sum()), "favourite": int(load.argmax())}
        for token, count, hits, load in zip(frequent.tolist(), counts, loyal, tally.by_token.sum(axis=0), strict=True)
    ]


def _warm_slots(experts: int) -> int:
    return max(1, round(WARM_SHARE * experts))


def _chance_of_hit(trace: Trace, slots_of: Callable[[int], int]) -> float:
    """With so many slots for a layer's number of experts."""
    return statistics.mean(slots_of(experts) / experts for experts in map(trace.experts_in, trace.layers))


def _warm_hits(tally: Tally, domains: int) -> NDArray[np.float64]:
    """Hits and requests of each domain's second half, in a cache of the experts most used by each domain's first."""
    first, second = tally.by_domain[:, :domains]
    kept = np.argsort(-first, kind="stable")[:, : _warm_slots(tally.experts)]
    hits = np.stack([second[:, experts].sum(axis=1) for experts in kept])
    return np.stack([hits, np.outer(first.any(axis=1), second.sum(axis=1))]).astype(np.float64)


def _cache_rows(trace: Trace, requests: cache_sim.Requests, trace_tokens: int, disk_rate: float) -> list[Row]:
    slots = sorted({max(1, round(share * trace.experts)) for share in CACHE_SHARES})
    tokens = len(requests.halves)
    wanted = int(np.count_nonzero(requests.routes != cache_sim.UNUSED))
    return [
        {
            "policy": policy,
            "slots_per_layer": count,
            "budget_bytes": count * len(trace.layers) * trace.expert_bytes,
            "hit_rate": _ratio(hits, wanted),
            "chance": _chance_of_hit(trace, partial(min, count)),
            "projected_seconds_per_token": (wanted - hits) * trace.expert_bytes / disk_rate / tokens,
            "tokens": tokens,
            "trace_tokens": trace_tokens,
        }
        for policy, curve in cache_sim.hits_by_policy(requests, slots).items()
        for count, hits in zip(slots, curve, strict=True)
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
