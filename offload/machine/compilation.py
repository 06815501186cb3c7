"""Keeping compiled programs from run to run.

JAX writes its cache's entries in place, has no checksum for them, and never replaces one that it cannot read.
"""

import contextlib
import os
from pathlib import Path

import jax
from zlib_ng.zlib_ng import crc32

from kimi_k3.compat import serve_compilation_cache
from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.disk.writing import make_folder, write_atomically

VERSION = 1


class CheckedCache:
    """An entry is a CRC-32 and then JAX's bytes. One that does not match is a miss, so it is compiled and replaced."""

    def __init__(self, folder: Path) -> None:
        self._path = folder  # JAX reads this name

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            entry = self._entry(key).read_bytes()
            if entry[4:] and entry[:4] == _checksum(entry[4:]):
                return entry[4:]
        return None

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(K3Error), write_atomically(self._entry(key), durable=False) as file:
            file.write(_checksum(value) + value)

    def _entry(self, key: str) -> Path:
        return self._path / f"{key}-v{VERSION}-cache"


def _checksum(value: bytes) -> bytes:
    return crc32(value).to_bytes(4, "little")


def keep_compilations() -> None:
    """Turn on JAX's persistent cache, unless the user has one or there is nowhere to write it."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    try:
        folder = make_folder(home() / "compiled")
    except K3Error:
        return
    if os.access(folder, os.W_OK):
        serve_compilation_cache(str(folder), CheckedCache(folder))
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
