"""Collectors make a study's tables from what a sweep's passes capture, and the first process stores them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.experiments.sweep.store import Store
from kimi_k3.offload.machine.hosts import Hosts
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures

Tables = dict[str, list[pa.Table]]  # by name; each has a column `document`


@dataclass(frozen=True, eq=False)
class Place:
    """A chunk, and where it belongs in the sweep."""

    chunk: Chunk
    document: int
    arm: int
    targets: NDArray[np.int32]  # of the whole document
    baseline: Chunk  # that has the same positions
    turn: tuple[int, int]  # chunks run in the order of this
    is_repeat: bool = False  # the baseline's, whose results an earlier wave gave: store nothing of it


class Collector:
    """It holds nothing from one layer to the next, so a sweep can resume between any two.

    A baseline's chunk comes before the other arms' of the same positions. In a layer, they follow it at once.
    """

    sites = frozenset[str]()
    row_bytes = 0  # that its sites add to each row of a chunk
    last_layer: int | None = None  # if it has no use for later layers, or for logits

    def first_logit(self, length: int) -> int:
        """The first position of a document whose logits it needs."""
        return 0

    def tabulate_layer(self, layer: int, captured: dict[Place, Captures]) -> Tables:
        return {}

    def begin_logits(self, places: list[Place]) -> None:
        """Called with all those whose logits will follow."""

    def add_logits(self, starts: dict[Place, int], first_token: int, logits: Float[Array, "rows tokens"]) -> None:
        """Called for each slice of the vocabulary in turn, with a group's logits and the first row of each place."""

    def tabulate_logits(self) -> Tables:
        """Called at the end of a wave."""
        return {}


def deliver(tables: Tables, hosts: Hosts, store: Store, layer: int, first_document: int, first_arm: int) -> None:
    """Every process calls this, and the first one stores a part of each name, in the order of documents."""
    for name in sorted({name for names in hosts.tell(list(tables)) for name in names}):
        if gathered := hosts.gather_on_first(tables.pop(name, []), _to_bytes, _from_bytes):
            part = f"{name}+{first_arm}" if first_arm else name
            store.add_part(part, layer, first_document, pa.concat_tables(gathered).sort_by("document"))


def _from_bytes(message: bytes) -> list[pa.Table]:
    return [pa.ipc.open_stream(message).read_all()]


def _to_bytes(tables: list[pa.Table]) -> bytes:
    sink, table = pa.BufferOutputStream(), pa.concat_tables(tables).combine_chunks()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()
