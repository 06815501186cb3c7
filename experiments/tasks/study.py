"""The scores of lm-evaluation-harness's tasks under many arms, from one sweep."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from kimi_k3.arguments import checked, user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.sweep.results import Result, publish
from kimi_k3.experiments.sweep.study import DISK_RATE, PathLike, Study, parse_disk_rate
from kimi_k3.experiments.sweep.terms import Arms, baseline_named, make_arms, name_arms
from kimi_k3.experiments.tasks.report import draw, with_intervals
from kimi_k3.experiments.tasks.samples import describe_samples, find_changes, with_scores
from kimi_k3.offload import Model
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.router import Policy

if TYPE_CHECKING:  # they need the `eval` extra
    from kimi_k3.experiments.tasks.answers import ArmsModel
    from kimi_k3.experiments.tasks.evaluation import Evaluation, Scored

EXPECTED_TOKENS = 1000
SEEDS = ("random_seed", "numpy_random_seed", "torch_random_seed", "fewshot_random_seed")  # the harness's
DOCUMENTS = pa.schema(
    {"arm": pa.string(), "task": pa.string(), "metric": pa.string()}
    | {"document": pa.int64(), "value": pa.float64(), "weight": pa.float64()}
)


class Run(NamedTuple):
    """One run of the harness, for one repeat of an arm."""

    scored: "Scored"
    samples: pa.Table


@checked
def score_tasks(
    model: ModelName = NANO,
    *,
    tasks: str | Sequence[str | Mapping[str, Any]],
    out: PathLike | None = None,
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
    thinking: bool = False,
    thinking_effort: str | None = None,
    max_gen_toks: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    repeats: int = 1,
    gen_kwargs: str | Mapping[str, Any] | None = None,
    confirm_run_unsafe_code: bool = False,
    plan: bool = False,
    expected_tokens: int = EXPECTED_TOKENS,
    disk_rate: str | int = DISK_RATE,
    numerics: str = "exact",
    backbone: str = "original",
    progress: bool = True,
    **machine: Any,
) -> Result:
    """Score tasks under the baseline and the arms, which are as for `ablate`. It needs the `eval` extra.

    score_tasks("Kimi-K3", tasks="gsm8k", top_k=[8, 4], thinking=True, temperature=1.0, out="out/gsm8k")
    """
    from kimi_k3.experiments.harness.decoding import Decoding, read_gen_kwargs  # which says so if the extra is missing
    from kimi_k3.experiments.tasks.answers import ArmsModel
    from kimi_k3.experiments.tasks.evaluation import Evaluation
    from kimi_k3.experiments.tasks.planning import Planner

    if machine.get("coordinator"):
        raise K3Error("A study of tasks runs in one process. Leave out --coordinator.")
    if seed is not None and not 0 <= seed < 2**32:
        raise K3Error(f"seed must be from 0 to {2**32 - 1}, not {seed}.")
    if expected_tokens < 1:
        raise K3Error(f"expected_tokens must be 1 or more, not {expected_tokens}.")
    decoding = Decoding(thinking, thinking_effort, max_gen_toks, temperature, top_p, repeats)
    study = Study("eval", model, out, progress, machine, plan)
    tasks = tasks.split(",") if isinstance(tasks, str) else list(tasks)
    named = name_arms(np.ravel(top_k).tolist(), arms, baseline_named(study.config, policy))
    options: dict[str, Any] = {
        "apply_chat_template": apply_chat_template or thinking,
        "system_instruction": system_instruction,
        "num_fewshot": num_fewshot,
        "limit": limit,
        **({"gen_kwargs": given} if (given := read_gen_kwargs(gen_kwargs)) else {}),
    }
    for_harness = options | ({} if seed is None else dict.fromkeys(SEEDS, seed))
    for_harness["confirm_run_unsafe_code"] = confirm_run_unsafe_code
    task_folder = str(user_path(include_path)) if include_path else None
    # Listing the harness's tasks takes seconds, so bad arms and options are refused first.
    evaluation = functools.cache(lambda: Evaluation(tasks, task_folder, for_harness, decoding))
    digest = hashlib.sha256(json.dumps(tasks, default=lambda value: getattr(value, "__name__", "")).encode())
    settings = {"tasks": digest.hexdigest(), "seed": seed, **options, **decoding.chosen()}

    with study.open() as opened:
        stored = study.as_stored(make_arms(named, study.spec(numerics, backbone, None, None), study.runtime))
        harness_options = {"max_length": max_length, "seed": seed, **asdict(decoding)}
        if max_length is None and (begun_under := study.store.setting("max_length")) is not None:
            study.store.require_same(settings, only_these=True)
            harness_options["max_length"] = begun_under
            _require_nothing_cut(study, evaluation(), opened, harness_options)
        settings["max_length"] = harness_options["max_length"]
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: study.runtime.close())  # generating opens the model again
            if plan:
                study.require_same(stored, **dict.fromkeys([*asdict(decoding), "gen_kwargs"]) | settings)
                planner = Planner(study, opened, **harness_options)
                planned, text = planner.plan(evaluation(), expected_tokens, parse_disk_rate(disk_rate))
                return Result(study.store.out, {"study": "eval", "plan": planned}, {}, text)
            harness = ArmsModel(study, opened, **harness_options)
            with study.claim(stored, **settings):
                return _conclude(study, harness, _score_arms(study, harness, evaluation()))


def _require_nothing_cut(study: Study, evaluation: "Evaluation", model: Model, options: dict[str, Any]) -> None:
    """A study that was begun under a max_length goes on without one if that changes no answer."""
    from kimi_k3.experiments.tasks.answers import Rehearsal

    evaluation.run(rehearsal := Rehearsal(model, **options))
    if rehearsal.cuts.cut_requests:
        raise K3Error(
            f"{study.store.out} holds a study of prompts that were cut. {rehearsal.cuts} "
            f"Choose another --out to score them whole, or give --max_length {options['max_length']} to go on with it."
        )


def _score_arms(study: Study, harness: "ArmsModel", evaluation: "Evaluation") -> dict[str, list[Run]]:
    """The harness scores each repeat by itself, since most tasks' filters take only a request's first response."""
    runs: dict[str, list[Run]] = {}
    for place in study.order:
        name = study.arms[place].name
        for repeat in range(harness.decoding.repeats):
            harness.serve(place, repeat)
            scored = evaluation.run(harness)
            runs.setdefault(name, []).append(Run(scored, with_scores(name, harness.samples, scored.by_document)))
    return runs


def _conclude(study: Study, harness: "ArmsModel", runs: dict[str, list[Run]]) -> Result:
    rows = [{"arm": arm, **row} for arm, of_arm in runs.items() for run in of_arm for row in run.scored.documents]
    documents = _mean_over_repeats(pa.Table.from_pylist(rows, DOCUMENTS))
    scores = with_intervals(_scores(runs), documents)
    summary = study.summary
    del summary["corpus"]
    summary["arms"] = [summary["arms"][place] for place in study.order]
    summary["scores"] = scores
    if harness.cuts.cut_requests:
        summary["cuts"] = asdict(harness.cuts) | {"note": str(harness.cuts)}
    tables = {"scores": pa.Table.from_pylist(scores), "documents": documents}
    samples = pa.concat_tables((run.samples for of_arm in runs.values() for run in of_arm), promote_options="default")
    if len(samples):
        for described, place in zip(summary["arms"], study.order, strict=True):
            described |= {"on_cpu": str(share)} if (share := study.arms[place].spec.cpu_in_decoding) else {}
        baseline, [first, *_] = next(iter(runs.items()))
        tables |= {"samples": samples, "changes": find_changes(samples, baseline, first.scored.lower_is_better)}
        summary["samples"] = describe_samples(samples)
    return publish(study.store, "eval", summary, tables, draw)


def _mean_over_repeats(documents: pa.Table) -> pa.Table:
    keys = [name for name in DOCUMENTS.names if name != "value"]
    means = documents.group_by(keys, use_threads=False).aggregate([("value", "mean")])
    return means.rename_columns({"value_mean": "value"}).select(DOCUMENTS.names)


def _scores(runs: dict[str, list[Run]]) -> list[dict[str, Any]]:
    def figure(of_arm: list[Run], key: tuple[str, str]) -> float:
        return float(np.mean([run.scored.figures[key] for run in of_arm]))

    baseline = next(iter(runs.values()))
    rows = []
    for task, metric in baseline[0].scored.figures:
        for arm, of_arm in runs.items():
            value = figure(of_arm, (task, metric))
            numbers = {"value": value, "difference": value - figure(baseline, (task, metric))}
            finite = {key: number if np.isfinite(number) else None for key, number in numbers.items()}
            rows.append({"task": task, "metric": metric, "arm": arm, **finite})
    return rows
