"""Sizes as people write them. A GB is 10**9 bytes."""

import re
from decimal import Decimal

from kimi_k3.errors import K3Error


def parse_size(size: str | int) -> int:
    """Bytes from a number of them, or from text such as `16GB`, `1.5 GiB` or `500m`."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?|\.\d{1,18})\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise K3Error(f"{size!r:.40} is not a size. Write a number and a unit, such as 16GB or 500MB.")
    number, prefix, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def format_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size:.0f} B"
