"""Running the harness on a model, and taking from its results each figure and each document's part in it."""

import copy
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

from kimi_k3.errors import K3Error
from kimi_k3.experiments.harness.decoding import Decoding
from kimi_k3.experiments.harness.model import NO_THOUGHT
from kimi_k3.experiments.tasks.samples import DocumentScores


class Scored(NamedTuple):
    figures: dict[tuple[str, str], float]  # by task and metric
    documents: list[dict[str, Any]]  # each one's value and weight, where a figure is a mean of those
    by_document: DocumentScores
    lower_is_better: set[tuple[str, str]]  # of the tasks and metrics


class Evaluation(TaskManager):
    """The harness's results do not say how a group weighs its tasks, so the groups are kept as they are loaded."""

    def __init__(self, tasks: list[Any], include_path: str | None, options: dict[str, Any], decoding: Decoding) -> None:
        has_names = any(isinstance(task, str) for task in tasks)  # listing the harness's tasks takes seconds
        super().__init__(include_path=include_path, include_defaults=has_names)
        self._asked_tasks = tasks
        self._asked_options = options
        self._decoding = decoding
        self._loaded_groups: dict[str, Any] = {}

    def load(self, task_list: Any) -> Any:
        loaded = super().load(task_list)
        self._loaded_groups = loaded["groups"]
        for name, task in loaded["tasks"].items():
            if self._decoding.thinking and task.get_config("output_type") != "generate_until":
                raise K3Error(f"{name} {NO_THOUGHT}")
            if getattr(task, "UNSAFE_CODE", False) and not self._asked_options.get("confirm_run_unsafe_code"):
                raise K3Error(
                    f"{name} runs the code that the model writes. To allow that, give --confirm_run_unsafe_code."
                )
        generates = any(task.get_config("output_type") == "generate_until" for task in loaded["tasks"].values())
        given = [*self._decoding.chosen(), *self._asked_options.keys() & {"gen_kwargs"}]
        if given and loaded["tasks"] and not generates:
            raise K3Error(f"No task generates its answers, so --{given[0]} would change nothing. Leave it out.")
        return loaded

    def run(self, model: Any) -> Scored:
        tasks = copy.deepcopy(self._asked_tasks)
        try:
            found = lm_eval.simple_evaluate(
                model, tasks=tasks, task_manager=self, bootstrap_iters=0, **self._asked_options
            )
        except (ValueError, KeyError, FileNotFoundError, ConnectionError) as error:
            raise K3Error(f"lm-evaluation-harness: {error}") from error
        scored = Scored({}, [], _by_document(found["samples"]), set())
        for task, results in found["results"].items():
            leaves = _leaves(task, found.get("group_subtasks", {}))
            samples = [found["samples"].get(leaf, []) for leaf in leaves]
            for key, figure in results.items():
                metric, _, step = key.partition(",")
                if step and not metric.endswith("_stderr") and isinstance(figure, Real):
                    name = _metric_name(metric, step)
                    if found.get("higher_is_better", {}).get(task, {}).get(metric) is False:
                        scored.lower_is_better.add((task, name))
                    scored.figures[task, name] = float(figure)
                    by_leaf = [[s[metric] for s in leaf if s["filter"] == step and metric in s] for leaf in samples]
                    rows = _documents(by_leaf, self._weighs_by_size(task, metric), float(figure))
                    scored.documents.extend({"task": task, "metric": name, **row} for row in rows)
        return scored

    def _weighs_by_size(self, task: str, metric: str) -> bool:
        aggregates = getattr(self._loaded_groups.get(task), "aggregate_metric_list", None) or []
        return all(aggregate.weight_by_size for aggregate in aggregates if aggregate.metric == metric)


def _metric_name(metric: str, step: str) -> str:
    """`step` is the harness's filter."""
    return metric if step == "none" else f"{metric},{step}"


def _by_document(samples: Mapping[str, list[dict[str, Any]]]) -> DocumentScores:
    scores: DocumentScores = {}
    for task, logged in samples.items():
        for sample in logged:
            entry = scores.setdefault((task, sample["doc_id"]), {"target": str(sample["target"]), "metrics": {}})
            numbers = (metric for metric in sample["metrics"] if isinstance(sample[metric], Real | np.bool_))
            entry["metrics"] |= {_metric_name(metric, sample["filter"]): float(sample[metric]) for metric in numbers}
    return scores


def _documents(by_leaf: list[list[Any]], by_size: bool, figure: float) -> Iterator[dict[str, Any]]:
    """None, unless the figure is their mean."""
    values = [value for leaf in by_leaf for value in leaf]
    weights = [1.0 if by_size else 1 / len(leaf) for leaf in by_leaf for _ in leaf]
    are_numbers = values and all(isinstance(value, Real | np.bool_) for value in values)
    if are_numbers and np.isclose(np.average(values, weights=weights), figure):
        for number, (value, weight) in enumerate(zip(values, weights, strict=True)):
            yield {"document": number, "value": float(value), "weight": weight}


def _leaves(task: str, groups: Mapping[str, list[str]]) -> list[str]:
    return [leaf for child in groups[task] for leaf in _leaves(child, groups)] if groups.get(task) else [task]
