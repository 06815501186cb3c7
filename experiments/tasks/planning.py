"""`--plan` for tasks: the batch, the steps, the bytes and the time, and what more memory would save."""

import textwrap
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kimi_k3.experiments.harness.generating import Generating, require_room
from kimi_k3.experiments.harness.likelihood import Likelihoods
from kimi_k3.experiments.report.cells import counted
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.estimate import Cost, Costs, Work, duration
from kimi_k3.experiments.sweep.generation_cost import generation_cost
from kimi_k3.experiments.sweep.planning import how_projected
from kimi_k3.experiments.tasks.answers import ArmsModel
from kimi_k3.experiments.tasks.evaluation import Evaluation
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.memory.claims import NOTHING
from kimi_k3.offload.memory.demand import NO_DEMAND, Demand

DOUBLINGS = 4
OPENING_SECONDS = 1.5  # to open the model and to draw the report


class Planner(ArmsModel):
    """Notes what is left to compute, and computes and stores none of it."""

    requests: list[Request]
    beside: Demand = NO_DEMAND
    likelihoods: list[Cost]

    def _compute_likelihoods(self, sweep: Likelihoods, after_wave: Callable[[list[int], list[int]], None]) -> None:
        costs = Costs(self.model.runtime.runner, [Arm(arm.name, arm.spec) for arm in self._study.arms])
        self.likelihoods.append(costs.of(Work(*wave, len(wave[1])) for wave in sweep.outline()))
        sweep.logprobs[:] = -1

    def _compute_answers(self, generating: Generating[Any], beside: Demand) -> None:
        self.requests += generating.requests.values()
        self.beside = beside

    def plan(self, evaluation: Evaluation, expected_tokens: int, disk_rate: int) -> tuple[dict[str, Any], str]:
        """A summary and a text. The host's memory is doubled until one batch holds all."""
        self.requests = []
        self.likelihoods = []
        began = time.perf_counter()
        evaluation.run(self)
        harness_seconds = time.perf_counter() - began  # which each arm and repeat takes again
        runtime = self.model.runtime
        if self.requests:
            require_room(runtime, self.requests, self.decoding.thinking)
        runs = len(self._study.arms) * self.decoding.repeats
        rows = []
        for doublings in range(DOUBLINGS + 1):
            memory_bytes = 2**doublings * runtime.machine.budget_bytes
            rows.append(self._row(memory_bytes, expected_tokens, disk_rate))
            rows[-1]["seconds"] += OPENING_SECONDS + runs * harness_seconds
            if rows[-1]["batch"] >= len(self.requests) and not rows[-1]["step_disk_bytes"]:
                break
        summary = {"arms": [arm.name for arm in self._study.arms], "samples": len(self.requests)}
        summary |= {"expected_tokens": expected_tokens, "disk_rate": disk_rate, **rows[0], "with_more_memory": rows[1:]}
        return summary, self._text(summary, rows)

    def _row(self, memory_bytes: int, expected_tokens: int, disk_rate: int) -> dict[str, Any]:
        runtime = self.model.runtime
        machine = replace(runtime.machine, budget_bytes=memory_bytes, other_models=NOTHING)
        row: dict[str, Any] = {
            "memory_bytes": memory_bytes,
            "device_memory_bytes": machine.gpu and machine.gpu.budget_bytes,
        }
        row |= dict.fromkeys(("batch", "states_in_host", "steps", "tokens", "link_bytes", "step_disk_bytes"), 0)
        row |= {"step_seconds": None, "tokens_per_second": None}
        costs = list(self.likelihoods)
        if self.requests:
            budget = replace(runtime.engine.budget, machine=machine, standing=runtime.standing + self.beside)
            cost = generation_cost(runtime, budget, self.requests, expected_tokens)
            step_seconds = cost.step.seconds(disk_rate)
            row |= {"batch": cost.batch, "states_in_host": cost.in_host, "steps": cost.steps, "tokens": cost.tokens}
            row |= {"link_bytes": cost.link_bytes, "step_disk_bytes": cost.step.disk_bytes}
            row |= {"step_seconds": step_seconds, "tokens_per_second": cost.batch / step_seconds}
            costs.append(cost.whole)
        row["waves"] = sum(cost.waves for cost in costs)
        row["disk_bytes"] = sum(cost.disk_bytes for cost in costs)
        return row | {"seconds": sum(cost.seconds(disk_rate) for cost in costs)}

    def _text(self, summary: dict[str, Any], rows: list[dict[str, Any]]) -> str:
        if not (self.requests or self.likelihoods):
            return "The study is finished. Nothing is left to read or to compute."
        titles: dict[str, tuple[str, Callable[[Any], Any]]] = {"Memory": ("memory_bytes", format_size)}
        titles |= {"On the GPU": ("device_memory_bytes", format_size), "Waves": ("waves", int)}
        titles |= {"Batch": ("batch", int), "Steps": ("steps", int), "A step": ("step_seconds", _seconds)}
        titles |= {"Tokens a second": ("tokens_per_second", float), "Read": ("disk_bytes", format_size)}
        titles |= {"Over the link": ("link_bytes", format_size), "Time": ("seconds", duration)}
        report = Report("", "")
        columns = {title: [show(row[key]) for row in rows] for title, (key, show) in titles.items() if rows[0][key]}
        report.table("", columns, main=True)
        work = [f"Likelihoods in {counted(summary['waves'], 'wave')}"] * bool(self.likelihoods)
        if self.requests:
            each = f"{summary['expected_tokens']:,} tokens each (--expected_tokens), or to their limit"
            work.append(f"{counted(summary['samples'], 'sample')} to generate, to {each}")
        lead = f"{', and '.join(work)}, under {counted(len(summary['arms']), 'arm')} in all."
        notes = (
            f"The first row is for this --memory. {how_projected(self.model.runtime.settings, summary['disk_rate'])}"
        )
        notes += " Samples that differ in length take more steps at the end, with a batch that is not full." * bool(
            self.requests
        )
        return "\n\n".join([textwrap.fill(lead, 100), report.text(), textwrap.fill(notes, 100)])


def _seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 1000 else duration(seconds)
