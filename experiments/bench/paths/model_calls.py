"""The paths through an open `Model`: decoding, prompts, logits and gradients."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from kimi_k3.experiments.bench.paths.floors import moved_by_call, traffic_since
from kimi_k3.experiments.bench.paths.functions import (
    FOR_EACH_PROMPT,
    FUNCTIONS,
    Options,
    adapted_matrices,
    last_logit,
    loss,
)
from kimi_k3.experiments.bench.paths.path import Sample, Stopwatch, TimedPath
from kimi_k3.experiments.bench.paths.sizes import Sizes, Texts
from kimi_k3.experiments.bench.paths.subject import Subject
from kimi_k3.experiments.training.lora import Lora
from kimi_k3.experiments.training.options import RANK
from kimi_k3.metrics import TokenMetric
from kimi_k3.offload import Model
from kimi_k3.offload.paging.traffic import Traffic

PROMPT_NAMES = ("tiny", "short", "medium", "long", "longest")
SAMPLED: dict[str, tuple[str, Options]] = {"sampled": ("sampled", lambda *_: {"temperature": 1.0, "top_p": 0.95})}


def model_paths(sizes: Sizes, backbone: str) -> list[TimedPath]:
    paths = [*_decoding_paths(sizes), *_prompt_paths(sizes), *_logits_paths(sizes)]
    return [replace(path, backbone=backbone) for path in paths]


def _decoding_paths(sizes: Sizes) -> Iterator[TimedPath]:
    kinds = {
        "token": ("a token", partial(_decode, 1, sizes.token_steps)),
        "step": (f"a step of {sizes.batch} requests", partial(_decode, sizes.batch, sizes.batch_steps)),
    }
    for name, (title, call) in kinds.items():
        yield TimedPath(name, title, call)
        for feature, (words, options) in (FUNCTIONS | SAMPLED | (FOR_EACH_PROMPT if name == "step" else {})).items():
            yield TimedPath(f"{name}.{feature}", f"{title}, {words}", partial(call, made=options), name)
    wide = partial(_decode, sizes.wide_batch, sizes.batch_steps)
    yield TimedPath("step.wide", f"a step of {sizes.wide_batch} requests", wide)


def _prompt_paths(sizes: Sizes) -> Iterator[TimedPath]:
    def path(name: str, texts: Texts, plain: str | None = None) -> TimedPath:
        call = partial(_call, Model.generate_batch, texts, max_tokens=1)
        return TimedPath(f"prompt.{name}", texts.described("prompt"), call, plain)

    for name, length in zip(PROMPT_NAMES, sizes.prompt_tokens, strict=True):
        yield path(name, Texts(1, length), "token" if name == "tiny" else None)
    yield path("many", Texts(1, sizes.prompt_tokens[-1]).cut_to(sizes.short_tokens), "prompt.longest")
    yield path("singles.plain", Texts(1, sizes.single_tokens))
    yield path("singles", Texts(sizes.single_tokens, 1), "prompt.singles.plain")


def _logits_paths(sizes: Sizes) -> Iterator[TimedPath]:
    one = Texts(1, sizes.logits_tokens)
    many = one.cut_to(sizes.short_logits_tokens)
    title = f"logits of {one.described('prompt')}"
    logits = partial(_call, Model.logits_batch)
    yield TimedPath("logits", title, partial(logits, one))
    for feature, (words, options) in FUNCTIONS.items():
        yield TimedPath(f"logits.{feature}", f"{title}, {words}", partial(logits, one, made=options), "logits")
    yield TimedPath("logits.many", f"logits of {many.described('prompt')}", partial(logits, many), "logits")
    for feature, (words, options) in FOR_EACH_PROMPT.items():
        title = f"logits of {many.described('prompt')}, {words}"
        yield TimedPath(f"logits.many.{feature}", title, partial(logits, many, made=options), "logits.many")
    gradients = partial(_call, Model.gradients_batch, one, metric=last_logit, wrt="embedding")
    yield TimedPath("gradients", f"gradients of {one.described('prompt')}, down to the embedding", gradients, "logits")
    title = f"value_and_grad of a LoRA, on {one.described('prompt')}"
    yield TimedPath("gradients.lora", title, partial(_value_and_grad, one), "gradients")


def _value_and_grad(texts: Texts, subject: Subject, watch: Stopwatch) -> Sample:
    model, prompts = subject.model(), subject.ids(texts)
    lora = Lora(subject.config, adapted_matrices(subject.config), RANK, RANK)
    params = lora.initial(seed=0)
    watch.start()
    model.value_and_grad(lora.edits, params, prompts, metric=TokenMetric(loss))
    traffic = model.runtime.runner.traffic
    return Sample(watch.seconds, moved_by_call(model.runtime.index, traffic), {"passes": traffic.passes})


def _call(
    method: Callable[..., Any],
    texts: Texts,
    subject: Subject,
    watch: Stopwatch,
    made: Options | None = None,
    **options: Any,
) -> Sample:
    model = subject.model()
    prompts = subject.ids(texts)
    options |= made(subject.config, texts.number) if made else {}
    watch.start()
    stats = method(model, prompts, **options)[0].stats
    seconds = watch.seconds
    moved = moved_by_call(model.runtime.index, stats)
    return Sample(seconds, moved, {"passes": stats.passes}, seconds - stats.load_seconds)


def _decode(
    requests: int, steps: int, subject: Subject, watch: Stopwatch, made: Options | None = None, **options: Any
) -> Sample:
    """The steps begin with the first text. What came before would swamp them in the floor and in a profile."""
    model = subject.model()
    prompts = subject.ids(Texts(requests, 1))
    options |= made(subject.config, requests) if made else {}
    before = Traffic()

    def on_text(*_: object) -> None:
        nonlocal before
        traffic = model.runtime.runner.traffic
        if not before.passes and traffic.passes <= steps:
            before = replace(traffic)
            watch.start()

    start = time.perf_counter()
    stats = model.generate_batch(prompts, max_tokens=1 + steps, ignore_eos=True, on_text=on_text, **options)[0].stats
    call_seconds = time.perf_counter() - start - stats.load_seconds
    assert stats.seconds_per_token is not None
    traffic = traffic_since(before, stats)
    moved = moved_by_call(model.runtime.index, traffic, traffic.passes)
    return Sample(stats.seconds_per_token, moved, {"steps": steps}, call_seconds)
