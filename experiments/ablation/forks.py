"""Free generation under each arm, since a small KL can hide text that falls apart."""

import contextlib
import itertools
import math
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.decoding import open_for_decoding
from kimi_k3.experiments.sweep.estimate import Cost
from kimi_k3.experiments.sweep.figures import Row
from kimi_k3.experiments.sweep.generation_cost import generation_cost
from kimi_k3.experiments.sweep.study import Study
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Request

PROMPTS, PROMPT_TOKENS = 4, 32
NGRAM = 4


def continue_prompts(study: Study, arms: list[Arm], tokens: int) -> pa.Table:
    """The texts, decoded or from an earlier run. They are stored at once, so a failure in the report keeps them."""
    stored = _earlier(study, arms, tokens)
    if not study.tell(stored is not None):
        decoded = _decode(study, arms, tokens)
        study.runtime.settings.hosts.on_first(lambda: study.store.keep(f"generations-{tokens}", decoded))
        stored = decoded
    if stored is None:
        return pa.table({})  # only the first process writes the results
    study.summary["generation_disk_bytes"] = stored["disk_bytes"][0].as_py()
    return stored.drop_columns("disk_bytes").replace_schema_metadata()


def decoding_cost(study: Study, arms: list[Arm], tokens: int) -> Cost | None:
    """None if the folder has the texts already."""
    if study.tell(_earlier(study, arms, tokens) is not None):
        return None
    prompts = _openings(study.documents).values()
    requests = [Request(prompt, arm.for_decoding, tokens) for prompt in prompts for arm in arms]
    return generation_cost(study.runtime, study.runtime.engine.budget, requests, tokens).whole


def _earlier(study: Study, arms: list[Arm], tokens: int) -> pa.Table | None:
    stored = study.runtime.settings.hosts.on_first(lambda: study.store.kept(f"generations-{tokens}"))
    has_the_arms = stored is not None and list(dict.fromkeys(stored["arm"].to_pylist())) == [arm.name for arm in arms]
    return stored if has_the_arms else None


def _decode(study: Study, arms: list[Arm], tokens: int) -> pa.Table:
    """Decode the openings of a few documents greedily, under all arms in one batch."""
    openings = _openings(study.documents)
    documents, prompts = list(openings), list(openings.values())
    requests = [Request(prompt, arm.for_decoding, tokens, logprobs=2) for prompt in prompts for arm in arms]
    runtime, rounding = open_for_decoding(study.runtime, arms)
    with contextlib.closing(runtime):
        disk_bytes = runtime.run(requests, beside=rounding).disk_bytes
    outputs = [request.token_ids for request in requests]
    margins = [[score.best[0][1] - score.best[1][1] for score in request.scores] for request in requests]

    def spell(ids: Any) -> str:
        return study.checkpoint.tokenizer.decode(ids) if study.checkpoint.tokenizer else ",".join(map(str, ids))

    rows = []
    for index, ids in enumerate(outputs):
        prompt, base = index // len(arms), index - index % len(arms)
        fork = next((n for n, token in enumerate(ids) if token != outputs[base][n]), None)
        row = {"document": documents[prompt], "arm": arms[index % len(arms)].name}
        row |= {"prompt": spell(prompts[prompt].ids[-PROMPT_TOKENS:]), "token_ids": ids, "text": spell(ids)}
        row |= {"first_fork": fork, "fork_margin": None if fork is None else margins[base][fork]}
        rows.append(row | {"repetition_rate": repetition_rate(ids), "disk_bytes": disk_bytes})
    return pa.Table.from_pylist(rows)


def _openings(documents: list[Document]) -> dict[int, Prompt]:
    """By their documents' numbers: the first of each domain, and then the first others."""
    firsts = {document.domain: n for n, document in reversed(list(enumerate(documents)))}
    chosen = list(dict.fromkeys([*sorted(firsts.values()), *range(len(documents))]))[:PROMPTS]
    return {number: _opening(documents[number]) for number in chosen}


def _opening(document: Document) -> Prompt:
    """All before the first scored token, such as a question; or else the first tokens, with any image among them."""
    stop = max([PROMPT_TOKENS, *(placed.stop for placed in document.images if placed.start < PROMPT_TOKENS)])
    if document.scored is not None and (answer := int(document.scored.argmax())) > 1:
        stop = answer
    return Prompt(document.ids, document.images).part(0, stop)


def repetition_rate(ids: list[int]) -> float:
    """The share of 4-grams that have come before."""
    grams = [tuple(ids[start : start + NGRAM]) for start in range(len(ids) - NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def add_forks(arms: list[Row], table: pa.Table) -> None:
    rows = table.to_pylist()
    for arm in arms:
        own = [row for row in rows if row["arm"] == arm["name"]]
        first = min(own, key=lambda row: math.inf if row["first_fork"] is None else row["first_fork"])
        rate = float(np.mean([row["repetition_rate"] for row in own]))
        arm["generation"] = {key: first[key] for key in ("first_fork", "fork_margin")} | {"repetition_rate": rate}


def report_forks(report: Report, arms: list[Row], table: pa.Table) -> None:
    arms, rows = [arm for arm in arms if "generation" in arm], table.to_pylist()
    titles = {"first_fork": "First fork", "fork_margin": "Its margin", "repetition_rate": "Repetition"}
    report.heading("Free generation")
    report.table(
        "Greedy decoding. A fork is the first token, from 0, that differs from the baseline's; its margin is the gap "
        "between the baseline's two best logits there. Repetition is the share of 4-grams that came before. "
        "Shown are the earliest fork (n/a: it never forked) and the mean repetition over the prompts; the report has "
        "the texts.",
        {"Arm": [arm["name"] for arm in arms]}
        | {title: [arm["generation"][key] for arm in arms] for key, title in titles.items()},
        main=True,
    )
    for group in (list(own) for _, own in itertools.groupby(rows, lambda row: row["document"])):
        columns = {"arm": "Arm", **titles, "text": "Continuation"}
        shown = {title: [row[key] for row in group] for key, title in columns.items()}
        report.table(f"After: {group[0]['prompt']}", shown)
