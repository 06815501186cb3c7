"""The choices that decide what a training run makes."""

import math
from dataclasses import dataclass

from kimi_k3.errors import K3Error

RANK = 16
LEARNING_RATE = 1e-3
WARMUP = 0.05
CLIP = 1.0
BETAS = (0.9, 0.999)
HELD_OUT = 0.1
SCHEDULES = ("cosine", "linear", "constant")
BATCH_TOKENS = 32_768  # with fewer, a step of K3 would wait for its two reads of the model
LEAST_STEPS = 32  # of an epoch, for the default batch
MOST_RANK = 4096
MOST_STEPS = 10**7


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    lora: tuple[str, ...]
    rank: int = RANK
    alpha: float = RANK
    distill: bool = False
    steps: int | None = None
    epochs: float | None = None
    batch_tokens: int | None = None
    learning_rate: float = LEARNING_RATE
    schedule: str = SCHEDULES[0]
    warmup: float = WARMUP
    beta1: float = BETAS[0]
    beta2: float = BETAS[1]
    weight_decay: float = 0.0
    clip: float = CLIP
    seed: int = 0
    held_out: float = HELD_OUT

    def __post_init__(self) -> None:
        if not self.lora:
            raise K3Error("Give --lora, a pattern of the matrices to adapt, such as 'layers.*.self_attn.*'.")
        if self.steps is not None and self.epochs is not None:
            raise K3Error("Give steps or epochs, not both.")
        bounds = {
            "rank": (1 <= self.rank <= MOST_RANK, f"from 1 to {MOST_RANK:,}"),
            "alpha": (0 < self.alpha < math.inf, "above 0"),
            "steps": (self.steps is None or 1 <= self.steps <= MOST_STEPS, f"from 1 to {MOST_STEPS:,}"),
            "epochs": (self.epochs is None or 0 < self.epochs < math.inf, "above 0"),
            "batch_tokens": (self.batch_tokens is None or self.batch_tokens >= 2, "2 or more"),
            "learning_rate": (0 < self.learning_rate < math.inf, "above 0"),
            "schedule": (self.schedule in SCHEDULES, " or ".join(SCHEDULES)),
            "warmup": (0 <= self.warmup < 1, "a share of the steps, from 0 to below 1"),
            "beta1": (0 <= self.beta1 < 1, "from 0 to below 1"),
            "beta2": (0 <= self.beta2 < 1, "from 0 to below 1"),
            "weight_decay": (0 <= self.weight_decay < math.inf, "0 or more"),
            "clip": (0 <= self.clip < math.inf, "0, for none, or more"),
            "seed": (0 <= self.seed < 2**32, "from 0 to below 2^32"),
            "held_out": (0 < self.held_out <= 0.5, "a share of the corpus, above 0 and at most 0.5"),
        }
        for name, (is_within, expected) in bounds.items():
            if not is_within:
                raise K3Error(f"{name} must be {expected}, not {getattr(self, name)!r:.40}.")
