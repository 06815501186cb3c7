"""What this process may use of the machine's memory, cores and open files, and what it has used."""

import contextlib
import math
import os
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from kimi_k3.errors import K3Error
from kimi_k3.kernels import library
from kimi_k3.kernels.library import allowed_cores

HEADROOM = 0.2  # a machine that pages is far slower than one with a smaller cache
OPEN_FILES = 10_240  # the most that macOS grants

_most_threads = sys.maxsize


def default_budget(returned_bytes: int = 0, gpu_bytes: int = 0) -> int:
    """What the process holds, and most of what the machine and its control groups have left.

    `returned_bytes` of what the process holds are counted as free. `gpu_bytes` are taken off the machine's free memory.
    """
    free = min([max(0, psutil.virtual_memory().available - gpu_bytes), *cgroup_room()]) + returned_bytes
    return resident_bytes() - returned_bytes + int((1 - HEADROOM) * free)


def cgroup_room(root: Path = Path("/")) -> Iterator[int]:
    """The room under each memory limit that binds this process, leaving out page cache that can be dropped."""
    for folder in _cgroups("memory", root):
        for limit_name, held_name in ("memory.max", "(?:anon|shmem)"), ("memory.limit_in_bytes", "total_(?:rss|shmem)"):
            if (limit := _read(folder / limit_name)).isdigit():
                held = re.findall(rf"^{held_name} (\d+)$", _read(folder / "memory.stat"), re.MULTILINE)
                yield max(0, int(limit) - sum(map(int, held)))


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that it may run on, or fewer under `--threads` or a control group's quota (`docker run --cpus`)."""
    cores = [allowed_cores(), _most_threads]
    for folder in _cgroups("cpu", root):
        first_version = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        if quota := re.fullmatch(r"(\d+) ([1-9]\d*)", _read(folder / "cpu.max") or first_version):
            cores.append(math.ceil(int(quota[1]) / int(quota[2])))
    return max(1, min(cores))


def limit_threads(threads: int | None) -> int:
    """Cap the cores that the whole process computes on; None keeps any earlier cap. Returns their number.

    XLA reads it once, when it starts. It would take every core that it sees, and a quota would throttle them together.
    """
    global _most_threads
    if threads is not None and threads < 1:
        raise K3Error(f"threads must be 1 or more, not {threads!r}.")
    _most_threads = threads or _most_threads
    if (cores := usable_cores()) < allowed_cores() and (threads or not os.environ.keys() & {"PJRT_NPROC", "NPROC"}):
        os.environ["PJRT_NPROC"] = os.environ["NPROC"] = str(cores)  # the second is for older versions
    with contextlib.suppress(library.UnavailableError):
        library.set_threads(cores)
    return cores


def allow_open_files() -> None:
    """K3 and its rounded copy are 190 files, and macOS allows 256 unless it is asked for more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in either version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would include the parent's size at the fork
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
