"""From what a user calls a model to the folders that hold it. Nothing here uses the network."""

import os
import re
from pathlib import Path

from absl import logging

from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.hub import cache
from kimi_k3.offload.hub.repository import K3, PINNED

DATA = Path(__file__).parents[1] / "data"  # the small model and the held-out text that ship inside the package
NANO = "k3-nano"
NANO_FOLDER = DATA / NANO
NANO_OUTPUTS = DATA / "nano-outputs.safetensors"  # for `doctor`
SAMPLE = DATA / "sample.jsonl"
PRIVATE = "kimi-k3-install"  # in each of an install's folders
LEDGER = f"{PRIVATE}/ledger.sqlite"

NOT_GGUF = f"GGUF is not read: this program needs the safetensors of the release, {K3}."

ModelName = str | os.PathLike[str]


def find_folders(model: ModelName, alone: bool = True) -> list[Path]:
    """The folders that hold a model. The one with `config.json` comes first."""
    name = os.fspath(model)
    path = NANO_FOLDER if name == NANO else user_path(name)
    if alone and (path / PRIVATE).is_dir() and not (path / LEDGER).exists() and not (path / "config.json").exists():
        raise K3Error(f"{path} holds only some shards of an install. Give its first folder, or its hub id.")
    if path.suffix.lower() == ".gguf" or (path.is_dir() and _holds_only_gguf(path)):
        raise K3Error(f"{path} is GGUF. {NOT_GGUF}")
    if path.is_dir():
        return [path]
    if "://" in name:
        raise K3Error(f"{name:.200} is an address. Give the hub id, such as moonshotai/Kimi-K3.")
    if path.exists():
        raise K3Error(f"{path} is a file. The model is the folder that holds config.json and the shards.")
    if os.pathsep in name:
        folders = [find_folders(part, alone=False)[0] for part in name.split(os.pathsep)]
        return sorted(folders, key=lambda folder: not (folder / "config.json").exists())
    if not is_hub_id(name):
        raise K3Error(f"There is no folder {path}." + f" The bundled model is {NANO}." * ("nano" in path.name.lower()))
    if folder := installed_folder(name) or cached_folder(name):
        return find_folders(folder)
    raise K3Error(
        f"{name} is neither a folder, nor installed, nor in the Hugging Face cache. "
        f"If it is a hub id, run `kimi-k3 download {name}`; or give another --model."
    )


def _holds_only_gguf(folder: Path) -> bool:
    """Such repositories often have a config.json too, and a subfolder for each quantisation."""
    if any(folder.glob("*.safetensors*")) or (folder / PRIVATE).exists():
        return False
    return any(any(folder.glob(f"{depth}*.[gG][gG][uU][fF]")) for depth in ("", "*/"))


def find_file(folders: list[Path], name: str) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def is_hub_id(name: str) -> bool:
    part = r"\w(?:[\w.-]{0,94}\w)?"
    return bool(re.fullmatch(f"{part}/{part}", name, re.ASCII)) and not re.search(r"--|\.\.|\.git$", name)


def default_folder(id: str) -> Path:
    """Where the cache folder has a hub id's install, or a link to it. The hub ignores letter case."""
    return home() / "models" / id.lower()


def installed_folder(id: str) -> Path | None:
    folder = default_folder(id)
    if folder.is_symlink() and not folder.exists():
        raise K3Error(f"{id} was installed in {folder.readlink()}, which is not there. Mount it, or remove {folder}.")
    return folder.resolve() if folder.is_dir() else None


def cached_folder(id: str) -> Path | None:
    """A complete snapshot comes before one of the wanted revision, which may hold no more than a config."""
    found = cache.snapshots(id, PINNED.get(id.lower()))
    usable = [folder for folder in found if (folder / "config.json").exists() or _holds_only_gguf(folder)]
    best = next(filter(cache.is_complete, usable), usable[0] if usable else None)
    if best and best != usable[0]:
        logging.warning("Using %s at %.12s, since %.12s is incomplete in the cache.", id, best.name, usable[0].name)
    return best
