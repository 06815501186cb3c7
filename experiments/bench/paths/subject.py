"""The model that the paths are timed on. Its weights are made once, and stay loaded from one path to the next."""

import contextlib
import gc
import tempfile
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench import pooled, synthetic
from kimi_k3.experiments.bench.paths.floors import Rates
from kimi_k3.experiments.bench.paths.sizes import Texts
from kimi_k3.offload import Model, load
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.places import ModelName
from kimi_k3.offload.disk.files import File, home
from kimi_k3.offload.disk.writing import make_folder
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.text.tokenizer import Tokenizer

FULL_SIZE_LAYERS = 9
BYTES = 256
NOT_FOR_STUDIES = ("backbone", "cpu_experts", "cpu_shared_experts", "cpu_split")

Held = TypeVar("Held")


@dataclass(frozen=True)
class ChosenModel:
    title: str
    config: Config
    experts: Literal["preloaded", "from memory", "from disk"]
    checkpoint: Checkpoint | None = None  # None for synthetic weights


def choose_model(model: ModelName | None, layers: int | None, from_memory: bool, is_slice: bool) -> ChosenModel:
    if model is not None:
        if from_memory or is_slice or layers is not None:
            raise K3Error(
                "With --paths, --from_memory, --layers and --slice are of a synthetic model. Leave out --model."
            )
        checkpoint = open_checkpoint(model)
        return ChosenModel(str(model), checkpoint.config, "preloaded", checkpoint)
    if is_slice and layers is not None:
        raise K3Error("The slice has five layers. Leave out --layers or --slice.")
    if is_slice and from_memory:
        return ChosenModel("the synthetic slice, experts from memory", synthetic.SLICE, "from memory")
    if layers is None and not from_memory:
        return ChosenModel("the synthetic slice", synthetic.SLICE, "preloaded")
    config = synthetic.first_layers(synthetic.K3, FULL_SIZE_LAYERS if layers is None else layers)
    experts: Any = "from memory" if from_memory else "from disk"
    return ChosenModel(f"{config.layers} synthetic layers of full size, experts {experts}", config, experts)


class Subject:
    """It holds one open model at a time, since what one has planned is taken from the budget of the next."""

    def __init__(
        self,
        chosen: ChosenModel,
        checkpoints: dict[str, Checkpoint],
        settings: Settings,
        options: dict[str, Any],
        scratch: Path,
    ) -> None:
        self.config = chosen.config
        self.checkpoints = checkpoints  # by backbone
        self.scratch = scratch
        self.on_gpu = settings.gpu is not None
        self.rates = Rates(settings, self._files)
        self.study_options = {name: value for name, value in options.items() if name not in NOT_FOR_STUDIES}
        self._experts = chosen.experts
        self._options = options
        self._rng = np.random.default_rng(0)
        self._held: dict[Hashable, Any] = {}
        self._closing = contextlib.ExitStack()

    def ids(self, texts: Texts) -> list[list[int]]:
        """Other ids each time, or a cache would hold just the experts that a repeated call wants."""
        return self._rng.integers(self.config.vocabulary, size=texts).tolist()

    def model(self) -> Model:
        return self.hold("model", self._load)

    def hold(self, key: Hashable, opener: Callable[[], contextlib.AbstractContextManager[Held]]) -> Held:
        """What `opener` gives, which stays open until something else is held."""
        if key not in self._held:
            self.release()
            self._held[key] = self._closing.enter_context(opener())
        return self._held[key]

    def release(self) -> None:
        self._held.clear()
        self._closing.close()
        gc.collect()

    def _load(self) -> Model:
        options = self._options
        if self._experts == "from memory" and options.get("expert_cache") is None:
            options = options | {"expert_cache": 0}
        model = load(self.checkpoints[options["backbone"]], **options)
        if self._experts == "from memory":
            pooled.serve_from_memory(model.runtime)
        if self._experts == "preloaded":
            model.preload({layer: range(self.config.moe.experts_in(layer)) for layer in self.config.moe_layers})
        return model

    def _files(self) -> set[File]:
        tensors = next(iter(self.checkpoints.values())).tensors.values()
        return {tensor.file for tensor in tensors if not tensor.file.connections}  # a probe of the others would fetch


@contextlib.contextmanager
def open_subject(
    chosen: ChosenModel, backbones: list[str], settings: Settings, options: dict[str, Any]
) -> Iterator[Subject]:
    """Only the forms of the backbone that are named are made. `options` are those of `load`."""
    with contextlib.ExitStack() as stack:
        checkpoints = {}
        if chosen.checkpoint:
            checkpoints = dict.fromkeys(backbones, _with_tokenizer(chosen.checkpoint))
        elif backbones:
            pool = synthetic.Pool(chosen.config, backbones[0])
            made = [pool.checkpoint, *map(pool.add_backbone, backbones[1:])]
            checkpoints = dict(zip(backbones, map(_with_tokenizer, made), strict=True))
            stack.enter_context(pool.filled(home()))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=make_folder(home())))
        subject = Subject(chosen, checkpoints, settings, options, Path(scratch))
        stack.callback(subject.release)
        yield subject


def _with_tokenizer(checkpoint: Checkpoint) -> Checkpoint:
    """Tasks and streamed text need one. Where there is none, each byte is a token."""
    if checkpoint.tokenizer or checkpoint.config.vocabulary < BYTES:
        return checkpoint
    return replace(checkpoint, tokenizer=Tokenizer({bytes([byte]): byte for byte in range(BYTES)}, {}))
