"""The studies, task scores, the benchmarks, the checks of `doctor`, and the training of k3-nano."""

from kimi_k3.experiments.ablation.study import ablate
from kimi_k3.experiments.activations.study import capture
from kimi_k3.experiments.attribution.study import attribute
from kimi_k3.experiments.pruning.writing import Pruned, prune
from kimi_k3.experiments.redrawing.writing import write_report
from kimi_k3.experiments.routes.study import routing
from kimi_k3.experiments.routes.warming import rank_experts, warm
from kimi_k3.experiments.sweep.results import Result
from kimi_k3.experiments.tasks.study import score_tasks
from kimi_k3.experiments.training.study import train
from kimi_k3.experiments.verification.study import verify
from kimi_k3.roundings import Quantize

__all__ = [
    "Pruned",
    "Quantize",
    "Result",
    "ablate",
    "attribute",
    "capture",
    "prune",
    "rank_experts",
    "routing",
    "score_tasks",
    "train",
    "verify",
    "warm",
    "write_report",
]
