"""Free generation under each arm, since a small KL can hide text that falls apart."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.experiments.arms import Arm
from kimi_k3.experiments.quality import Row
from kimi_k3.experiments.report import Report
from kimi_k3.experiments.study import Study
from kimi_k3.offload.generation import Sampling, decode
from kimi_k3.offload.runtime import Model
from kimi_k3.offload.settings import Settings

PROMPTS, PROMPT_TOKENS = 4, 32
NGRAM = 4


def continue_prompts(study: Study, arms: list[Arm], backbone: str, settings: Settings, tokens: int) -> pa.Table:
    """Decode the openings of a few documents greedily, under all arms in one batch."""
    firsts = {document.domain: n for n, document in reversed(list(enumerate(study.documents)))}
    documents = list(dict.fromkeys([*sorted(firsts.values()), *range(len(study.documents))]))[:PROMPTS]
    prompts = [study.documents[n].ids[:PROMPT_TOKENS] for n in documents]
    model = Model(study.checkpoint, study.inventory, settings, arms[0].numerics, backbone, None, study.progress)
    job = model.start([prompt for prompt in prompts for _ in arms], tokens - 1)
    job.policies = [arm.policy for _ in prompts for arm in arms]
    margins: list[list[float]] = [[] for _ in job.prompts]

    def note_margin(index: int, token: int) -> None:
        second, best = np.partition(job.logits[index][0], -2)[-2:]
        margins[index].append(float(best - second))

    outputs = decode(job, tokens, Sampling(0, 1, 0), frozenset(), note_margin)
    study.summary["generation_disk_bytes"] = job.stats().disk_bytes

    def spell(ids: Any) -> str:
        return model.tokenizer.decode(ids) if model.tokenizer else ",".join(map(str, ids))

    rows = []
    for index, ids in enumerate(outputs):
        prompt, base = index // len(arms), index - index % len(arms)
        fork = next(
            (n for n, (ours, theirs) in enumerate(zip(ids, outputs[base], strict=True)) if ours != theirs), None
        )
        rows.append(
            {
                "document": documents[prompt],
                "arm": arms[index % len(arms)].name,
                "prompt": spell(prompts[prompt]),
                "token_ids": ids,
                "text": spell(ids),
                "first_fork": fork,
                "fork_margin": None if fork is None else margins[base][fork],
                "repetition_rate": repetition_rate(ids),
            }
        )
    return pa.Table.from_pylist(rows)


def repetition_rate(ids: list[int]) -> float:
    """The share of 4-grams that have come before."""
    grams = [tuple(ids[start : start + NGRAM]) for start in range(len(ids) - NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def report_forks(report: Report, arms: list[Row], table: pa.Table) -> None:
    rows = table.to_pylist()
    for arm in arms:
        own = [row for row in rows if row["arm"] == arm["name"]]
        first = min(own, key=lambda row: math.inf if row["first_fork"] is None else row["first_fork"])
        rate = float(np.mean([row["repetition_rate"] for row in own]))
        arm["generation"] = {
            "first_fork": first["first_fork"],
            "fork_margin": first["fork_margin"],
            "repetition_rate": rate,
        }
    titles = {"first_fork": "First fork", "fork_margin": "Its margin", "repetition_rate": "Repetition"}
    report.heading("Free generation")
    report.table(
        "Greedy decoding. A fork is the first token, from 0, that differs from the baseline's; its margin is the gap "
        "between the baseline's two best logits there. Repetition is the share of 4-grams that came before. "
        "Shown are the earliest fork and the mean repetition over the prompts; the report has the texts.",
        {"Arm": [arm["name"] for arm in arms]}
        | {title: [arm["generation"][key] for arm in arms] for key, title in titles.items()},
        main=True,
    )
    for start in range(0, len(rows), len(arms)):
        group = rows[start : start + len(arms)]
        columns = {"arm": "Arm", **titles, "text": "Continuation"}
        report.table(
            f"After: {group[0]['prompt']}", {title: [row[key] for row in group] for key, title in columns.items()}
        )
