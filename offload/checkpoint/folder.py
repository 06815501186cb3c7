"""A checkpoint's folder: its config, its tokenizer and the index of its tensors."""

import base64
import contextlib
import functools
import gc
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kimi_k3.arguments import checked
from kimi_k3.config import Config, VisionConfig
from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.first_layers import PAST_THE_LAYERS, layer_of_tensor, needs_more, require_layer_count
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.naming import as_released
from kimi_k3.offload.checkpoint.places import NANO, ModelName, find_file, find_folders
from kimi_k3.offload.checkpoint.shards import LFS_POINTER, Source, Tensor, read_header
from kimi_k3.offload.checkpoint.unread_formats import require_readable_config
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.machine.hosts import Hosts
from kimi_k3.offload.machine.limits import allow_open_files
from kimi_k3.schema import VISION_PREFIXES
from kimi_k3.text.tokenizer import Tokenizer

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
RANKS = "tiktoken.model"
MAX_FILE_BYTES = 500_000_000  # of any file that is read whole; the release's index has 60 MB

OpenFiles = Callable[[list[str]], list[File]]  # opens shards by their names


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Config
    tensors: Source
    tokenizer: Tokenizer | None
    stop_ids: frozenset[int]
    files: tuple[File, ...] = ()
    config_bytes: bytes = b""  # config.json, as it was read
    revision: str | None = None  # the hub's commit, if `download` installed it
    warn_of_fetches: Callable[[Hosts, list[int]], None] = lambda hosts, choices: None  # set by a streaming install
    synthetic: bool = False
    first_layers: int | None = None  # if only the embedding and so many layers are open. `config` is the whole model's

    def __fspath__(self) -> str:
        """So that one which is open already, or synthetic, can be given wherever a model is named."""
        return str(self.folder)

    @functools.cached_property
    def index(self) -> WeightIndex:
        """Its tensors, checked against its config."""
        (index := WeightIndex(self.config, self.tensors, self.first_layers)).check()
        return index

    @functools.cached_property
    def vision(self) -> VisionConfig:
        path = self.folder / "preprocessor_config.json"
        preprocessor = _read_json(path) if path.exists() else {}
        vision = VisionConfig.from_dict(json.loads(self.config_bytes), preprocessor)
        if self.first_layers and not any(name.startswith(VISION_PREFIXES) for name in self.tensors):
            raise needs_more("An image", "the vision tower", self.first_layers)
        return vision

    def fingerprint(self) -> str:
        """A hash of the config and of each shard's name, size and time. Hashing 1.56 TB would take too long."""
        files = self.files
        if self.first_layers:  # the same whether or not the tower's shards have been fetched
            files = tuple({t.file for name, t in self.tensors.items() if not name.startswith(VISION_PREFIXES)})
        stamps = sorted((file.name, file.stamp(strict=False)) for file in files)
        extent = f"{self.first_layers} layers" if self.first_layers else ""
        return hashlib.sha256(f"{stamps!r}{extent}".encode() + self.config_bytes).hexdigest()

    def cut(self, layers: int | None) -> "Checkpoint":
        """Only its embedding, its first layers and the vision tower. None changes nothing."""
        if layers is None or layers == self.first_layers:
            return self
        require_layer_count(self.config, layers)
        if self.first_layers and layers > self.first_layers:
            raise needs_more(f"layers={layers}", f"layer {layers - 1}", self.first_layers)
        names = (name for name in self.tensors if layer_of_tensor(name) < layers or name.startswith(VISION_PREFIXES))
        tensors = {name: self.tensors[name] for name in names}
        used = {tensor.file for tensor in tensors.values()}
        files = tuple(file for file in self.files if file in used)
        return replace(self, tensors=tensors, files=files, first_layers=layers)


def read_checkpoint(folder: Path, open_files: OpenFiles, layers: int | None = None) -> Checkpoint:
    """Read every header, and no weights. With `layers`, only the shards of the first layers need exist."""
    allow_open_files()
    config = read_config(folder)
    require_layer_count(config, layers)
    files = open_files(shard_names(folder)) if layers is None else _open_first(folder, open_files, layers)
    config_bytes = _read_bytes(folder / "config.json")
    tensors: dict[str, Tensor] = {}
    with _no_collection():
        for file in files:
            tensors |= as_released(file.path, read_header(file))
    tokenizer = load_tokenizer(folder) if (folder / RANKS).exists() else None
    stop_ids = _stop_ids(folder, config, tokenizer)
    return Checkpoint(folder, config, tensors, tokenizer, stop_ids, tuple(files), config_bytes).cut(layers)


def _open_first(folder: Path, open_files: OpenFiles, layers: int) -> list[File]:
    """The vision tower comes too if all of it is there."""
    weight_map = read_weight_map(folder)
    names = shards_of_layers(weight_map, layers)
    files = open_files(names)
    of_tower = {shard for tensor, shard in (weight_map or {}).items() if tensor.startswith(VISION_PREFIXES)}
    with contextlib.suppress(K3Error):
        files += open_files(sorted(of_tower.difference(names)))
    return files


def read_config(folder: Path) -> Config:
    raw = _read_json(folder / "config.json")
    require_readable_config(folder, raw)
    return Config.from_dict(raw)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The headers make millions of objects and no cycles; looking for cycles meanwhile would double the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@checked
def load_tokenizer(model: ModelName = NANO) -> Tokenizer:
    """The tokenizer of a checkpoint. Needs only `tiktoken.model` and `tokenizer_config.json`."""
    folder = find_folders(model)[0]
    path, settings_path = folder / RANKS, folder / "tokenizer_config.json"
    try:
        rows = (line.split() for line in _read_bytes(path).decode("utf-8-sig").splitlines())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in filter(None, rows)}
    except ValueError as error:
        raise K3Error(f"{path} is not a list of base64 tokens and their ranks ({error!s:.80}).") from error
    try:
        added = _read_json(settings_path)["added_tokens_decoder"]
        control = {str(entry["content"]): int(token) for token, entry in added.items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise K3Error(f"{settings_path} lacks a valid added_tokens_decoder.") from error
    return Tokenizer(ranks, control)


def _stop_ids(folder: Path, config: Config, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Every id that one of the files calls the end of a text."""
    generation = folder / "generation_config.json"
    listed = _read_json(generation).get("eos_token_id") if generation.exists() else None
    tokens = listed if isinstance(listed, list) else [listed]
    ids = {*config.eos_ids, *(token for token in tokens if type(token) is int)}
    if tokenizer is None:
        return frozenset(ids)
    # Some small checkpoints keep K3's vocabulary but name an ordinary token in their config.
    named = _read_json(folder / "tokenizer_config.json").get("eos_token")
    return frozenset(token for spelling, token in tokenizer.control.items() if token in ids or spelling == named)


def shard_names(folder: Path) -> list[str]:
    weight_map = read_weight_map(folder)
    return [SINGLE_FILE] if weight_map is None else sorted(set(weight_map.values()))


def shards_of_layers(weight_map: dict[str, str] | None, layers: int) -> list[str]:
    """Those that hold the embedding, or something of so many first layers."""
    return [name for name, layer in first_layer_of_shards(weight_map).items() if layer < layers]


def first_layer_of_shards(weight_map: dict[str, str] | None) -> dict[str, int]:
    """For each shard, the lowest `layer_of_tensor` of those in it."""
    if weight_map is None:
        return {SINGLE_FILE: 0}
    firsts = dict.fromkeys(sorted(set(weight_map.values())), PAST_THE_LAYERS)
    for tensor, shard in weight_map.items():
        firsts[shard] = min(firsts[shard], layer_of_tensor(tensor))
    return firsts


def read_weight_map(folder: Path) -> dict[str, str] | None:
    """Each tensor's shard. None for a checkpoint that is a single file."""
    index = folder / INDEX
    if not index.exists():
        return None
    weight_map = _read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise K3Error(f"{index} lacks a valid weight_map. Download it again.")
    for name in sorted(set(weight_map.values())):
        if Path(name).is_absolute() or ".." in Path(name).parts or not name.isprintable():
            raise K3Error(f"{index} names {name!r:.80}, which is outside its folder.")
    return weight_map


def open_shards(folders: list[Path], names: list[str]) -> list[File]:
    paths = {name: find_file(folders, name) for name in names}
    if missing := [name for name, path in paths.items() if path is None]:
        if missing == [SINGLE_FILE]:
            raise K3Error(f"{folders[0]} has neither {INDEX} nor {SINGLE_FILE}. Download the whole checkpoint.")
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise K3Error(
            f"{folders[0]} is missing the shard {missing[0]}{more}. "
            "`kimi-k3 doctor --model` tells how to finish the download."
        )
    return [File(path) for path in paths.values() if path]


def _read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise K3Error(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
        contents = path.read_bytes()
    except OSError as error:
        raise K3Error(f"{path} could not be read: {error.strerror}.") from error
    if contents.startswith(LFS_POINTER):
        raise K3Error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return contents


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(_read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise K3Error(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise K3Error(f"{path} must hold a JSON object.")
    return value
