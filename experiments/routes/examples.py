"""What the report shows of single experts: their top tokens in context, and texts with each token's experts.

Both come from a sample of the trace that has a fixed size, so the page does not grow with the corpus.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.experiments.routes.traces import MAX_TOKEN, Trace, TraceRows, sort_keys
from kimi_k3.text.tokenizer import Tokenizer

RUNS, RUN_TOKENS = 256, 128  # the sample is so many evenly spaced runs of consecutive tokens
TOP_TOKENS = 5
TEXTS, TEXT_TOKENS = 4, 96


class Examples:
    """Give it each layer's batches, and then `finish` the layer."""

    def __init__(self, trace: Trace, tokens: int, tokenizer: Tokenizer | None) -> None:
        starts = np.linspace(0, max(0, tokens - RUN_TOKENS), RUNS).astype(np.intp)
        rows = np.arange(tokens) if tokens <= RUNS * RUN_TOKENS else np.unique(starts[:, None] + np.arange(RUN_TOKENS))
        self._trace, self._rows, self._tokenizer = trace, rows, tokenizer
        self._held: list[list[Any]] = []
        self._tables: dict[str, list[pa.Table]] = {}

    def add(self, batch: TraceRows, first_row: int) -> None:
        if batch.token is not None and batch.weights is not None:
            own = self._rows[slice(*np.searchsorted(self._rows, (first_row, first_row + len(batch.ids))))] - first_row
            columns = batch.document, batch.position, batch.domain, batch.token, batch.ids, batch.weights
            self._held.append([column[own] for column in columns])

    def finish(self, layer: int) -> None:
        if not self._held:
            return
        (document, position, domain, token, ids, weights), self._held = (
            map(np.concatenate, zip(*self._held, strict=True)),
            [],
        )
        if not self._tables:
            self._tables = {
                "sample": [self._sample(document, position, domain, token)],
                "expert_tokens": [],
                "routes": [],
            }
        rows = np.flatnonzero(self._tables["sample"][0]["shown"].to_numpy())
        routes = {"row": rows, "ids": list(ids[rows]), "weights": list(weights[rows])}
        for name, columns in {"expert_tokens": _top_tokens(token, ids, weights), "routes": routes}.items():
            self._tables[name].append(pa.table({"layer": np.full(len(columns["row"]), layer, np.int32), **columns}))

    def tables(self) -> dict[str, pa.Table]:
        return {name: pa.concat_tables(tables) for name, tables in self._tables.items()}

    def _sample(self, document: Any, position: Any, domain: Any, token: Any) -> pa.Table:
        """Shown with their routes are the first stretches of unbroken text, one of each domain before a second."""
        stretch = np.cumsum(np.diff(sort_keys(document, position), prepend=-2) != 1) - 1
        firsts, turns, seen = np.flatnonzero(np.diff(stretch, prepend=-1)), [], dict[int, int]()
        for own in domain[firsts].tolist():
            seen[own] = seen.get(own, 0) + 1
            turns.append(seen[own])
        is_shown = np.isin(stretch, np.argsort(turns, kind="stable")[:TEXTS]) & (
            np.arange(len(token)) - firsts[stretch] < TEXT_TOKENS
        )
        spelled = [self._tokenizer.to_bytes([own]) if self._tokenizer else b"%d " % own for own in token.tolist()]
        columns = {"document": document, "position": position, "domain": pa.array(self._trace.domains).take(domain)}
        return pa.table(columns | {"token": token, "bytes": spelled, "stretch": stretch, "shown": is_shown})


def _top_tokens(token: Any, ids: Any, weights: Any) -> dict[str, Any]:
    """For each expert, the tokens that gave it the most weight in all, each with the row where it gave the most."""
    row, place = np.nonzero(weights)
    weight, keys = weights[row, place], ids[row, place].astype(np.int64) * MAX_TOKEN + token[row]
    order = np.lexsort((-weight, keys))
    keys, firsts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    experts, totals = keys // MAX_TOKEN, np.add.reduceat(weight[order], firsts) if len(keys) else weight
    ranked = np.lexsort((-totals, experts))
    top = ranked[np.arange(len(ranked)) - np.searchsorted(experts, experts) < TOP_TOKENS]
    columns = {
        "expert": experts[top],
        "token": keys[top] % MAX_TOKEN,
        "count": counts[top],
        "row": row[order][firsts][top],
    }
    return {name: values.astype(np.int32) for name, values in columns.items()}
