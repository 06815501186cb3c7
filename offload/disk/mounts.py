"""The drive that a path is on, and its kind of file system."""

import os
import re
from pathlib import Path

import psutil

# Any other kind may be shared between hosts.
LOCAL = re.compile("apfs|bcachefs|btrfs|exfat|ext[234]|f2fs|fuseblk|hfs|jfs|ntfs3?|overlay|ramfs|tmpfs|vfat|xfs|zfs")


def mount_point(path: Path) -> Path:
    device, real = path.stat().st_dev, Path(os.path.realpath(path))
    for parent in real.parents:
        if parent.stat().st_dev != device:
            break
        real = parent
    return real


def file_system(path: Path) -> str:
    """Its type, such as `ext4` or `nfs4`. Of several mounts in one place, the last hides the others."""
    real = Path(os.path.realpath(path))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


def is_local(path: Path) -> bool:
    return bool(LOCAL.fullmatch(file_system(path)))


def is_in_memory(path: Path) -> bool:
    return file_system(path) in ("tmpfs", "ramfs")
