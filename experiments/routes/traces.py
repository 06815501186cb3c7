"""Reading a routing trace a layer and a few thousand tokens at a time."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import DEFAULT_DOMAIN, MAX_DOMAINS
from kimi_k3.offload.disk import seals
from kimi_k3.offload.disk.tables import open_table
from kimi_k3.offload.runner.trace import FORMAT, SCHEMA, VERSION

BATCH_ROWS = 1 << 14
MAX_EXPERTS, MAX_LAYERS, MAX_TOKEN = 4096, 4096, 1 << 22
MAX_PAIRS_BYTES = 200_000_000
K3_ROUTING = {"experts": 896, "top_k": 16, "expert_bytes": 17_547_264}  # which a file of pairs does not say


@dataclass(frozen=True)
class TraceRows:
    """Consecutive rows of one layer. What the trace does not record is None."""

    document: NDArray[np.int32]
    position: NDArray[np.int32]
    domain: NDArray[np.intp]  # an index into the trace's `domains`
    ids: NDArray[np.int32]
    token: NDArray[np.int32] | None = None
    weights: NDArray[np.float32] | None = None
    saliency: NDArray[np.float32] | None = None
    guess: NDArray[np.int32] | None = None


def sort_keys(document: NDArray[np.int32], position: NDArray[np.int32]) -> NDArray[np.int64]:
    """Numbers that order rows by document and position. Within a document they differ as the positions do."""
    return document.astype(np.int64) << 32 | position


class Trace:
    def __init__(self, path: Path, about: dict[str, Any]) -> None:
        self.path, self.variant = path, about.get("variant")
        self.origin = about.get("origin")  # of its model's weights
        self.layers: list[int] = list(about["layers"])
        self.experts, self.top_k, self.expert_bytes = (about[key] for key in ("experts", "top_k", "expert_bytes"))
        self.domains: list[str] = []  # as they are met
        integers = all(type(value) is int for value in (self.experts, self.top_k, self.expert_bytes, *self.layers))
        if not (integers and 0 < self.top_k <= self.experts <= MAX_EXPERTS and 0 < len(self.layers) <= MAX_LAYERS):
            raise ValueError("its model has no experts, or more than the limit")

    def batches(self, layer: int) -> Iterator[TraceRows]:
        raise NotImplementedError


def open_trace(path: Path) -> Trace:
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        return _ParquetTrace(path) if is_parquet else PairsTrace(path)
    except OSError as error:
        raise K3Error(f"{path} could not be read: {error.strerror or error}.") from error
    except (ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise K3Error(f"{path} is not a routing trace: {error!s:.160}.") from error


class _ParquetTrace(Trace):
    def __init__(self, path: Path) -> None:
        if seals.is_broken(path):
            raise K3Error(f"{path} is damaged: it does not match its checksum.")
        self._file = open_table(path, pre_buffer=False, buffer_size=1 << 20)
        metadata = self._file.schema_arrow.metadata or {}
        if metadata.get(b"format") != FORMAT.encode():
            raise ValueError(f"its metadata lacks the format {FORMAT}")
        if metadata[b"version"] != str(VERSION).encode():
            raise K3Error(f"{path} is a trace of a later version than {VERSION}. Upgrade kimi-k3-jax.")
        if missing := set(SCHEMA.names) - {"saliency", "guess"} - set(self._file.schema_arrow.names):
            raise ValueError(f"it lacks the column {min(missing)}")
        super().__init__(path, json.loads(metadata[b"model"]))
        column = [self._file.schema.column(n).path for n in range(len(self._file.schema))].index("layer")
        spans = (self._file.metadata.row_group(n).column(column).statistics for n in range(self._file.num_row_groups))
        self._spans = [(span.min, span.max) if span and span.has_min_max else (0, MAX_LAYERS) for span in spans]

    def batches(self, layer: int) -> Iterator[TraceRows]:
        last = -1
        try:
            for table in self._tables(layer):
                batch = self._batch(table)
                order = np.append(last, sort_keys(batch.document, batch.position))
                if (np.diff(order) <= 0).any():
                    raise ValueError("its rows are not sorted by document and position")
                last = order[-1]
                yield batch
            if last < 0:
                raise ValueError("it has no rows")
        except (OSError, ValueError, TypeError, pa.ArrowException) as error:
            raise K3Error(f"{self.path}, layer {layer}: {error!s:.160}.") from error

    def _tables(self, layer: int) -> Iterator[pa.Table]:
        """Tables of BATCH_ROWS rows each, whatever the file's row groups, so that sums always round the same way."""
        groups = [number for number, (low, high) in enumerate(self._spans) if low <= layer <= high]
        held = self._file.schema_arrow.empty_table()
        for group in groups:
            for batch in self._file.iter_batches(BATCH_ROWS, [group], use_threads=False):
                held = pa.concat_tables([held, pa.table(batch.filter(batch["layer"].to_numpy() == layer))])
                if len(held) >= BATCH_ROWS:
                    yield held.slice(0, BATCH_ROWS).combine_chunks()
                    held = held.slice(BATCH_ROWS)
        if len(held):
            yield held.combine_chunks()

    def _batch(self, table: pa.Table) -> TraceRows:
        def lists(name: str, dtype: Any) -> Any:
            if name not in table.column_names or table[name].null_count:
                return None
            values = table[name].combine_chunks()
            if (values.value_lengths().to_numpy() != self.top_k).any():
                raise ValueError(f"a row's {name} do not number {self.top_k}")
            values = values.flatten().cast(pa.from_numpy_dtype(dtype)).to_numpy().reshape(-1, self.top_k)
            if not (0 <= values.min() <= values.max() < (self.experts if dtype is np.int32 else np.inf)):
                raise ValueError(f"its {name} are out of range")
            return values

        names = table["domain"].combine_chunks().cast(pa.string()).fill_null(DEFAULT_DOMAIN).dictionary_encode()
        self.domains = list(dict.fromkeys([*self.domains, *names.dictionary.to_pylist()]))
        if len(self.domains) > MAX_DOMAINS:
            raise ValueError(f"it has more than {MAX_DOMAINS} domains")
        domain = np.array([self.domains.index(name) for name in names.dictionary.to_pylist()])[names.indices.to_numpy()]
        keys = "document", "position", "token"
        document, position, token = (table[name].combine_chunks().cast(pa.int32()).to_numpy() for name in keys)
        if (ids := lists("ids", np.int32)) is None or not 0 <= token.min() <= token.max() < MAX_TOKEN:
            raise ValueError("a row has no ids, or a token out of range")
        weights, saliency = lists("weights", np.float32), lists("saliency", np.float32)
        return TraceRows(document, position, domain, ids, token, weights, saliency, lists("guess", np.int32))


class PairsTrace(Trace):
    """kimi-k3-in-c's format: little-endian int32 pairs of layer and expert, ordered [pass][layer][position][16].

    A pass that repeats the one before and goes further is a recomputed prefix, and only its new positions count.
    """

    def __init__(self, path: Path) -> None:
        if not 0 < (size := path.stat().st_size) <= MAX_PAIRS_BYTES or size % (8 * K3_ROUTING["top_k"]):
            raise ValueError("it is neither Parquet nor up to 200 MB of (layer, expert) pairs in groups of 16")
        self.pairs = np.fromfile(path, "<i4").reshape(-1, 2)
        if self.pairs.min() < 0 or np.any(self.pairs.max(axis=0) >= (MAX_LAYERS, K3_ROUTING["experts"])):
            raise ValueError("it is not Parquet, and as (layer, expert) pairs its numbers are out of range")
        super().__init__(path, {"layers": np.unique(self.pairs[:, 0]).tolist(), **K3_ROUTING})
        self.domains = [DEFAULT_DOMAIN]
        passes: list[NDArray[np.int32]] = []
        for pairs in np.split(self.pairs, np.flatnonzero(np.diff(self.pairs[:, 0]) < 0) + 1):
            whole = len(pairs) % (len(self.layers) * self.top_k) == 0
            if not whole or np.any(self.layers != pairs[:, 0].reshape(len(self.layers), -1).T):
                raise ValueError("a pass does not give each layer 16 experts for each position")
            routes = pairs[:, 1].reshape(len(self.layers), -1, self.top_k)
            if (
                passes
                and routes.shape[1] > passes[-1].shape[1]
                and np.array_equal(routes[:, : passes[-1].shape[1]], passes[-1])
            ):
                passes.pop()
            passes.append(routes)
        self._routes = np.concatenate(passes, axis=1)

    def batches(self, layer: int) -> Iterator[TraceRows]:
        ids = self._routes[self.layers.index(layer)]
        yield TraceRows(
            np.zeros(len(ids), np.int32), np.arange(len(ids), dtype=np.int32), np.zeros(len(ids), np.intp), ids
        )
