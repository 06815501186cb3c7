"""The studies, task scores, the benchmarks, the checks of `doctor`, and the training of k3-nano."""

from kimi_k3.experiments.ablation.study import ablate
from kimi_k3.experiments.routes.study import routing
from kimi_k3.experiments.routes.warming import rank_experts, warm
from kimi_k3.experiments.sweep.study import Result
from kimi_k3.experiments.verification.study import verify

__all__ = ["Result", "ablate", "rank_experts", "routing", "verify", "warm"]
