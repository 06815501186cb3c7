"""Writing files whole or not at all, and refusing early a place that cannot take them."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.sizes import format_size


def sync(descriptor: int) -> None:
    """Put a file on the drive. On macOS `fsync` stops at the drive's cache, and not all file systems go further."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_path(path: Path) -> None:
    """Sync a file, or the names in a folder. Some file systems cannot sync a folder."""
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete. If `durable`, that outlasts a power cut."""
    require_writable(path)
    partial = path.with_name(f".{path.name:.48}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            if durable:
                sync(file.fileno())
        partial.replace(path)
        if durable:
            sync_path(path.parent)
    except OSError as error:
        raise K3Error(f"Cannot write {path}: {write_failure(error)}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_file(path: Path, contents: bytes) -> None:
    with write_atomically(path) as file:
        file.write(contents)


def write_failure(error: OSError) -> str:
    """Its cause, and its cure if that is known."""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return f"{error.strerror}." + " Make room, or choose a place on another drive." * is_full


def make_private(path: Path) -> None:
    """Leave a file or a folder to its owner alone, where the file system has permissions and the path is ours."""
    with contextlib.suppress(OSError):
        path.chmod(0o700 if path.is_dir() else 0o600)


def require_empty(folder: Path, what: str) -> None:
    """Refuse a folder that has a user's files, which could be overwritten. Hidden ones do not count."""
    if folder.is_dir() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise K3Error(f"{folder} is not empty, and holds no {what}. Choose another folder.")


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise K3Error(f"Cannot create {folder}: {error.strerror}. Set KIMI_K3_HOME to a writable folder.") from error
    return folder


def require_space(folder: Path, size: int, purpose: str, cure: str) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise K3Error(
            f"Not enough disk space: {purpose} needs {format_size(size)} in {folder}, "
            f"which has {format_size(free)} free. {cure}"
        )


def require_writable(path: Path) -> None:
    """Make an output file's folder, or refuse it now rather than after the hours of work that were to be saved."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():
            raise K3Error(f"Cannot write {path}: it exists and is not an ordinary file.")
    except FileExistsError as error:
        raise K3Error(f"Cannot write {path}: {error.filename} is not a folder.") from error
    except OSError as error:
        raise K3Error(f"Cannot write {path}: {error.strerror}.") from error
    if not os.access(path.parent, os.W_OK):
        raise K3Error(f"Cannot write {path}: its folder is read-only.")
