"""The scores of lm-evaluation-harness's tasks under many arms, from one sweep."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.arguments import checked, user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.sweep.results import Result, publish
from kimi_k3.experiments.sweep.study import PathLike, Study
from kimi_k3.experiments.sweep.terms import Arms, baseline_named, make_arms, name_arms
from kimi_k3.experiments.tasks.report import draw, with_intervals
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.router import Policy

SEEDS = ("random_seed", "numpy_random_seed", "torch_random_seed", "fewshot_random_seed")  # the harness's
DOCUMENTS = pa.schema(
    {"arm": pa.string(), "task": pa.string(), "metric": pa.string()}
    | {"document": pa.int64(), "value": pa.float64(), "weight": pa.float64()}
)


@checked
def score_tasks(
    model: ModelName = NANO,
    *,
    tasks: str | Sequence[str | Mapping[str, Any]],
    out: PathLike,
    top_k: int | Sequence[int] = (),
    arms: Arms = (),
    policy: Policy | str | None = None,
    apply_chat_template: bool = False,
    system_instruction: str | None = None,
    num_fewshot: int | None = None,
    limit: float | None = None,
    include_path: PathLike | None = None,
    max_length: int | None = None,
    seed: int | None = None,
    numerics: str = "exact",
    backbone: str = "original",
    progress: bool = True,
    **machine: Any,
) -> Result:
    """Score tasks under the baseline and the arms, which are as for `ablate`. It needs the `eval` extra."""
    from kimi_k3.experiments.tasks.answers import ArmsModel, Rehearsal  # which says so if the extra is missing
    from kimi_k3.experiments.tasks.evaluation import Evaluation

    if machine.get("coordinator"):
        raise K3Error("A study of tasks runs in one process. Leave out --coordinator.")
    if seed is not None and not 0 <= seed < 2**32:
        raise K3Error(f"seed must be from 0 to {2**32 - 1}, not {seed}.")
    study = Study("eval", model, out, progress, machine)
    tasks = tasks.split(",") if isinstance(tasks, str) else list(tasks)
    named = name_arms(np.ravel(top_k).tolist(), arms, baseline_named(study.config, policy))
    options: dict[str, Any] = {
        "apply_chat_template": apply_chat_template,
        "system_instruction": system_instruction,
        "num_fewshot": num_fewshot,
        "limit": limit,
    }
    seeds = {} if seed is None else dict.fromkeys(SEEDS, seed)
    task_folder = str(user_path(include_path)) if include_path else None
    # Listing the harness's tasks takes seconds, so bad arms and options are refused first.
    evaluation = functools.cache(lambda: Evaluation(tasks, task_folder, options | seeds))
    digest = hashlib.sha256(json.dumps(tasks, default=lambda value: getattr(value, "__name__", "")).encode())
    settings = {"tasks": digest.hexdigest(), "seed": seed, **options}

    # A study that was begun under a max_length goes on without one if that changes no answer.
    if max_length is None and (begun_under := study.store.setting("max_length")) is not None:
        study.store.require_same(settings, only_these=True)
        rehearsal = Rehearsal(model, max_length=begun_under, progress=False, **machine)
        with rehearsal.model:
            evaluation().run(rehearsal)
        if rehearsal.cuts.cut_requests:
            raise K3Error(
                f"{study.store.out} holds a study of prompts that were cut. {rehearsal.cuts} "
                f"Choose another --out to score them whole, or give --max_length {begun_under} to go on with it."
            )
        max_length = begun_under

    harness = ArmsModel(model, max_length=max_length, seed=seed, progress=progress, **machine)
    with harness.model:
        study.runtime = harness.model.runtime
        stored = study.as_stored(make_arms(named, study.spec(numerics, backbone, None, None), study.runtime))
        with study.claim(stored, max_length=max_length, **settings):
            figures = {}
            rows = []
            for place in study.order:
                harness.serve(study, place)
                scored = evaluation().run(harness)
                figures[stored[place].name] = scored.figures
                rows += [{"arm": stored[place].name, **row} for row in scored.documents]
            documents = pa.Table.from_pylist(rows, DOCUMENTS)
            scores = with_intervals(_scores(figures), documents)
            del study.summary["corpus"]
            study.summary["arms"] = [study.summary["arms"][place] for place in study.order]
            study.summary["scores"] = scores
            if harness.cuts.cut_requests:
                study.summary["cuts"] = asdict(harness.cuts) | {"note": str(harness.cuts)}
            tables = {"scores": pa.Table.from_pylist(scores), "documents": documents}
            return publish(study.store, "eval", study.summary, tables, draw)


def _scores(figures: dict[str, dict[tuple[str, str], float]]) -> list[dict[str, Any]]:
    baseline = next(iter(figures.values()))
    rows = []
    for task, metric in baseline:
        for arm, of_arm in figures.items():
            value = of_arm[task, metric]
            numbers = {"value": value, "difference": value - baseline[task, metric]}
            finite = {key: number if np.isfinite(number) else None for key, number in numbers.items()}
            rows.append({"task": task, "metric": metric, "arm": arm, **finite})
    return rows
