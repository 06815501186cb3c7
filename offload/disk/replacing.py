"""An output file takes the place of an earlier one of its own format, and of nothing else."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.writing import require_writable


def require_replaceable(path: Path, format: str, read_format: Callable[[], str]) -> None:
    """`read_format` gives the format that the file says it has, or raises anything. An empty file holds nothing."""
    require_writable(path)
    if not path.exists() or not path.stat().st_size:
        return
    with contextlib.suppress(Exception):
        if read_format() == format:
            return
    raise K3Error(f"{path} exists and is not a {format} file, so it is left alone. Choose another name, or delete it.")
