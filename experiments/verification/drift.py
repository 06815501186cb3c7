"""Where in the stack an arm leaves the reference: its hidden state's error, and the routes that changed."""

import numpy as np
import pyarrow as pa

from kimi_k3.experiments.sweep.quality import Row
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.experiments.sweep.sweep import Collector
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.trace import margins

MARGIN_EDGES = np.array([1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1])
BINS = len(MARGIN_EDGES) + 1


class Drift(Collector):
    """Stores sums for each document, so that the totals do not depend on how the waves fell."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, int], np.ndarray] = {}  # squared error, squared norm, routes and changes by margin

    def on_layer(self, layer: int, chunk: Chunk) -> None:
        place, hidden = self.places[chunk], np.array(chunk.stream.total, np.float64)[: len(chunk.ids)]
        ids = None if chunk.routing is None else np.sort(np.asarray(chunk.routing.ids))[: len(chunk.ids)]
        if place.arm == 0:
            self._leader, self._hidden, self._ids = chunk, hidden, ids
            self._bins = None if ids is None else np.digitize(margins(chunk), MARGIN_EDGES)
            return
        reference = chunk.rows_of(self._leader, self._hidden)
        sums = self._sums.setdefault((place.arm, place.document), np.zeros(2 + 2 * BINS))
        sums[:2] += np.sum((hidden - reference) ** 2), np.sum(reference**2)
        if ids is not None:
            bins, changed = (
                chunk.rows_of(self._leader, self._bins),
                (ids != chunk.rows_of(self._leader, self._ids)).any(axis=1),
            )
            sums[2:] += np.concatenate([np.bincount(bins, minlength=BINS), np.bincount(bins[changed], minlength=BINS)])

    def on_layer_end(self, layer: int, chunks: list[Chunk]) -> None:
        if rows := [{"layer": layer, "arm": arm, "document": d, "sums": sums} for (arm, d), sums in self._sums.items()]:
            self.outbox.add("drift", [pa.Table.from_pylist(rows)])
        self._sums = {}


def drift_tables(store: Store, arms: list[Row], layers: int) -> tuple[pa.Table, pa.Table]:
    """By layer, and by the reference's margin. Each arm's description gets its overall figures."""
    totals = np.zeros((len(arms), layers, 2 + 2 * BINS))
    for part in store.parts("drift"):
        for row in part.to_pylist():
            totals[row["arm"], row["layer"]] += row["sums"]

    def share(part: np.ndarray, whole: np.ndarray) -> float | None:
        return float(part.sum() / whole.sum()) if whole.sum() else None

    by_layer, by_margin, edges = [], [], [0.0, *MARGIN_EDGES.tolist(), None]
    for arm, sums in zip(arms[1:], totals[1:], strict=True):
        errors, routes, changed = (
            np.sqrt(sums[:, 0] / np.maximum(sums[:, 1], 1e-300)),
            sums[:, 2:-BINS],
            sums[:, -BINS:],
        )
        arm |= {"hidden_error_max": float(errors.max()), "routes_changed": share(changed, routes)}
        by_layer += [
            {"arm": arm["name"], "layer": n, "hidden_error": errors[n], "routes_changed": share(changed[n], routes[n])}
            for n in range(layers)
        ]
        by_margin += [
            {
                "arm": arm["name"],
                "margin_from": edges[n],
                "margin_to": edges[n + 1],
                "routes": int(routes[:, n].sum()),
                "routes_changed": share(changed[:, n], routes[:, n]),
            }
            for n in range(BINS)
        ]
    return pa.Table.from_pylist(by_layer), pa.Table.from_pylist(by_margin)
