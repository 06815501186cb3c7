"""How far each fast path is from the reference, and how much of that is rounding and how much rerouting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kimi_k3.arguments import checked, user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.options import SCORES, SEQ_LEN, Options
from kimi_k3.experiments.corpus.reading import Corpus
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.sweep.quality import arms_table, assess
from kimi_k3.experiments.sweep.results import Result, publish
from kimi_k3.experiments.sweep.study import DISK_RATE, PathLike, Study
from kimi_k3.experiments.sweep.terms import Arms, Part, make_arm, name_arms
from kimi_k3.experiments.sweep.usage import Usage, add_bytes
from kimi_k3.experiments.verification.drift import Drift, KeyDrift, drift_tables
from kimi_k3.experiments.verification.opening import open_outside
from kimi_k3.experiments.verification.outside import Outside
from kimi_k3.experiments.verification.report import REPLAYED, draw
from kimi_k3.kernels.quantize import ROUNDINGS
from kimi_k3.kernels.target import FULL
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.backends import PLAIN_JAX
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.runner.spec import BACKBONES
from kimi_k3.router import Policy
from kimi_k3.weight_names import TENSOR_CLASSES

ARMS = ("kernels", "approx", "int8", "mxfp4", "approx+int8", "float64", "decoding", "decoding+int8")
SAMPLE_TOKENS = 1000  # of the bundled sample, since the `decoding` arm goes a token at a time


@checked
def verify(
    model: ModelName = NANO,
    corpus: Corpus | None = None,
    *,
    out: PathLike | None = None,
    arms: Arms | None = None,
    against: PathLike | None = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    top_k: int | None = None,
    policy: Policy | str | None = None,
    seq_len: int = SEQ_LEN,
    max_tokens: int | None = None,
    column: str | None = None,
    prompt_column: str | None = None,
    ignore: str | Sequence[str] = (),
    join: bool = False,
    stride: int | None = None,
    context: int = 0,
    group_by: str | None = None,
    score: str = SCORES[0],
    plan: bool = False,
    disk_rate: str | int = DISK_RATE,
    progress: bool = True,
    **machine: Any,
) -> Result:
    """Compare arms with the reference: exact numerics, the original backbone, plain JAX.

    `summary["failures"]` lists the arms that miss `max_kl` (on the mean) or `min_top1`.
    """
    if not (max_kl is None or 0 <= max_kl < math.inf) or not (min_top1 is None or 0 <= min_top1 <= 1):
        raise K3Error("max_kl must be 0 or more, and min_top1 from 0 to 1.")
    study = Study("verify", model, out, progress, machine, plan)
    outside = None if against is None else open_outside(user_path(against), study.checkpoint)
    options = Options(
        seq_len=seq_len,
        max_tokens=max_tokens,
        column=column,
        prompt_column=prompt_column,
        ignore=ignore,
        join=join,
        score=score,
        stride=stride,
        context=context,
        group_by=group_by,
    )
    if outside and corpus is None:
        if options.reshapes_rows:
            raise K3Error(f"The sequences of {outside.path} are taken as they are. Those flags need a --corpus.")
        study.documents = outside.as_corpus(max_tokens)
    elif outside:
        study.read(corpus, outside.reading_options(options))
    else:
        is_sampled = corpus is None and max_tokens is None
        study.read(corpus, replace(options, max_tokens=SAMPLE_TOKENS) if is_sampled else options)
    digest = outside and outside.match(study.documents, options)
    with study.open():
        reference = Arm("reference", replace(study.spec("exact", "original", top_k, policy), backend=PLAIN_JAX))
        given = _default_arms(study, outside is not None) if arms is None else arms
        chosen = [
            reference,
            *(own for arm in _choose_arms(given, reference, study.runtime) for own in _runs(arm, reference)),
        ]
        of_logits = outside.collectors(len(chosen), study.runtime) if outside else [Divergence(len(chosen))]
        collectors = [*of_logits, Drift(), Usage(), *[KeyDrift(study.config)] * bool(study.config.indexer)]
        if plan:
            return study.plan(chosen, collectors, disk_rate)
        if outside and 0 < len(study.tell(study.store.of_arms("name"))) < len(chosen):
            raise K3Error("Arms cannot be added to a study that has --against. Choose another --out.")
        with study.sweep(chosen, collectors, against=digest):
            return study.conclude(partial(_conclude, study, outside, max_kl, min_top1))


def _runs(arm: Arm, reference: Arm) -> list[Arm]:
    """An arm that routes in its own way has nothing to replay."""
    replayed = replace(arm, name=arm.name + REPLAYED, replays=True)
    return [arm, replayed] if arm.spec.policy == reference.spec.policy else [arm]


def _conclude(study: Study, outside: Outside | None, max_kl: float | None, min_top1: float | None) -> Result:
    rows, failures = study.summary["arms"], list[str]()
    layers, margins = drift_tables(study.store, rows, study.config.layers)
    tables = {"layers": layers, "margins": margins} if rows[1:] else {}
    add_bytes(study, rows)
    if outside:
        unknown = dict.fromkeys(("top_k", "numerics", "backbone", "kernels", "as_released"))
        rows.append({"name": "against", "file": str(outside.path), "caveat": outside.caveat(), **unknown})
    assess(study, rows)
    tables = {"arms": arms_table(rows), "documents": study.documents_table()} | tables
    for row in (row for row in rows if max_kl is not None and row["kl_mean"] > max_kl):
        failures.append(f"{row['name']}: mean KL {row['kl_mean']:.3g} is above {max_kl:g}")
    for row in (row for row in rows if row["top1_agreement"] < (min_top1 or 0)):
        failures.append(f"{row['name']}: top-1 agreement {row['top1_agreement']:.4g} is below {min_top1:g}")
    study.summary |= {"thresholds": {"max_kl": max_kl, "min_top1": min_top1}, "failures": failures}
    return publish(study.store, "verify", study.summary, tables, draw)


def _default_arms(study: Study, against: bool) -> list[str]:
    """Those that the folder's study has as its defaults, if it names any. Only the first process has the folder."""
    has_float64 = study.runtime.settings.platform == "cpu"
    begun_with = study.tell(study.store.history().get("default_arms"))
    if against:
        return []
    return begun_with or [name for name in ARMS if name != "float64" or has_float64]


def _choose_arms(given: Arms, reference: Arm, runtime: Runtime) -> list[Arm]:
    """The fast paths use the kernels that users run. The two noise floors differ from the reference in one thing."""
    settings = runtime.settings
    tuned = replace(reference.spec, backend=settings.backend)
    each = {
        f"{name}:each": {f"{name}:{kind}": replace(tuned, rounded=frozenset([(kind, name)])) for kind in TENSOR_CLASSES}
        for name in ROUNDINGS
    }
    specs = {
        "kernels": tuned,
        "approx": replace(tuned, numerics="approx"),
        **{name: replace(tuned, rounded=BACKBONES[name]) for name in ROUNDINGS},
        **{f"approx+{name}": replace(tuned, numerics="approx", rounded=BACKBONES[name]) for name in ROUNDINGS},
        "float64": replace(reference.spec, numerics="float64"),
        "decoding": reference.spec,
        "decoding+int8": replace(tuned, rounded=BACKBONES["int8"]),  # what `generate` runs
        **{name: spec for classes in each.values() for name, spec in classes.items()},
    }
    arms: dict[str, Arm] = {}
    for name, parts in _named(given).items():
        for one in each.get(name, [name]) if parts is None else ():
            if one not in specs:
                known = ", ".join([*specs, *each])
                raise K3Error(f"{one!r:.40} is not an arm of verify. Choose from {known}, or terms such as k=4.")
            arms[one] = Arm(one, specs[one], decoding=one.startswith("decoding"))
        if parts is not None:
            arms[name] = make_arm(name, parts, tuned, runtime)
    if "float64" in arms and settings.platform not in FULL:
        raise K3Error("This GPU has no float64. Run that arm with --device cpu.")
    return list(arms.values())


def _named(given: Arms) -> dict[str, list[Part] | None]:
    """In one text, each name is an arm, and the terms together are one more. A name has no parts."""
    if isinstance(given, Mapping):
        return dict(list(name_arms([], given, {"reference": []}).items())[1:])
    named: dict[str, list[Part] | None] = {}
    for text in [given] if isinstance(given, str) else given:
        items = [item.strip() for item in str(text).split(",")]
        terms = [item for item in items if "=" in item or item.lower().startswith("random")]
        named |= dict.fromkeys(item.lower() for item in items if item not in terms)
        named |= {",".join(terms): list(terms)} if terms else {}
    return named
