"""Results on their way from every process's collectors to the one store."""

from collections import defaultdict

import pyarrow as pa

from kimi_k3.experiments.sweep.store import Store
from kimi_k3.offload.machine.hosts import Hosts


class Outbox:
    def __init__(self, hosts: Hosts, store: Store) -> None:
        self._hosts, self._store = hosts, store
        self._tables: dict[str, list[pa.Table]] = defaultdict(list)

    def add(self, name: str, tables: list[pa.Table]) -> None:
        """They have a column `document`."""
        self._tables[name] += tables

    def deliver(self, layer: int, first_document: int) -> None:
        """Every process calls this, and the first one stores a part of each name, in the order of documents."""
        tables, self._tables = self._tables, defaultdict(list)
        for name in sorted({name for names in self._hosts.tell(list(tables)) for name in names}):
            own = tables.pop(name, [])
            if self._hosts.count > 1:
                messages = self._hosts.exchange(_to_bytes(own) if own else b"")
                own = [pa.ipc.open_stream(message).read_all() for message in messages if message]
            if own and self._hosts.index == 0:
                self._store.add_part(name, layer, first_document, pa.concat_tables(own).sort_by("document"))


def _to_bytes(tables: list[pa.Table]) -> bytes:
    sink, table = pa.BufferOutputStream(), pa.concat_tables(tables).combine_chunks()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()
