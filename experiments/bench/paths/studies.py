"""The paths through the studies. Each call opens the checkpoint, reads its weights and writes a report."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kimi_k3.config import Config
from kimi_k3.experiments.ablation.study import ablate
from kimi_k3.experiments.activations.study import capture
from kimi_k3.experiments.attribution.study import attribute
from kimi_k3.experiments.bench.paths.bare_sweep import BareSweep
from kimi_k3.experiments.bench.paths.floors import moved_by_study
from kimi_k3.experiments.bench.paths.functions import EDIT, without_bias
from kimi_k3.experiments.bench.paths.path import Sample, Stopwatch, TimedPath
from kimi_k3.experiments.bench.paths.sizes import Sizes, Texts
from kimi_k3.experiments.bench.paths.subject import Subject
from kimi_k3.experiments.bench.traces import write_random_trace
from kimi_k3.experiments.routes.study import routing
from kimi_k3.experiments.sweep.results import Result
from kimi_k3.experiments.verification.study import verify

StudyFunction = Callable[..., Result]


def study_paths(sizes: Sizes, config: Config) -> Iterator[TimedPath]:
    yield from _ablate_paths(sizes, config)

    def baseline(name: str, texts: Texts) -> TimedPath:
        return _path(name, ablate, texts, "the baseline alone", None, top_k=config.moe.top_k)

    site = f"mlp_out@{config.layers - 1}"
    yield baseline("ablate.baseline", sizes.study)
    yield _path("routing", routing, sizes.study, "its trace and analysis", "ablate.baseline")
    yield _path("capture", capture, sizes.study, site, "ablate.baseline", sites=site)
    yield baseline("attribute.plain", sizes.attributed)
    yield _path("attribute", attribute, sizes.attributed, "one check", "attribute.plain", checks=1)
    yield baseline("verify.plain", sizes.verified)
    yield _path("verify", verify, sizes.verified, "its default arms", "verify.plain")
    title = f"routing on a random trace of {sizes.trace_tokens:,} tokens in K3's shape"
    yield TimedPath("trace", title, partial(_analyse_trace, sizes.trace_tokens))


def _ablate_paths(sizes: Sizes, config: Config) -> Iterator[TimedPath]:
    def with_arm(name: str, terms: str, plain: str | None, texts: Texts = sizes.study) -> TimedPath:
        return _path(name, ablate, texts, terms, plain, arms=[terms])

    top_k = config.moe.top_k
    half_k = max(1, top_k // 2)
    title = f"a bare sweep of {sizes.large_sweep.described('row')}: the baseline alone"
    yield TimedPath("sweep.large", title, BareSweep(sizes.large_sweep, [top_k]), None, "original")
    title = f"a bare sweep of {sizes.study.described('row')}: k={half_k}"
    yield TimedPath("sweep", title, BareSweep(sizes.study, [top_k, half_k]), None, "original")
    yield with_arm("ablate", f"k={half_k}", "sweep")
    yield with_arm("ablate.short_rows", f"k={half_k}", "ablate", sizes.study.cut_to(sizes.short_tokens))
    yield with_arm("ablate.int8", "backbone=int8", "ablate")
    yield with_arm("ablate.int3", "quantize=experts:int3g32", "ablate")
    yield with_arm("ablate.k15", f"k={max(1, top_k - 1)}", "ablate")
    yield with_arm("ablate.int3_layer", f"quantize@{min(config.moe_layers, default=0)}=experts:int3g32", "ablate.k15")
    yield _path("ablate.edit", ablate, sizes.study, "an edit in every layer", "ablate.k15", arms={"edit": EDIT})
    yield _path("ablate.policy", ablate, sizes.study, "a policy function", "ablate.k15", arms={"own": without_bias})


def _path(name: str, study: StudyFunction, texts: Texts, words: str, plain: str | None, **options: Any) -> TimedPath:
    title = f"{study.__name__} on {texts.described('row')}: {words}"
    call = partial(_run, study, texts, options)
    return TimedPath(name, title, call, plain, "original", partial(_plan, study, texts, options))


def _prepared(study: StudyFunction, texts: Texts, options: dict[str, Any], subject: Subject) -> StudyFunction:
    subject.release()
    rows = [{"ids": ids} for ids in subject.ids(texts)]
    options = subject.study_options | options
    if study is verify:  # whose arms set it
        options.pop("numerics", None)
    return partial(study, subject.checkpoints["original"], rows, seq_len=texts.length, **options)


def _run(study: StudyFunction, texts: Texts, options: dict[str, Any], subject: Subject, watch: Stopwatch) -> Sample:
    run = _prepared(study, texts, options, subject)
    with tempfile.TemporaryDirectory(dir=subject.scratch) as out:
        watch.start()
        summary = run(out=out).summary
        seconds = watch.seconds
    moved = moved_by_study(subject.checkpoints["original"].index, summary["disk_bytes"], subject.on_gpu)
    return Sample(seconds, moved, {"waves": summary["waves"]})


def _plan(study: StudyFunction, texts: Texts, options: dict[str, Any], subject: Subject) -> float:
    run = _prepared(study, texts, options, subject)
    plan = run(plan=True, disk_rate=int(subject.rates.disk)).summary["plan"]
    return plan["seconds"] + plan.get("gradients", {}).get("seconds", 0)


def _analyse_trace(tokens: int, subject: Subject, watch: Stopwatch) -> Sample:
    subject.release()
    trace = subject.scratch / "trace.parquet"
    if not trace.exists():
        write_random_trace(trace, tokens)
    with tempfile.TemporaryDirectory(dir=subject.scratch) as out:
        watch.start()
        routing(trace=trace, out=out)
        return Sample(watch.seconds)
