"""What the Hugging Face cache holds of a model, at whichever commit. Nothing here uses the network."""

import contextlib
import re
from pathlib import Path

from huggingface_hub import constants

SHARD = re.compile(r"-of-(\d+)\.safetensors$")


def snapshots(id: str, commit: str | None = None) -> list[Path]:
    """That commit's folder first, then the main branch's, then the newest. `refs/main` moves with any look-up."""
    name, mains = f"models--{id.replace('/', '--')}".lower(), set()
    repositories = [folder for folder in Path(constants.HF_HUB_CACHE).glob("models--*") if folder.name.lower() == name]
    for repository in repositories:
        with contextlib.suppress(OSError, ValueError):
            mains.add((repository / "refs" / "main").read_text().strip())
    found = [folder for repository in repositories for folder in repository.glob("snapshots/*") if folder.is_dir()]
    return sorted(found, key=lambda folder: (folder.name != commit, folder.name not in mains, -folder.stat().st_mtime))


def is_complete(snapshot: Path) -> bool:
    """Whether it has as many shards as their names count."""
    names = [path.name for path in snapshot.glob("*.safetensors") if path.exists()]
    totals = [int(match[1]) for name in names if (match := SHARD.search(name))]
    return len(totals) >= max(totals) if totals else bool(names)


def find(id: str, commit: str, name: str, size: int, digest: str) -> Path | None:
    """A file that may be this one. The caller must check its hash."""
    folders = snapshots(id, commit)
    paths = [*(folder.parents[1] / "blobs" / digest for folder in folders), *(folder / name for folder in folders)]
    return next((path.resolve() for path in paths if path.is_file() and path.stat().st_size == size), None)


def sha256_of(path: Path) -> str | None:
    """A snapshot's file links to a blob that is named by its SHA-256. That may link on to a name of Xet's own."""
    blob = path.readlink() if path.is_symlink() else path
    return blob.name if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name) else None
