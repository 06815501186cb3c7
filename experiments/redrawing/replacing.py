"""Writing a report's files into a folder that may hold the user's. Only what a report wrote there is replaced."""

import hashlib
import json
import os
from pathlib import Path

from kimi_k3.errors import K3Error
from kimi_k3.experiments.upgrades.report import upgrade
from kimi_k3.offload.disk.writing import write_file

PAGE = "report.html"
MANIFEST = ".kimi-k3-report.json"
FORMAT, VERSION = "kimi-k3-report", 1

Digests = dict[str, list[str]]  # for each file's name, the SHA-256 of what a report may have left in it


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    """All of them, or none if one would replace a file that the user made or has edited."""
    known = _read_manifest(folder)
    new = {name: _digest(contents) for name, contents in files.items()}
    present = {name: _digest(_contents(folder / name)) for name in files if os.path.lexists(folder / name)}
    unknown = [name for name, digest in present.items() if digest not in [new[name], *known.get(name, [])]]
    if foreign := unknown if known else upgrade(folder, unknown, _contents):
        raise K3Error(
            f"The report would replace files in {folder} that it did not write, or that were edited since: "
            f"{', '.join(foreign):.300}. Move them away, or choose another --out."
        )
    # With both digests, a run that is killed halfway leaves every file known.
    _write_manifest(folder, known | {name: [new[name], present.get(name, new[name])] for name in files})
    for name, contents in files.items():
        write_file(folder / name, contents)
    _write_manifest(folder, known | {name: [digest] for name, digest in new.items()})


def _read_manifest(folder: Path) -> Digests:
    if not (path := folder / MANIFEST).exists():
        return {}
    try:
        manifest = json.loads(_contents(path))
        if manifest["version"] > VERSION:
            raise K3Error(f"{folder} holds a report of a later version. Upgrade kimi-k3-jax, or choose another --out.")
        return {name: list(digests) for name, digests in manifest["files"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise K3Error(f"{path} is damaged. Delete it, or choose another --out.") from error


def _write_manifest(folder: Path, digests: Digests) -> None:
    write_file(
        folder / MANIFEST, json.dumps({"format": FORMAT, "version": VERSION, "files": digests}, indent=1).encode()
    )


def _contents(path: Path) -> bytes:
    """Empty for what is not a file. No file of a report is empty."""
    try:
        return path.read_bytes() if path.is_file() else b""
    except OSError as error:
        raise K3Error(f"Cannot read {path}: {error.strerror}. Choose another --out.") from error


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
