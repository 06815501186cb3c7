"""A checksum of a whole file, kept inside it as a value of its metadata.

The seal has the file's size too. A program that rewrites the file and copies the metadata changes the size, and that
voids the seal, so a user's own edit is not taken for damage.
"""

import os
import re
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32

KEY = "seal"
BLANK = f"kimi-k3-seal:{0:016x}:{0:08x}"  # the size and the CRC-32, which is taken with this in their place
PATTERN = re.compile(rb"kimi-k3-seal:([0-9a-f]{16}):([0-9a-f]{8})")
REACH_BYTES = 1 << 16  # from either end: safetensors has its metadata first, and Parquet last
PIECE_BYTES = 1 << 22


def seal(file: BinaryIO) -> None:
    """Fill in the `BLANK` of a file that has just been written."""
    size = file.seek(0, os.SEEK_END)
    place, _ = _find(file, size)[-1]
    checksum = _checksum(file, place)
    file.seek(place)
    file.write(f"kimi-k3-seal:{size:016x}:{checksum:08x}".encode())


def is_broken(path: Path) -> bool:
    """A file without a seal, as the first release wrote them, counts as sound."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        found = [(place, int(match[2], 16)) for place, match in _find(file, size) if int(match[1], 16) == size]
        return any(_checksum(file, place) != stored for place, stored in found)


def _find(file: BinaryIO, size: int) -> list[tuple[int, re.Match[bytes]]]:
    found = dict[int, re.Match[bytes]]()
    for start in (0, max(0, size - REACH_BYTES)):
        file.seek(start)
        found |= {start + match.start(): match for match in PATTERN.finditer(file.read(REACH_BYTES))}
    return list(found.items())


def _checksum(file: BinaryIO, place: int) -> int:
    checksum = file.seek(0)
    while piece := file.read(min(PIECE_BYTES, place - file.tell())):
        checksum = crc32(piece, checksum)
    checksum = crc32(BLANK.encode(), checksum)
    file.seek(place + len(BLANK))
    while piece := file.read(PIECE_BYTES):
        checksum = crc32(piece, checksum)
    return checksum
