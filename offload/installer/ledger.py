"""What an install has on the disk. It is SQLite, which keeps it whole through kills and between processes."""

import contextlib
import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from kimi_k3.errors import K3Error
from kimi_k3.offload.hub.repository import Listed
from kimi_k3.offload.installer.parts import Part, State

VERSION = 1
BUSY_SECONDS = 120
SCHEMA = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT)",
    "CREATE TABLE files (name TEXT PRIMARY KEY, size INT, digest TEXT, role TEXT, stamp TEXT, repairs INT DEFAULT 0)",
    "CREATE TABLE parts (file TEXT, start INT, stop INT, layer INT, expert INT, state INT, crc INT, claim INT, "
    "used REAL, PRIMARY KEY (file, start)) WITHOUT ROWID",
    "CREATE INDEX by_use ON parts (state, used)",
)
EVICTABLE = "expert IS NOT NULL AND file IN (SELECT name FROM files WHERE stamp IS NULL)"


@dataclass(frozen=True)
class Entry(Listed):
    role: str | None = None  # "shard" or "small" once the install has taken the file on
    stamp: str | None = None  # of the whole file, when its hash last matched
    repairs: int = 0


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.RLock()
        with self._translating():
            uri = path.resolve().as_uri() + ("" if os.access(path.parent, os.W_OK) else "?immutable=1")
            self._db = sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
        weakref.finalize(self, self._db.close)
        self.query("PRAGMA synchronous = NORMAL")  # a power cut may undo the last changes
        [[self.version]] = self.query("PRAGMA user_version")
        if self.version > VERSION:
            raise K3Error(f"{path} is of a later version than {VERSION}. Upgrade kimi-k3-jax.")

    def create(self, settings: dict[str, Any], files: Iterable[Listed]) -> None:
        self.query("PRAGMA journal_mode = WAL")
        with self.transaction():
            for statement in (*SCHEMA, f"PRAGMA user_version = {VERSION}"):
                self.query(statement)
            self.configure(**settings)
            for file in files:
                self.query("INSERT OR REPLACE INTO files (name, size, digest) VALUES (?, ?, ?)", *astuple(file))
        self.version = VERSION

    def query(self, statement: str, *values: Any) -> list[Any]:
        with self._lock, self._translating():
            return self._db.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock, self._translating(), self._db:
            self.query("BEGIN IMMEDIATE")
            yield

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise K3Error(f"{self.path}: {error}. Check that its drive has room and is writable.") from error

    def setting(self, name: str) -> Any:
        rows = self.query("SELECT value FROM settings WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def configure(self, **settings: Any) -> None:
        for name, value in settings.items():
            self.query("INSERT OR REPLACE INTO settings VALUES (?, ?)", name, json.dumps(value))

    def entries(self, role: str | None = None) -> dict[str, Entry]:
        rows = self.query("SELECT * FROM files WHERE ? IS NULL OR role = ? ORDER BY name", role, role)
        return {row[0]: Entry(*row) for row in rows}

    def update(self, name: str, **fields: Any) -> None:
        columns = ", ".join(f"{key} = ?" for key in fields)
        self.query(f"UPDATE files SET {columns} WHERE name = ?", *fields.values(), name)

    def parts(self, condition: str, *values: Any) -> list[Part]:
        return [Part(*row) for row in self.query(f"SELECT * FROM parts WHERE {condition}", *values)]

    def overlapping(self, name: str, start: int = 0, stop: int = 2**62) -> list[Part]:
        first = "SELECT max(start) FROM parts WHERE file = ? AND start <= ?"
        return self.parts(f"file = ? AND start >= ({first}) AND start < ? ORDER BY start", name, name, start, stop)

    def add(self, parts: Iterable[Part]) -> None:
        with self.transaction():
            for part in parts:
                self.query("INSERT OR IGNORE INTO parts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", *part)

    def hand_over(self, parts: Iterable[Part], state: State) -> list[Part]:
        """Set the state whatever it was, which voids earlier claims."""
        change = "UPDATE parts SET state = ?, claim = claim + 1, used = ? WHERE file = ? AND start = ? RETURNING *"
        with self.transaction():
            return [Part(*self.query(change, state, time.time(), part.file, part.start)[0]) for part in parts]

    def settle(self, parts: Iterable[Part]) -> None:
        """Store the new state of claimed parts, unless another thread or process has taken them over."""
        change = "UPDATE parts SET state = ?, crc = ? WHERE file = ? AND start = ? AND claim = ?"
        with self.transaction():
            for part in parts:
                self.query(change, part.state, part.crc, part.file, part.start, part.claim)

    def touch(self, parts: Iterable[Part]) -> None:
        """Mark parts as used, the last most recently. A full or read-only disk is ignored, so that a run goes on."""
        with contextlib.suppress(K3Error), self.transaction():
            for part in parts:
                self.query("UPDATE parts SET used = ? WHERE file = ? AND start = ?", time.time(), part.file, part.start)

    @contextlib.contextmanager
    def durably(self) -> Iterator[None]:
        with self._lock:
            self.query("PRAGMA synchronous = FULL")
            yield
            self.query("PRAGMA synchronous = NORMAL")

    def evictable_bytes(self) -> int:
        [[size]] = self.query(f"SELECT total(stop - start) FROM parts WHERE state > 0 AND {EVICTABLE}")
        return int(size)
