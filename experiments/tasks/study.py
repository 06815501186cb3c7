"""The scores of lm-evaluation-harness's tasks under many arms, from one sweep."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.arguments import checked
from kimi_k3.errors import K3Error
from kimi_k3.experiments.sweep.results import Result, publish
from kimi_k3.experiments.sweep.study import PathLike, Study
from kimi_k3.experiments.sweep.terms import Arms, baseline_named, make_arms, name_arms
from kimi_k3.experiments.tasks.report import draw, paired
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.router import Policy

MAX_LENGTH = 4096
DOCUMENTS = pa.schema(
    {"arm": pa.string(), "task": pa.string(), "metric": pa.string(), "document": pa.int64(), "value": pa.float64()}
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
    max_length: int = MAX_LENGTH,
    numerics: str = "exact",
    backbone: str = "original",
    progress: bool = True,
    **machine: Any,
) -> Result:
    """Score tasks under the baseline and the arms, which are as for `ablate`. It needs the `eval` extra."""
    from kimi_k3.experiments.tasks.answers import ArmsModel  # which says so if the extra is missing

    if machine.get("coordinator"):
        raise K3Error("A study of tasks runs in one process. Leave out --coordinator.")
    study, tasks = (
        Study("eval", model, out, progress, machine),
        tasks.split(",") if isinstance(tasks, str) else list(tasks),
    )
    named = name_arms(np.ravel(top_k).tolist(), arms, baseline_named(study.config, policy))
    options: dict[str, Any] = {
        "apply_chat_template": apply_chat_template,
        "system_instruction": system_instruction,
        "num_fewshot": num_fewshot,
    }
    options["limit"] = limit
    harness = ArmsModel(model, max_length=max_length, progress=progress, **machine)
    with harness.model:
        study.runtime = harness.model.runtime
        stored = study.as_stored(make_arms(named, study.spec(numerics, backbone, None, None), study.runtime))
        digest = hashlib.sha256(
            json.dumps(tasks, default=lambda own: getattr(own, "__name__", "")).encode()
        ).hexdigest()
        with study.claim(stored, tasks=digest, max_length=max_length, **options):
            harness.serve(study)
            values, documents, manager = {}, [], _task_manager(tasks, include_path)
            for harness.arm in study.order:
                own, rows = _evaluate(harness, tasks, manager, options)
                values[stored[harness.arm].name] = own
                documents += [{"arm": stored[harness.arm].name, **row} for row in rows]
            del study.summary["corpus"]
            study.summary["arms"] = [study.summary["arms"][place] for place in study.order]
            table = pa.Table.from_pylist(documents, DOCUMENTS)
            study.summary["scores"] = scores = _scores(values, table)
            return publish(
                study.store, "eval", study.summary, {"scores": pa.Table.from_pylist(scores), "documents": table}, draw
            )


def _task_manager(tasks: list[Any], include_path: PathLike | None) -> Any:
    """Listing the harness's own tasks takes seconds, so that is done only if one is named."""
    from lm_eval.tasks import TaskManager

    has_names = any(isinstance(task, str) for task in tasks)
    return TaskManager(include_path=include_path and str(include_path), include_defaults=has_names)


def _evaluate(
    harness: Any, tasks: list[Any], manager: Any, options: dict[str, Any]
) -> tuple[dict[tuple[str, str], float], list[dict[str, Any]]]:
    """The harness's figures by task and metric, and each document's value where a figure is the mean of those."""
    import lm_eval

    try:
        found = lm_eval.simple_evaluate(
            harness, tasks=copy.deepcopy(tasks), task_manager=manager, bootstrap_iters=0, **options
        )
    except (ValueError, KeyError, FileNotFoundError, ConnectionError) as error:
        raise K3Error(f"lm-evaluation-harness: {error}") from error
    values, rows = {}, []
    for task, results in found["results"].items():
        samples = [
            sample
            for leaf in _leaves(task, found.get("group_subtasks", {}))
            for sample in found["samples"].get(leaf, [])
        ]
        for key, value in results.items():
            metric, _, step = key.partition(",")
            if step and not metric.endswith("_stderr") and isinstance(value, Real):
                values[task, name := metric if step == "none" else key] = float(value)
                each = [sample.get(metric) for sample in samples if sample["filter"] == step]
                if (
                    each
                    and all(isinstance(own, Real | np.bool_) for own in each)
                    and np.isclose(np.mean(each), float(value))
                ):
                    rows += [
                        {"task": task, "metric": name, "document": n, "value": float(own)} for n, own in enumerate(each)
                    ]
    return values, rows


def _leaves(task: str, groups: Mapping[str, list[str]]) -> list[str]:
    return [leaf for own in groups[task] for leaf in _leaves(own, groups)] if groups.get(task) else [task]


def _scores(values: dict[str, dict[tuple[str, str], float]], documents: pa.Table) -> list[dict[str, Any]]:
    baseline, rows = next(iter(values)), []
    intervals = {arm: {(row["task"], row["metric"]): row for row in paired(documents, arm, baseline)} for arm in values}
    for task, metric in values[baseline]:
        for arm, own in values.items():
            value, found = own[task, metric], intervals[arm].get((task, metric), {})
            figures = {"value": value, "difference": value - values[baseline][task, metric]}
            row = {key: figure if np.isfinite(figure) else None for key, figure in figures.items()}
            extra = {key: found.get(key) for key in ("value_interval", "difference_interval", "documents")}
            rows.append({"task": task, "metric": metric, "arm": arm, **row, **extra})
    return rows
