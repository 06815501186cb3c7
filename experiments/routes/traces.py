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
from kimi_k3.experiments.routes import routed_experts
from kimi_k3.experiments.routes.routed_experts import K3, RoutedModel
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.disk import seals
from kimi_k3.offload.disk.tables import open_table
from kimi_k3.offload.runner.trace import FORMAT, SCHEMA, VERSION

BATCH_ROWS = 1 << 14
MAX_EXPERTS, MAX_LAYERS, MAX_TOKEN = 4096, 4096, 1 << 22
MAX_PAIRS_BYTES = 200_000_000
ZEROS_OF_NO_TRACE = 64  # pairs. A server that recorded nothing returns zeros, which would pass for expert 0 of layer 0
K3_ROUTING = {"experts": K3.experts, "top_k": K3.top_k, "expert_bytes": K3.expert_bytes}  # which pairs do not say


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
        self.model_layers: list[int] = list(about["layers"])  # all that have experts
        self.first_layers = about.get("first_layers")  # if only those were run
        self.layers = [layer for layer in self.model_layers if not self.first_layers or layer < self.first_layers]
        self.experts, self.top_k, self.expert_bytes = (about[key] for key in ("experts", "top_k", "expert_bytes"))
        self.domains: list[str] = []  # as they are met
        integers = all(
            type(value) is int for value in (self.experts, self.top_k, self.expert_bytes, *self.model_layers)
        )
        if not (integers and 0 < self.top_k <= self.experts <= MAX_EXPERTS and 0 < len(self.layers) <= MAX_LAYERS):
            raise ValueError("its model has no experts, or more than the limit")
        self._experts_by_layer: list[int] = about.get("experts_by_layer") or []  # if they differ
        if self._experts_by_layer and max(self.layers) >= len(self._experts_by_layer):
            raise ValueError("it lacks the number of experts in some layers")
        if not all(self.top_k <= self.experts_in(layer) <= self.experts for layer in self.layers):
            raise ValueError("a layer's number of experts is out of range")

    def experts_in(self, layer: int) -> int:
        """`experts` is the most that a layer has."""
        return int(self._experts_by_layer[layer]) if self._experts_by_layer else self.experts

    def batches(self, layer: int) -> Iterator[TraceRows]:
        raise NotImplementedError

    def described(self) -> dict[str, Any]:
        """For a study's summary."""
        about = {"path": str(self.path), "experts": self.experts, "top_k": self.top_k, "variant": self.variant}
        if (fewest := min(map(self.experts_in, self.layers))) < self.experts:
            about |= {"fewest_experts": fewest}
        if self.layers != self.model_layers:
            about |= {"first_layers": self.first_layers, "model_moe_layers": len(self.model_layers)}
        return about


def open_trace(path: Path, model: ModelName = NANO) -> Trace:
    """`model` is for a server's routed experts. If it is the default, they may be Kimi K3's too."""
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        return _ParquetTrace(path) if is_parquet else _open_outside(path, model)
    except OSError as error:
        raise K3Error(f"{path} could not be read: {error.strerror or error}.") from error
    except (ValueError, KeyError, TypeError, EOFError, RecursionError, pa.ArrowException) as error:
        raise K3Error(f"{path} is not a routing trace: {str(error).rstrip('.?'):.600}.") from error


def _open_outside(path: Path, model: ModelName) -> Trace:
    def models() -> list[RoutedModel]:
        return [RoutedModel.named(model), *([K3] if model == NANO else [])]

    if (arrays := routed_experts.read_described(path)) is not None:
        return ServerTrace(path, *routed_experts.match(arrays, models()))
    bare = routed_experts.read_bare(path)
    try:
        trace = PairsTrace(path)
        if trace.pairs[:ZEROS_OF_NO_TRACE].any() or len(trace.pairs) < ZEROS_OF_NO_TRACE:
            return trace
        as_pairs = "it begins with zeros alone"
    except ValueError as error:
        as_pairs = str(error)
    try:
        return ServerTrace(path, *routed_experts.match([bare], models()))
    except ValueError as error:
        raise ValueError(f"as kimi-k3-in-c's, {as_pairs}; {error}") from error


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
                batch = self._batch(table, self.experts_in(layer))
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

    def _batch(self, table: pa.Table, experts: int) -> TraceRows:
        def lists(name: str, dtype: Any) -> Any:
            if name not in table.column_names or table[name].null_count:
                return None
            values = table[name].combine_chunks()
            if (values.value_lengths().to_numpy() != self.top_k).any():
                raise ValueError(f"a row's {name} do not number {self.top_k}")
            values = values.flatten().cast(pa.from_numpy_dtype(dtype)).to_numpy().reshape(-1, self.top_k)
            if not (0 <= values.min() <= values.max() < (experts if dtype is np.int32 else np.inf)):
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
            raise ValueError("it is not up to 200 MB of (layer, expert) pairs in groups of 16")
        self.pairs = np.fromfile(path, "<i4").reshape(-1, 2)
        if self.pairs.min() < 0 or np.any(self.pairs.max(axis=0) >= (MAX_LAYERS, K3_ROUTING["experts"])):
            raise ValueError("its (layer, expert) pairs are out of range")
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


class ServerTrace(Trace):
    """The routed experts of vLLM or SGLang. Each request is a document."""

    def __init__(self, path: Path, model: RoutedModel, requests: list[routed_experts.Request]) -> None:
        super().__init__(path, model._asdict() | {"layers": model.moe_layers})
        self.domains = [DEFAULT_DOMAIN]
        self._model_name = model.name
        self._requests = requests

    def described(self) -> dict[str, Any]:
        without_routes = sum(len(request.ids) - len(request.positions) for request in self._requests)
        about = {"taken_for": self._model_name, "requests": len(self._requests), "without_routes": without_routes}
        return super().described() | about

    def batches(self, layer: int) -> Iterator[TraceRows]:
        """Short requests share a batch, since each costs the analysis as much as thousands of rows."""
        held: list[tuple[NDArray[Any], ...]] = []
        held_rows = 0
        for document, request in enumerate(self._requests):
            for first in range(0, len(request.positions), BATCH_ROWS):
                positions = request.positions[first : first + BATCH_ROWS]
                if held_rows + len(positions) > BATCH_ROWS:
                    yield _joined(held)
                    held = []
                    held_rows = 0
                held.append((np.full(len(positions), document), positions, request.ids[positions, request.rows[layer]]))
                held_rows += len(positions)
        yield _joined(held)


def _joined(pieces: list[tuple[NDArray[Any], ...]]) -> TraceRows:
    columns = (np.concatenate([piece.astype(np.int32) for piece in column]) for column in zip(*pieces, strict=True))
    document, position, ids = columns
    return TraceRows(document, position, np.zeros(len(ids), np.intp), ids)
