"""A study's samples with their scores; how long they are and how they ended; and the questions that arms differ on."""

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kimi_k3.experiments.sweep.figures import Row

CHANGES = pa.schema(
    {"task": pa.string(), "metric": pa.string(), "arm": pa.string(), "document": pa.int64(), "repeat": pa.int64()}
    | {"change": pa.string(), "value": pa.float64(), "baseline": pa.float64()}
)

DocumentScores = dict[tuple[str, int], dict[str, Any]]  # by task and document: its `target`, and each metric's value


def with_scores(arm: str, samples: pa.Table, scores: DocumentScores) -> pa.Table:
    """A metric that has the name of another column is `score.NAME`."""
    found = [
        scores.get(key, {}) for key in zip(samples["task"].to_pylist(), samples["document"].to_pylist(), strict=True)
    ]
    table = samples.add_column(0, "arm", pa.array([arm] * len(samples), pa.string()))
    table = table.append_column("target", pa.array([row.get("target") for row in found], pa.large_string()))
    for metric in dict.fromkeys(metric for row in found for metric in row.get("metrics", ())):
        name = f"score.{metric}" if metric in table.column_names else metric
        table = table.append_column(name, pa.array([row.get("metrics", {}).get(metric) for row in found], pa.float64()))
    return table


def metrics_of(samples: pa.Table) -> list[str]:
    return samples.column_names[samples.column_names.index("target") + 1 :]


def by_task_and_arm(samples: pa.Table) -> Iterator[tuple[str, str, pa.Table]]:
    for task in pc.unique(samples["task"]).to_pylist():
        of_task = samples.filter(pc.equal(samples["task"], task))
        for arm in pc.unique(of_task["arm"]).to_pylist():
            yield task, arm, of_task.filter(pc.equal(of_task["arm"], arm))


def describe_samples(samples: pa.Table) -> list[Row]:
    """For each task and arm. Those that an earlier release stored without their tokens have no figures."""
    rows = []
    known = samples.drop_columns(["prompt", "reasoning", "response", "messages", "token_ids"])
    for task, arm, table in by_task_and_arm(known.filter(pc.is_valid(known["finish_reason"]))):
        thoughts = table["reasoning_tokens"].to_numpy()
        reasons = table["finish_reason"].to_pylist()
        rows.append(
            {
                "task": task,
                "arm": arm,
                "samples": len(table),
                "reasoning_tokens_mean": float(thoughts.mean()),
                "reasoning_tokens_median": float(np.median(thoughts)),
                "reasoning_tokens_p90": float(np.percentile(thoughts, 90)),
                "response_tokens_mean": float(table["response_tokens"].to_numpy().mean()),
                "generated_tokens_mean": float(table["generated_tokens"].to_numpy().mean()),
                "malformed": 1 - table["malformed"].null_count / len(table),
                "out_of_tokens": reasons.count("length") / len(table),
                "looped": sum(table["looped"].to_pylist()) / len(table),
                "errors": reasons.count("error"),
            }
        )
    return rows


def find_changes(samples: pa.Table, baseline: str, lower_is_better: Container[tuple[str, str]]) -> pa.Table:
    """The questions on which an arm's score, over its repeats, is not the baseline's.

    `repeat` is the one in which the two differ most in that direction.
    """
    rows = []
    for metric in metrics_of(samples):
        values: dict[tuple[str, str, int], dict[int, float]] = defaultdict(dict)
        for row in samples.select(["task", "arm", "document", "repeat", metric]).drop_null().to_pylist():
            values[row["task"], row["arm"], row["document"]][row["repeat"]] = row[metric]
        for (task, arm, document), ours in values.items():
            theirs = values.get((task, baseline, document), {})
            gains = {repeat: ours[repeat] - theirs[repeat] for repeat in ours if repeat in theirs}
            if abs(total := sum(gains.values())) > 1e-12:
                repeat = max(gains, key=lambda repeat: gains[repeat] * total)
                has_won = (total > 0) != ((task, metric) in lower_is_better)
                row = {"task": task, "metric": metric, "arm": arm, "document": document, "repeat": repeat}
                means = {"value": np.mean(list(ours.values())), "baseline": np.mean(list(theirs.values()))}
                rows.append(row | {"change": "won" if has_won else "lost"} | means)
    return pa.Table.from_pylist(rows, CHANGES)
