"""The three studies, on top of the scheduler; warming; the benchmarks and the training of k3-nano."""

from kimi_k3.experiments.ablation import ablate
from kimi_k3.experiments.routing_study import routing
from kimi_k3.experiments.study import Result
from kimi_k3.experiments.verification import verify
from kimi_k3.experiments.warming import rank_experts, warm

__all__ = ["Result", "ablate", "rank_experts", "routing", "verify", "warm"]
