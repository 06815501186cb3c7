"""The published results that an install of the real Kimi K3 can be held to: a figure for each layer, and one token."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.doctor import published
from kimi_k3.experiments.doctor.layer_check import LayerCheck, LayerRecorder, OnLayer
from kimi_k3.offload import Model, Variant
from kimi_k3.offload.generation.prompts import Prompt, require_tokenizer
from kimi_k3.offload.generation.recorders import LogitsRecorder
from kimi_k3.offload.generation.request import Request
from kimi_k3.text.tokenizer import Tokenizer

PROMPT, PROMPT_IDS, NEXT_ID = "The capital of France is", [1008, 10484, 318, 15383, 387], 17374  # " Paris"
SHOWN = 5


@dataclass(frozen=True)
class KnownAnswer:
    """Without the head, the lists of the prompt and of its next token are empty."""

    variant: Variant
    layers: list[LayerCheck]  # the embedding's is first
    first_off: str | None  # "the embedding", "layer N", "the prompt's ids" or "the next token"
    passed: bool
    prompt_ids: list[int] = field(default_factory=list)
    best_ids: list[int] = field(default_factory=list)
    best_texts: list[str] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)


def require_known(config: Config, folder: Path) -> None:
    """Refuse a model that the figures are not for."""
    k3 = published.K3.config
    if config.vocabulary != k3.vocabulary:
        difference = "has another vocabulary"
    elif config.indexer != k3.indexer:
        difference = "has the sparse attention of K3.1, which was trained further"
    elif replace(config, moe=k3.moe, max_positions=k3.max_positions, eos_ids=k3.eos_ids) != k3:
        difference = "has other layers or sizes"
    elif config.moe != k3.moe:
        difference = "has other experts or routing, as a pruned model does"
    else:
        return
    raise K3Error(f"The known answer is Kimi K3's, and {folder} {difference}.")


def check_known_answer(model: Model, on_layer: OnLayer = lambda check: None) -> KnownAnswer:
    """Check the layers that are open, and the next token if the head is. Both prompts share one pass."""
    runtime = model.runtime
    require_known(model.config, runtime.checkpoint.folder)
    if model.variant.policy or model.variant.top_k != model.config.moe.top_k:
        raise K3Error("The known answer is for the model's own routing. Leave out --top_k and --policy.")
    of_layers = LayerRecorder(published.K3, on_layer)
    request = Request(Prompt(np.array(published.K3.ids, np.int32)), runtime.spec, 0, recorder=of_layers)
    if not runtime.index.has_head:
        runtime.run([request])
        return _of_layers(model.variant, of_layers)
    tokenizer = require_tokenizer(runtime.checkpoint)
    ids = tokenizer.encode(PROMPT)
    of_logits = LogitsRecorder(model.config, len(ids), runtime.spec.top_k)
    runtime.run([request, Request(Prompt(np.array(ids, np.int32)), runtime.spec, 0, recorder=of_logits)])
    return _with_next_token(_of_layers(model.variant, of_layers), ids, of_logits.logits[-1], tokenizer)


def _of_layers(variant: Variant, recorder: LayerRecorder) -> KnownAnswer:
    checks = list(recorder.checks.values())
    first_off = next((check.place for check in checks if not check.passed), None)
    return KnownAnswer(variant, checks, first_off, first_off is None)


def _with_next_token(
    answer: KnownAnswer, ids: list[int], logits: NDArray[np.float32], tokenizer: Tokenizer
) -> KnownAnswer:
    wide = logits.astype(np.float64)
    best = np.argsort(-wide)[:SHOWN].tolist()
    shares = np.exp(wide[best] - np.logaddexp.reduce(wide))
    are_off = {"the prompt's ids": ids != PROMPT_IDS, "the next token": best[0] != NEXT_ID}
    first_off = answer.first_off or next((place for place, is_off in are_off.items() if is_off), None)
    return replace(
        answer,
        first_off=first_off,
        passed=first_off is None,
        prompt_ids=ids,
        best_ids=best,
        best_texts=[tokenizer.decode([token]) for token in best],
        probabilities=shares.tolist(),
    )
