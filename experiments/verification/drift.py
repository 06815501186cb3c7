"""Where in the stack an arm leaves the reference: its hidden state's error, and the routes that changed."""

import numpy as np
import pyarrow as pa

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


def _squared_lengths(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)


def drift_tables(store: Store, arms: list[Row], layers: int) -> tuple[pa.Table, pa.Table]:
    """The tables by layer and by the reference's margin. Each arm's overall figures are added to its description."""
    totals = np.zeros((len(arms), layers, 2 + 2 * BINS))
    for part in store.parts("drift"):
        for row in part.to_pylist():
            totals[row["arm"], row["layer"]] += row["sums"]

    def share(part: np.ndarray, whole: np.ndarray) -> float | None:
        return float(part.sum() / whole.sum()) if whole.sum() else None

    by_layer, by_margin, edges = [], [], [0.0, *MARGIN_EDGES.tolist(), None]
    for arm, sums in zip(arms[1:], totals[1:], strict=True):
        errors = np.sqrt(sums[:, 0] / np.maximum(sums[:, 1], 1e-300))
        routes, changed = sums[:, 2:-BINS], sums[:, -BINS:]
        arm |= {"hidden_error_max": float(errors.max()), "routes_changed": share(changed, routes)}
        by_layer += [
            {"arm": arm["name"], "layer": n, "hidden_error": errors[n], "routes_changed": share(changed[n], routes[n])}
            for n in range(layers)
        ]
        for n in range(BINS):
            span = {"arm": arm["name"], "margin_from": edges[n], "margin_to": edges[n + 1]}
            counts = {"routes": int(routes[:, n].sum()), "routes_changed": share(changed[:, n], routes[:, n])}
            by_margin.append(span | counts)
    return pa.Table.from_pylist(by_layer), pa.Table.from_pylist(by_margin)
