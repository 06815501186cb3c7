"""The front door: `load` a checkpoint, then `generate` or ask for `logits`."""

import contextlib
import math
import operator
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.offload.bundled import NANO
from kimi_k3.offload.checkpoint import RANKS, Checkpoint, open_checkpoint
from kimi_k3.offload.files import require_writable
from kimi_k3.offload.generation import Generation, Job, Logits, Sampling, decode, score
from kimi_k3.offload.hub.streaming import forecast
from kimi_k3.offload.int8 import Int8Copy, can_round
from kimi_k3.offload.inventory import Inventory
from kimi_k3.offload.places import ModelName
from kimi_k3.offload.plan import Plan
from kimi_k3.offload.progress import TerminalProgress
from kimi_k3.offload.scheduler import Scheduler
from kimi_k3.offload.settings import READ_AHEAD, Settings, make_settings
from kimi_k3.offload.trace import recording
from kimi_k3.offload.variant import BACKBONES, NUMERICS, Variant, require_choice
from kimi_k3.router import TopK

Prompt = str | Iterable[int]
MAX_TOKENS = 64


def load(
    model: ModelName = NANO,
    *,
    numerics: str = "exact",
    backbone: str = "original",
    top_k: int | None = None,
    memory: str | int | None = None,
    expert_cache: str | int | None = None,
    kernels: str = "auto",
    device: str = "auto",
    device_memory: str | int | None = None,
    read_ahead: bool = READ_AHEAD,
    progress: bool = True,
) -> "Model":
    """Open and check a checkpoint. Weights are read as they are needed, within `memory` for the whole process.

    model = load("Kimi-K3", backbone="int8", memory="16GB")
    print(model.generate("The capital of France is", max_tokens=8).text)
    """
    checkpoint = open_checkpoint(model)
    inventory = Inventory(checkpoint.config, checkpoint.tensors)
    inventory.check()
    settings = make_settings(memory, expert_cache, kernels, device, read_ahead, device_memory)
    return Model(checkpoint, inventory, settings, numerics, backbone, top_k, progress)


class Model:
    """A checkpoint with its caches, made by `load`. No call affects the result of another."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        inventory: Inventory,
        settings: Settings,
        numerics: str,
        backbone: str,
        top_k: int | None,
        progress: bool,
    ) -> None:
        require_choice("backbone", backbone, BACKBONES)
        self.config, self.tokenizer = inventory.config, checkpoint.tokenizer
        self._checkpoint, self._backbone = checkpoint, backbone
        self._copy = Int8Copy(inventory, checkpoint.folder) if backbone == "int8" and can_round(inventory) else None
        self.scheduler = Scheduler(Inventory(self.config, self._copy.source) if self._copy else inventory, settings)
        self.scheduler.observers += [TerminalProgress()] if progress else []
        self._turn = threading.Lock()  # calls from several threads run one after another
        self.variant = self._variant(numerics, top_k)

    def __repr__(self) -> str:
        return f"<Model {self._checkpoint.folder}: {self.variant}>"

    def generate(self, prompt: Prompt, *, on_text: Callable[[str], object] | None = None, **options: Any) -> Generation:
        """Continue a text or a list of ids. Takes the options of `generate_batch`; `on_text` streams the text."""
        forward = None if on_text is None else lambda _, text: on_text(text)
        return self.generate_batch([prompt], on_text=forward, **options)[0]

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int = MAX_TOKENS,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        ignore_eos: bool = False,
        numerics: str | None = None,
        top_k: int | None = None,
        on_text: Callable[[int, str], object] | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> list[Generation]:
        """Continue several prompts in shared passes. Each gets the tokens that it would get alone."""
        if max_tokens < 1:
            raise K3Error(f"max_tokens must be 1 or more, not {max_tokens}.")
        if trace:
            require_writable(Path(trace))
        sampling, tokenizer = Sampling(temperature, top_p, seed), self.tokenizer
        stop_ids = frozenset() if ignore_eos else self._checkpoint.stop_ids
        decoders = [tokenizer.stream_decoder() if tokenizer else _spell_ids() for _ in prompts]
        texts = [""] * len(prompts)

        def emit(index: int, ids: list[int], final: bool = False) -> None:
            text = decoders[index]([token for token in ids if not (tokenizer and token in stop_ids)], final)
            texts[index] += text
            if on_text and text:
                on_text(index, text)

        with self._turn:
            job = self.start(prompts, max_tokens - 1, numerics, top_k)
            with recording(job, Path(trace)) if trace else contextlib.nullcontext():
                outputs = decode(job, max_tokens, sampling, stop_ids, lambda index, token: emit(index, [token]))
            stats = job.stats()
        for index in range(len(prompts)):
            emit(index, [], final=True)
        return [
            Generation(
                ids, text if tokenizer else None, "stop" if ids[-1] in stop_ids else "length", job.variant, stats
            )
            for ids, text in zip(outputs, texts, strict=True)
        ]

    def logits(self, prompt: Prompt, *, numerics: str | None = None, top_k: int | None = None) -> Logits:
        """The logits and the routes at every position of a text or a list of ids."""
        return self.logits_batch([prompt], numerics=numerics, top_k=top_k)[0]

    def logits_batch(
        self, prompts: Sequence[Prompt], *, numerics: str | None = None, top_k: int | None = None
    ) -> list[Logits]:
        """`logits` for several prompts in shared passes, with the same bits as each would get alone."""
        with self._turn:
            return score(self.start(prompts, None, numerics, top_k))

    def preload(self, ranking: Mapping[int, Iterable[int]]) -> None:
        """Before each call, fill the free slots of each layer's expert cache with these experts, the best first."""
        preferred = {layer: list(dict.fromkeys(map(int, experts))) for layer, experts in ranking.items()}
        for layer, experts in preferred.items():
            if layer not in self.config.moe_layers or not all(0 <= e < self.config.moe.experts for e in experts):
                raise K3Error(f"The ranking names an expert of layer {layer} that this model does not have.")
        self.scheduler.preferred = preferred

    def outlook(self) -> tuple[Plan, int]:
        """Not public. The plan for decoding a short text, and the bytes of the int8 copy yet to be built."""
        plan = Job(self.scheduler, [np.zeros(1, np.int32)], self.variant, MAX_TOKENS).decoding_plan
        return plan, self._copy.missing_bytes() if self._copy else 0

    def start(
        self, prompts: Sequence[Prompt], steps: int | None, numerics: str | None = None, top_k: int | None = None
    ) -> Job:
        """Not public. Everything that can be refused is refused before the int8 copy is built."""
        if isinstance(prompts, str) or not len(prompts):
            raise K3Error("A batch is a list of one or more prompts.")
        variant = self._variant(numerics or self.variant.numerics, self.variant.top_k if top_k is None else top_k)
        job = Job(self.scheduler, [self._ids(prompt) for prompt in prompts], variant, steps)
        for observer in self.scheduler.observers:
            observer.on_start(variant, job.decoding_plan if steps else job.prefill_plan)
        first = variant.top_k * sum(map(len, job.prompts))
        passes = math.ceil(job.prefill_plan.needs.tiles / job.prefill_plan.tiles_per_pass)
        forecast(
            self._checkpoint.install, [-(-first // passes)] * passes + [variant.top_k * len(prompts)] * (steps or 0)
        )
        if self._copy:
            self._copy.build(self.scheduler.observers)
            self._copy = None
        return job

    def _variant(self, numerics: str, top_k: int | None) -> Variant:
        require_choice("numerics", numerics, NUMERICS)
        k, settings = TopK(top_k).count(self.config), self.scheduler.settings
        released = (numerics, self._backbone, k) == ("exact", "original", self.config.moe.top_k)
        return Variant(numerics, self._backbone, k, settings.kernels, settings.device.platform, released)

    def _ids(self, prompt: Prompt) -> NDArray[np.int32]:
        if isinstance(prompt, str):
            if prompt and self.tokenizer is None:
                raise K3Error(f"{self._checkpoint.folder} has no tokenizer ({RANKS}). Give token ids in place of text.")
            prompt = self.tokenizer.encode(prompt) if self.tokenizer else []
        try:
            ids = [operator.index(token) for token in prompt]
        except TypeError as error:
            raise K3Error("A prompt is a string or a flat list of integer token ids.") from error
        if not ids:
            raise K3Error("The prompt is empty. Give at least one token.")
        for token in ids:
            if not 0 <= token < self.config.vocabulary:
                raise K3Error(
                    f"Token id {token} is out of range: this model has ids 0 to {self.config.vocabulary - 1}."
                )
        return np.array(ids, np.int32)


def _spell_ids() -> Callable[[Iterable[int], bool], str]:
    """What is streamed where there is no tokenizer: the ids, with commas between them."""
    separators = iter([""])
    return lambda ids, _: "".join(f"{next(separators, ',')}{token}" for token in ids)
