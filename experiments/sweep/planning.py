"""`--plan`: what a study would cost, and what more memory would save. It runs no model and writes nothing."""

import textwrap
from dataclasses import replace
from typing import Any

from kimi_k3.experiments.report.cells import counted
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.estimate import OPENING_SECONDS, Cost, duration, sweep_cost
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.experiments.sweep.waves import Pending
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory.claims import NOTHING

DOUBLINGS = 6


def plan_sweep(sweep: Sweep, pending: Pending, disk_rate: int, later: dict[str, Cost]) -> tuple[dict[str, Any], str]:
    """A summary and a text. The memory is doubled until one wave holds all.

    `later` has the stages that follow the sweep, by their flags' names. Every total includes them.
    """
    stages = {name: _totals(cost, disk_rate) for name, cost in later.items()}
    by_itself = replace(sweep.waves.machine, other_models=NOTHING)  # the plan is for a run that is yet to be started
    rows: list[dict[str, Any]] = []
    for doublings in range(DOUBLINGS + 1):
        machine = by_itself.scaled(2**doublings)
        cost = sweep_cost(sweep, sweep.waves.on(machine).cover(pending))
        gpu_bytes = machine.gpu.budget_bytes if machine.gpu else None
        memory = {"memory_bytes": machine.budget_bytes, "device_memory_bytes": gpu_bytes}
        rows.append(memory | {"waves": cost.waves, "shared": cost.shared} | _totals(cost, disk_rate))
        rows[-1]["seconds"] = max(rows[-1]["seconds"], cost.compute_seconds + OPENING_SECONDS * bool(cost.waves))
        for stage in stages.values():
            rows[-1] |= {key: rows[-1][key] + amount for key, amount in stage.items()}
        if cost.waves <= 1:
            break
    tokens = sum(len(document.ids) for document in sweep.documents)
    summary = {"tokens": tokens, "arms": [arm.name for arm in sweep.arms], "disk_rate": disk_rate, **rows[0]}
    return summary | stages | {"with_more_memory": rows[1:]}, _text(sweep, pending, rows, stages, disk_rate)


def how_projected(settings: Settings, disk_rate: int) -> str:
    gpu = settings.gpu
    sources = [f"a disk of {format_size(disk_rate)}/s (--disk_rate)"]
    if gpu and settings.runs_ahead:
        sources.append(f"a link of {format_size(gpu.link_rate)}/s (--link_rate)")
    if gpu and gpu.flops:
        cores = f" with {settings.threads} cores (--threads)" * bool(settings.cpu_share)
        last = f"another machine's GPU of {gpu.flops / 1e12:g} TFLOP/s in bf16 (--gpu_tflops){cores}"
    else:
        last = f"a product timed on this machine's {settings.platform.upper()}"
    return f"Times are projections, from {', '.join(sources)} and {last}."


def _totals(cost: Cost, disk_rate: int) -> dict[str, Any]:
    return {"disk_bytes": cost.disk_bytes, "compute_seconds": cost.compute_seconds, "seconds": cost.seconds(disk_rate)}


def _text(sweep: Sweep, pending: Pending, rows: list[dict[str, Any]], stages: dict[str, Any], disk_rate: int) -> str:
    if not (pending.any() or stages):
        return "The study is finished. Nothing is left to read or to compute."
    tokens, report = sum(len(document.ids) for document in sweep.documents), Report("", "")
    sizes = {"Memory": "memory_bytes"} | (
        {"On the GPU": "device_memory_bytes"} if rows[0]["device_memory_bytes"] else {}
    )
    columns: dict[str, list[Any]] = {title: [format_size(row[key]) for row in rows] for title, key in sizes.items()}
    columns |= {
        "Waves": [row["waves"] for row in rows],
        "Read, at most": [format_size(row["disk_bytes"]) for row in rows],
    }
    columns["Reading"] = [duration(row["disk_bytes"] / disk_rate) for row in rows]
    columns |= {
        title: [duration(row[key]) for row in rows]
        for title, key in (("Arithmetic", "compute_seconds"), ("Time", "seconds"))
    }
    report.table("", columns | {"Layers computed": [f"{row['shared']:.0%}" for row in rows]}, main=True)
    done = f" {1 - pending.mean():.0%} of it is done already, and is not counted." * (not pending.all())
    size = f"{tokens:,} tokens in {counted(len(sweep.documents), 'document')}, under {counted(len(sweep.arms), 'arm')}."
    notes = (
        f"The first row is for this --memory. {how_projected(sweep.runner.settings, disk_rate)} "
        "Layers computed are a share of those that the arms would take if each ran alone."
    )
    for name, stage in stages.items():
        notes += (
            f" Each row includes --{name}: at most {format_size(stage['disk_bytes'])} and {duration(stage['seconds'])}."
        )
    return f"{size}{done}\n\n{report.text()}\n\n{textwrap.fill(notes, 100)}"
