"""The paths through lm-evaluation-harness: the likelihoods of a multiple-choice task."""

import string
from collections.abc import Iterator
from functools import partial

import numpy as np

from kimi_k3.experiments.bench.paths.floors import moved_by_study
from kimi_k3.experiments.bench.paths.path import Sample, Stopwatch, TimedPath
from kimi_k3.experiments.bench.paths.sizes import Sizes, Texts
from kimi_k3.experiments.bench.paths.subject import Subject

CHOICES = (" yes", " no.", " all", " few")


def task_paths(sizes: Sizes) -> Iterator[TimedPath]:
    questions = sizes.questions
    title = f"task likelihoods of {questions.number} questions of {questions.length} letters"
    one, several = (partial(_score, questions, choices) for choices in (CHOICES[:1], CHOICES))
    yield TimedPath("tasks", f"{title}, with one choice", one, None, "original", extra="eval")
    yield TimedPath(
        "tasks.choices", f"{title}, with {len(CHOICES)} choices", several, "tasks", "original", extra="eval"
    )


def _score(questions: Texts, choices: tuple[str, ...], subject: Subject, watch: Stopwatch) -> Sample:
    from lm_eval.api.instance import Instance

    from kimi_k3.experiments.harness import HarnessModel

    subject.release()
    checkpoint = subject.checkpoints["original"]
    contexts = map("".join, np.random.default_rng(0).choice(list(string.ascii_lowercase), questions))
    requests = [Instance("loglikelihood", {}, (context, choice), 0) for context in contexts for choice in choices]
    watch.start()
    harness = HarnessModel(checkpoint, **subject.study_options)
    with harness.model:
        answers = harness.loglikelihood(requests, disable_tqdm=True)
        read_bytes = harness.model.runtime.runner.traffic.total_bytes
    return Sample(
        watch.seconds, moved_by_study(checkpoint.index, read_bytes, subject.on_gpu), {"answers": len(answers)}
    )
