"""What memory this process may use, and what it has used."""

import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

HEADROOM = 0.2  # a machine that pages is far slower than one with a smaller cache


def default_budget(returned_bytes: int = 0) -> int:
    """What the process holds, and most of what the machine and its control groups have left.

    `returned_bytes` of what the process holds are counted as free.
    """
    free = min([psutil.virtual_memory().available, *cgroup_room()]) + returned_bytes
    return resident_bytes() - returned_bytes + int((1 - HEADROOM) * free)


def cgroup_room(root: Path = Path("/")) -> Iterator[int]:
    """The room under each memory limit that binds this process, leaving out page cache that can be dropped."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, limit_name, held_name = root / "sys/fs/cgroup", "memory.max", "(?:anon|shmem)"
        elif "memory" in controllers.split(","):
            mount, limit_name, held_name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_(?:rss|shmem)"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (mount / level for level in (group, *group.parents)):
            if (folder / limit_name).exists() and (limit := (folder / limit_name).read_text().strip()).isdigit():
                usage = folder / "memory.stat"
                held = re.findall(rf"^{held_name} (\d+)$", usage.read_text() if usage.exists() else "", re.MULTILINE)
                yield max(0, int(limit) - sum(map(int, held)))


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would include the parent's size at the fork
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
