"""The one published result that an install of the real Kimi K3 can be held to.

It is weak evidence: it catches damaged or mixed-up files, but a port with a subtle mistake passes it too.
"""

from dataclasses import dataclass

import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.synthetic import K3
from kimi_k3.offload import Model, Variant
from kimi_k3.offload.generation.prompts import require_tokenizer

PROMPT, PROMPT_IDS, NEXT_ID = "The capital of France is", [1008, 10484, 318, 15383, 387], 17374  # " Paris"
SHOWN = 5


@dataclass(frozen=True)
class KnownAnswer:
    variant: Variant
    prompt_ids: list[int]
    best_ids: list[int]
    best_texts: list[str]
    probabilities: list[float]
    passed: bool


def check_known_answer(model: Model) -> KnownAnswer:
    if model.config.vocabulary != K3.vocabulary:
        raise K3Error(f"The known answer is Kimi K3's, and {model.runtime.checkpoint.folder} has another vocabulary.")
    tokenizer = require_tokenizer(model.runtime.checkpoint)
    result = model.logits(ids := tokenizer.encode(PROMPT))
    logits = result.logits[-1].astype(np.float64)
    best, shares = np.argsort(-logits)[:SHOWN].tolist(), np.exp(logits - np.logaddexp.reduce(logits))
    texts = [tokenizer.decode([token]) for token in best]
    return KnownAnswer(result.variant, ids, best, texts, shares[best].tolist(), (ids, best[0]) == (PROMPT_IDS, NEXT_ID))
