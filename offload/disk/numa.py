"""Spreading a buffer's pages over the sockets of a machine that has several, so that every core finds it equally near.

Linux would put each page beside the thread that first wrote it, and the few threads that read the disk write them all.
"""

import ctypes
import functools
import os
import platform
from pathlib import Path

SYSTEM_CALLS = {"x86_64": (237, 239), "aarch64": (235, 236)}  # mbind and get_mempolicy, which glibc does not wrap
DEFAULT, INTERLEAVE = 0, 3
MOST_NODES = 64


@functools.cache
def spread_nodes(root: Path = Path("/")) -> tuple[int, ...]:
    """The nodes that have this process's cores; none if there is only one, or if `numactl` has set a policy."""
    folders = list(root.glob("sys/devices/system/node/node[0-9]*"))
    if len(folders) < 2 or platform.machine() not in SYSTEM_CALLS or _policy() != DEFAULT:
        return ()
    cores = os.sched_getaffinity(0)
    used = (folder for folder in folders if any((folder / f"cpu{core}").exists() for core in cores))
    nodes = sorted(node for folder in used if (node := int(folder.name.removeprefix("node"))) < MOST_NODES)
    return tuple(nodes) if nodes[1:] else ()


def spread(address: int, size: int, nodes: tuple[int, ...]) -> bool:
    """For pages not yet touched. Returns whether Linux agreed; a container may refuse, and only speed is lost."""
    mask = ctypes.c_ulong(sum(1 << node for node in nodes))
    return _call(0, address, size, INTERLEAVE, ctypes.addressof(mask), MOST_NODES + 1, 0) == 0


def _policy() -> int:
    mode = ctypes.c_int(DEFAULT)
    _call(1, ctypes.addressof(mode), 0, 0, 0, 0)
    return mode.value


def _call(which: int, *arguments: int) -> int:
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (SYSTEM_CALLS[platform.machine()][which], *arguments)))
