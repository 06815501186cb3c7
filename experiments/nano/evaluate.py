"""The figures of the model card, from the stored files through `load`."""

import json
import lzma
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kimi_k3.offload import Logits, load
from kimi_k3.offload.checkpoint.places import NANO, SAMPLE

BATCH = 32  # documents in a pass


@dataclass(frozen=True)
class Evaluation:
    bits_per_byte: dict[str, float]  # by domain, at the largest k
    xz_bits_per_byte: dict[str, float]  # of `xz -9` on a domain's documents together
    perplexity: dict[int, float]  # by k, over all documents
    unused_share: float  # of all routed experts, at the largest k


def evaluate(
    model: str | os.PathLike[str] = NANO,
    sample: str | os.PathLike[str] = SAMPLE,
    top_ks: tuple[int, ...] = (16, 8, 4, 2, 1),
) -> Evaluation:
    """Each document is scored by itself, after an [EOS] so that its first token is paid for too."""
    loaded = load(model, progress=False)
    assert loaded.tokenizer is not None
    rows = [json.loads(line) for line in Path(sample).read_bytes().splitlines()]
    prompts = [[loaded.tokenizer.control["[EOS]"], *loaded.tokenizer.encode(row["text"])] for row in rows]
    used = np.zeros((len(loaded.config.moe_layers), loaded.config.moe.experts), bool)
    nats: dict[int, list[float]] = {k: [] for k in top_ks}
    for k in top_ks:
        for start in range(0, len(prompts), BATCH):
            for result in loaded.logits_batch(prompts[start : start + BATCH], top_k=k):
                nats[k].append(_surprise(result))
                if k == max(top_ks):
                    np.put_along_axis(used, result.expert_ids.reshape(len(used), -1), True, axis=1)

    domains, bits = np.array([row["domain"] for row in rows]), np.array(nats[max(top_ks)]) / math.log(2)
    ours = {domain: float(bits[domains == domain].sum() / len(text)) for domain, text in _by_domain(rows).items()}
    tokens = sum(len(prompt) - 1 for prompt in prompts)
    perplexity = {k: math.exp(sum(nats[k]) / tokens) for k in top_ks}
    return Evaluation(ours, xz_bits_per_byte(rows), perplexity, float(1 - used.mean()))


def xz_bits_per_byte(rows: list[dict[str, str]]) -> dict[str, float]:
    return {domain: 8 * len(lzma.compress(text, preset=9)) / len(text) for domain, text in _by_domain(rows).items()}


def _by_domain(rows: list[dict[str, str]]) -> dict[str, bytes]:
    domains = dict.fromkeys(row["domain"] for row in rows)
    return {domain: "".join(row["text"] for row in rows if row["domain"] == domain).encode() for domain in domains}


def _surprise(result: Logits) -> float:
    logits = result.logits[:-1] - result.logits[:-1].max(axis=-1, keepdims=True)
    chosen = logits[np.arange(len(logits)), result.input_ids[1:]]
    return float(np.sum(np.log(np.exp(logits).sum(axis=-1)) - chosen, dtype=np.float64))
