"""Where in the stack an arm leaves the reference: its hidden state's error, and the routes and keys that changed."""

import numpy as np
import pyarrow as pa

from kimi_k3.config import Config
from kimi_k3.experiments.sweep.collector import Collector, Place, Tables
from kimi_k3.experiments.sweep.figures import Row
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.trace import margins

MARGIN_EDGES = np.array([1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1])
BINS = len(MARGIN_EDGES) + 1


class Drift(Collector):
    """Stores sums for each document, so that the totals do not depend on how the waves fell."""

    sites = frozenset({"block_sum", "expert_ids", "router_selection"})

    def tabulate_layer(self, layer: int, captured: dict[Place, Captures]) -> Tables:
        totals: dict[tuple[int, int], np.ndarray] = {}  # squared error, squared norm, routes and changes by margin
        for place, values in captured.items():
            chunk, hidden = place.chunk, place.chunk.unpadded(values["block_sum"])
            ids = np.sort(chunk.unpadded(values["expert_ids"])) if "expert_ids" in values else None
            if place.arm == 0:
                base, base_hidden, base_ids = chunk, hidden, ids
                base_squares = _squared_lengths(hidden)
                base_bins = None if ids is None else np.digitize(margins(chunk, values), MARGIN_EDGES)
                continue
            error = hidden - chunk.rows_within(base, base_hidden)
            sums = totals.setdefault((place.arm, place.document), np.zeros(2 + 2 * BINS))
            sums[:2] += _squared_lengths(error).sum(), chunk.rows_within(base, base_squares).sum()
            if ids is not None:
                bins = chunk.rows_within(base, base_bins)
                theirs = chunk.rows_within(base, base_ids)
                changed = (ids != theirs).any(axis=1) if ids.shape == theirs.shape else np.ones(len(ids), bool)
                sums[2:] += np.concatenate([np.bincount(own, minlength=BINS) for own in (bins, bins[changed])])
        rows = [{"layer": layer, "arm": arm, "document": d, "sums": sums} for (arm, d), sums in totals.items()]
        return {"drift": [pa.Table.from_pylist(rows)]} if rows else {}


class KeyDrift(Collector):
    """Counts how far the positions that sparse attention keeps are the reference's."""

    sites = frozenset({"index_kept"})

    def __init__(self, config: Config) -> None:
        self.row_bytes = 4 * config.indexer.top_k if config.indexer else 0

    def tabulate_layer(self, layer: int, captured: dict[Place, Captures]) -> Tables:
        totals: dict[tuple[int, int], np.ndarray] = {}
        for place, values in captured.items():
            if "index_kept" not in values:
                continue
            chunk, kept = place.chunk, place.chunk.unpadded(values["index_kept"])
            if place.arm == 0:
                base, base_kept = chunk, kept
                continue
            counts = _compare_keys(kept, chunk.rows_within(base, base_kept), chunk.position)
            totals[place.arm, place.document] = totals.get((place.arm, place.document), 0) + counts
        rows = [{"layer": layer, "arm": arm, "document": d, "sums": sums} for (arm, d), sums in totals.items()]
        return {"key_drift": [pa.Table.from_pylist(rows)]} if rows else {}


def _compare_keys(kept: np.ndarray, reference: np.ndarray, first_position: int) -> np.ndarray:
    """Of the tokens that drop a position on either side: how many they are, and how many have another set; and how many
    keys the reference keeps for them, and how many of those the arm does not.
    """
    both = np.sort(np.concatenate([kept, reference], axis=1))
    shared = ((both[:, 1:] == both[:, :-1]) & (both[:, 1:] >= 0)).sum(axis=1)
    ours, theirs = (kept >= 0).sum(axis=1), (reference >= 0).sum(axis=1)
    chooses = np.minimum(ours, theirs) <= first_position + np.arange(len(kept))
    is_changed = shared < np.maximum(ours, theirs)
    return np.array([chooses.sum(), is_changed.sum(), theirs[chooses].sum(), (theirs - shared).sum()], np.float64)


def _squared_lengths(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)


def drift_tables(store: Store, arms: list[Row], layers: int) -> tuple[pa.Table, pa.Table]:
    """The tables by layer and by the reference's margin. Each arm's overall figures are added to its description."""
    totals, of_keys = np.zeros((len(arms), layers, 2 + 2 * BINS)), np.zeros((len(arms), layers, 4))
    has_keys = False
    for name, sums in {"drift": totals, "key_drift": of_keys}.items():
        for part in store.parts(name):
            has_keys |= name == "key_drift"
            for row in part.to_pylist():
                sums[row["arm"], row["layer"]] += row["sums"]

    def share(part: np.ndarray, whole: np.ndarray) -> float | None:
        return float(part.sum() / whole.sum()) if whole.sum() else None

    def key_figures(sums: np.ndarray) -> Row:
        sets, changed, keys, lost = sums.T
        return {"key_sets_changed": share(changed, sets), "keys_lost": share(lost, keys)} if has_keys else {}

    by_layer, by_margin, edges = [], [], [0.0, *MARGIN_EDGES.tolist(), None]
    for arm, sums, keys in zip(arms[1:], totals[1:], of_keys[1:], strict=True):
        errors = np.sqrt(sums[:, 0] / np.maximum(sums[:, 1], 1e-300))
        routes, changed = sums[:, 2:-BINS], sums[:, -BINS:]
        arm |= {"hidden_error_max": float(errors.max()), "routes_changed": share(changed, routes)} | key_figures(keys)
        by_layer += [
            {"arm": arm["name"], "layer": n, "hidden_error": errors[n], "routes_changed": share(changed[n], routes[n])}
            | key_figures(keys[n])
            for n in range(layers)
        ]
        for n in range(BINS):
            span = {"arm": arm["name"], "margin_from": edges[n], "margin_to": edges[n + 1]}
            counts = {"routes": int(routes[:, n].sum()), "routes_changed": share(changed[:, n], routes[:, n])}
            by_margin.append(span | counts)
    return pa.Table.from_pylist(by_layer), pa.Table.from_pylist(by_margin)
