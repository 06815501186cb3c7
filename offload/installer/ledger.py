"""What an install has on the disk. It is SQLite, which keeps it whole through kills and between processes."""

import contextlib
import json
import math
import os
import shutil
import sqlite3
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.mounts import is_local
from kimi_k3.offload.hub.repository import Listed
from kimi_k3.offload.installer.parts import Part, State

VERSION = 1
BUSY_SECONDS = 120
TOUCH_SECONDS = 5
DRIVE_ERRORS = tuple(f"SQLITE_{name}" for name in ("BUSY", "CANTOPEN", "FULL", "IOERR", "PERM", "PROTOCOL", "READONLY"))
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
        self.read_only = not all(os.access(place, os.W_OK) for place in (path.parent, path) if place.exists())
        self._touched: dict[tuple[str, int], float] = {}
        with self._translating():
            opened = self._snapshot() if self.read_only else path
            self._db = sqlite3.connect(opened, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        # A write-ahead log needs memory that all its users share, so a network file system gets a rollback journal.
        self._is_local = is_local(opened.parent)
        if not self._is_local:
            self._leave_the_log()
        self.query("PRAGMA fullfsync = ON")  # for macOS
        self._relax()
        [[self.version]] = self.query("PRAGMA user_version")
        if self.version > VERSION:
            raise K3Error(f"{path} is of a later version than {VERSION}. Upgrade kimi-k3-jax.")

    def _snapshot(self) -> Path:
        """A private copy, since SQLite must write to apply a log or a journal. A writer may make it outdated."""
        folder = Path(tempfile.mkdtemp(prefix="kimi-k3-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for suffix in ("-wal", "-journal", ""):
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(f"{self.path}{suffix}", folder / f"{self.path.name}{suffix}")
        return folder / self.path.name

    def _leave_the_log(self) -> None:
        """With the file to itself, SQLite can apply a log without shared memory."""
        for pragma in ("locking_mode = EXCLUSIVE", "journal_mode = DELETE", "locking_mode = NORMAL"):
            self.query(f"PRAGMA {pragma}")

    def _relax(self) -> None:
        """With a log, a power cut may undo the last changes. With a journal, the same setting could tear the file."""
        [[mode]] = self.query("PRAGMA journal_mode")
        self._has_log = mode == "wal"
        self.query(f"PRAGMA synchronous = {'NORMAL' if self._has_log else 'FULL'}")

    def create(self, settings: dict[str, Any], files: Iterable[Listed]) -> None:
        if self._is_local:
            self.query("PRAGMA journal_mode = WAL")
            self._relax()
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
        except (sqlite3.Error, OSError, UnicodeError) as error:
            if not str(getattr(error, "sqlite_errorname", "SQLITE_IOERR")).startswith(DRIVE_ERRORS):
                raise self.damaged(str(error)) from error
            raise K3Error(f"{self.path}: {error}. Check that its drive has room and is writable.") from error

    def damaged(self, sign: str) -> K3Error:
        cure = "Delete it and run `kimi-k3 download HUB_ID --dir FOLDER` again, which keeps the whole shards."
        return K3Error(f"{self.path} is damaged: {sign:.120}. {cure}")

    def setting(self, name: str) -> Any:
        rows = self.query("SELECT value FROM settings WHERE name = ?", name)
        try:
            return json.loads(rows[0][0]) if rows else None
        except (ValueError, TypeError) as error:
            raise self.damaged(f"its {name} cannot be read") from error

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
        change = "UPDATE parts SET state = ?, claim = claim + 1, used = ? WHERE file = ? AND start = ?"
        changed = []
        with self.transaction():
            for part in parts:
                self.query(change, state, time.time(), part.file, part.start)
                changed += self.parts("file = ? AND start = ?", part.file, part.start)
        return changed

    def settle(self, parts: Iterable[Part]) -> None:
        """Store the new state of claimed parts, unless another thread or process has taken them over."""
        change = "UPDATE parts SET state = ?, crc = ? WHERE file = ? AND start = ? AND claim = ?"
        with self.transaction():
            for part in parts:
                self.query(change, part.state, part.crc, part.file, part.start, part.claim)

    def touch(self, parts: Iterable[Part]) -> None:
        """Mark parts as used, the last most recently. With a journal each commit syncs, so marks are gathered."""
        with self._lock:
            for part in parts:
                self._touched[part.file, part.start] = time.time()
            if self._has_log or time.time() - min(self._touched.values(), default=math.inf) > TOUCH_SECONDS:
                self.store_touches()

    def store_touches(self) -> None:
        """A full disk is ignored, so that a run goes on."""
        with self._lock, contextlib.suppress(K3Error):
            touched, self._touched = self._touched, {}
            with self.transaction() if touched else contextlib.nullcontext():
                for (file, start), used in touched.items():
                    self.query("UPDATE parts SET used = ? WHERE file = ? AND start = ?", used, file, start)

    @contextlib.contextmanager
    def durably(self) -> Iterator[None]:
        with self._lock:
            self.query("PRAGMA synchronous = FULL")
            yield
            self._relax()

    def evictable_bytes(self) -> int:
        [[size]] = self.query(f"SELECT total(stop - start) FROM parts WHERE state > 0 AND {EVICTABLE}")
        return int(size)
