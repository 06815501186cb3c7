"""`train --plan`: the steps, the memory and the time. It runs no model and writes nothing."""

import textwrap
from typing import Any

import numpy as np

from kimi_k3.experiments.report import first_document
from kimi_k3.experiments.report.cells import counted
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.sweep.estimate import Costs, Work, duration, sweep_cost
from kimi_k3.experiments.sweep.planning import how_projected
from kimi_k3.experiments.sweep.results import Result
from kimi_k3.experiments.sweep.study import Study
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.experiments.training.batches import Batches
from kimi_k3.experiments.training.trainer import Trainer
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.memory.plan import Plan

# The arithmetic of the pass down over that of the pass up: it computes a layer again, and then its gradient.
DOWN_EFFORT = {"cpu": 2.5, "gpu": 2.2}


def plan_training(
    study: Study, trainer: Trainer, batches: Batches, arms: list[Arm], is_distilled: bool, held: Study, disk_rate: int
) -> Result:
    """`arms` ends with the one that is trained. The first step stands for all."""
    runtime, first = study.runtime, next(iter(batches))
    reversal, costs = trainer.plan(first), Costs(runtime.runner, arms)
    every_layer = list(range(study.config.layers))
    student = {len(arms) - 1: every_layer}
    effort = DOWN_EFFORT["gpu" if runtime.settings.runs_ahead else "cpu"]
    passes = []
    for wave in reversal.waves:
        lengths = [len(first[number].ids) for number in wave.items]
        passes += [
            Work(lengths, student | ({0: every_layer} if is_distilled else {}), 1),
            Work(lengths, student, 1, effort),
        ]
    plan = reversal.waves[0].plan
    on_disk = _share_on_disk(plan)
    each = [costs.of([work]).times(on_disk, 1) for work in passes]
    step_seconds, step_bytes = sum(cost.seconds(disk_rate) for cost in each), sum(cost.disk_bytes for cost in each)

    measured = [*arms, arms[-1]]
    sweep = Sweep(runtime, held.documents, measured, [Divergence(len(measured))])
    of_held_out = sweep_cost(sweep, sweep.waves.cover(np.ones((len(measured), len(held.documents)), bool)))
    left = batches.steps - len((study.store.saves.record() or {}).get("rows", ()))
    tokens = sum(len(document.ids) for document in first)
    summary: dict[str, Any] = {
        "steps": batches.steps,
        "steps_left": left,
        "step_tokens": tokens,
        "waves": len(reversal.waves),
        "matrices": trainer.lora.matrices,
        "parameters": trainer.lora.size,
        "kept_bytes_per_token": reversal.kept_bytes,
        "step_seconds": step_seconds,
        "tokens_per_second": tokens / step_seconds,
        "disk_rate": disk_rate,
        "disk_bytes": round(left * step_bytes) + of_held_out.disk_bytes,
        "seconds": left * step_seconds + of_held_out.seconds(disk_rate),
    }
    of_which = f", of which {left:,} are left" if left < batches.steps else ""
    text = (
        f"{counted(batches.steps, 'step')} of {tokens:,} tokens{of_which}. The adapter has {trainer.lora.size:,} "
        f"parameters, on {trainer.lora.matrices:,} of the matrices. A step takes "
        f"{counted(len(reversal.waves), 'wave')} of two passes, and keeps {format_size(reversal.kept_bytes)} a token "
        f"in host memory. It reads {format_size(round(step_bytes))} from the disk, and takes {duration(step_seconds)}: "
        f"{summary['tokens_per_second']:,.1f} tokens a second. With the held-out figures, the run takes "
        f"{duration(summary['seconds'])}. {how_projected(runtime.settings, disk_rate)}"
    )
    corpus = study.describe_corpus()
    shown = "\n\n".join([first_document.as_text(corpus["first_document"]), str(plan), textwrap.fill(text, 100)])
    return Result(study.store.out, {"study": study.name, "corpus": corpus, "plan": summary}, {}, shown)


def _share_on_disk(plan: Plan) -> float:
    """Of the weights: those that no memory keeps from one pass to the next."""
    needs = (plan.gpu or plan).needs
    total = sum(needs.block_bytes) + needs.moe_layers * needs.experts * needs.expert_bytes
    held = sum(tier.resident_bytes for tier in plan.tiers) + max(tier.cache_bytes for tier in plan.tiers)
    return max(0.0, 1 - held / total)
