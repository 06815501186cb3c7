"""Which experts, heads, layers and input tokens an answer, or the loss on a corpus, depends on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kimi_k3.arguments import checked
from kimi_k3.edits import Edit
from kimi_k3.errors import K3Error
from kimi_k3.experiments.attribution.checks import GROUPS, Values, arm_for, effects
from kimi_k3.experiments.attribution.estimates import Estimator
from kimi_k3.experiments.attribution.findings import Findings
from kimi_k3.experiments.attribution.objective import answer_terms, loss_terms
from kimi_k3.experiments.attribution.report import draw
from kimi_k3.experiments.corpus.documents import Document, corpus_hash
from kimi_k3.experiments.corpus.options import SCORES, SEQ_LEN, Options
from kimi_k3.experiments.corpus.reading import Corpus
from kimi_k3.experiments.report.cells import counted
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.estimate import duration, sweep_cost
from kimi_k3.experiments.sweep.results import Result, publish
from kimi_k3.experiments.sweep.study import DISK_RATE, PathLike, Study
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.experiments.sweep.waves import SweepWave
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.disk.sizes import format_size, parse_size
from kimi_k3.offload.generation.prompts import make_prompt, require_tokenizer
from kimi_k3.router import Policy

CHECKS, MAX_CHECKS = 4, 64
GRADIENT_PASSES = 2.3  # the arithmetic of a pass up and a pass down, in forward passes


@checked
def attribute(
    model: ModelName = NANO,
    corpus: Corpus | None = None,
    *,
    out: PathLike | None = None,
    prompt: str | Sequence[int] | None = None,
    target: str | int | None = None,
    versus: str | int | None = None,
    against: str | Sequence[int] | None = None,
    checks: int = CHECKS,
    top_k: int | None = None,
    policy: Policy | str | None = None,
    seq_len: int = SEQ_LEN,
    max_tokens: int | None = None,
    numerics: str = "exact",
    backbone: str = "original",
    column: str | None = None,
    prompt_column: str | None = None,
    ignore: str | Sequence[str] = (),
    join: bool = False,
    stride: int | None = None,
    context: int = 0,
    score: str = SCORES[0],
    plan: bool = False,
    disk_rate: str | int = DISK_RATE,
    progress: bool = True,
    **machine: Any,
) -> Result:
    """Estimate by gradient times value what zeroing each part would do, and zero the `checks` largest of each kind.

    With a `prompt`, the objective is the log-probability of `target` after it, or its logit less that of `versus`.
    `against` is a second prompt to patch from. Without a prompt, it is the mean loss on the corpus.
    """
    if not 0 <= checks <= MAX_CHECKS:
        raise K3Error(f"checks must be from 0 to {MAX_CHECKS}, not {checks}.")
    if prompt is None and any(given is not None for given in (target, versus, against)):
        raise K3Error(
            "A target and a second prompt belong to a --prompt. Give one, or leave them out for a corpus's loss."
        )
    if prompt is not None and target is None:
        raise K3Error("A prompt needs a --target: the next token, whose probability is to be explained.")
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
    )
    if prompt is not None and (corpus is not None or max_tokens is not None or options.reshapes_rows):
        raise K3Error("A prompt takes no --corpus, --max_tokens, --prompt_column, --join, --stride or --context.")
    study, other, is_corpus = Study("attribute", model, out, progress, machine, plan), None, prompt is None
    question: dict[str, Any] = {"target": _token(study.checkpoint, target), "versus": _token(study.checkpoint, versus)}
    if target is not None and question["target"] == question["versus"]:
        raise K3Error("The target and --versus are the same token, so their difference is always 0.")
    if prompt is None:
        study.read(corpus, options)
        terms = loss_terms(study.documents)
    else:
        study.documents = [own := Document(make_prompt(study.checkpoint, prompt).ids, "prompt", "prompt")]
        terms = [answer_terms(own, **question)]
        other = None if against is None else Document(make_prompt(study.checkpoint, against).ids, "prompt", "against")
        if other and len(other.ids) != len(own.ids):
            raise K3Error(
                f"Patching goes by position, so both prompts need as many tokens; they have {len(own.ids)} and "
                f"{len(other.ids)}. `kimi-k3 tokenize` shows them."
            )
    with study.open():
        base = Arm("baseline", spec := study.spec(numerics, backbone, top_k, policy))
        values = Values(terms, last_only=not is_corpus)
        estimator = Estimator(study, spec, terms, other, by_token=is_corpus)
        if plan:
            return _plan(study, base, estimator.waves, values, checks * (len(GROUPS) - (not other)), disk_rate)
        Sweep(study.runtime, study.documents, [base, base], [values])  # which refuses now what would not fit later
        with study.claim([base], **question, against=other and corpus_hash([other]), checks=checks):
            found = estimator.run(patches=checks)
            claims = [claim for kinds in GROUPS.values() for claim in found.largest(checks, *kinds)]
            if claims:
                arms = [base, *(arm_for(study, spec, found, claim, is_corpus) for claim in claims)]
                study.run(Sweep(study.runtime, study.documents, arms, [values]))
            for key in ("disk_bytes", "seconds"):
                study.summary[key] = study.summary.get(key, 0) + getattr(found, key)

            def write() -> Result:
                measured = dict(zip(claims, effects(study, 1 + len(claims)), strict=True))
                findings = Findings(study, found, measured, other)
                return publish(
                    study.store,
                    "attribute",
                    study.summary | findings.summary(),
                    findings.tables,
                    draw,
                )

            return study.conclude(write)


def _plan(study: Study, base: Arm, waves: list[range], values: Values, claims: int, disk_rate: str | int) -> Result:
    """The claims are not known yet. They are taken to lie evenly through the layers."""
    config, rows = study.config, study.runtime.settings.chunk_rows
    layers = (number * config.layers // claims for number in range(claims))
    arms = [
        Arm(str(n), base.spec.with_edits(config, Edit.zero(f"mlp_out@{own}", index=n % 2), rows))
        for n, own in enumerate(layers)
    ]
    planned = study.plan([base, *arms], [values], disk_rate)
    up = sweep_cost(
        Sweep(study.runtime, study.documents, [base], [values]), (SweepWave(wave, (0,), []) for wave in waves)
    )
    both = up.times(reads=2, arithmetic=GRADIENT_PASSES)
    seconds = both.seconds(parse_size(disk_rate))
    planned.summary["plan"]["gradients"] = {"waves": both.waves, "disk_bytes": both.disk_bytes, "seconds": seconds}
    first = f"First the gradients, in {counted(both.waves, 'wave')}: at most {format_size(both.disk_bytes)} to read"
    return replace(planned, text=f"{first}, roughly {duration(seconds)}. Then the checks:\n{planned.text}")


def _token(model: Checkpoint, given: str | int | None) -> int | None:
    if given is None:
        return None
    ids = require_tokenizer(model).encode(given) if isinstance(given, str) else [given]
    if len(ids) != 1:
        pieces = ", ".join(f"{require_tokenizer(model).decode([token])!r} ({token})" for token in ids[:8])
        raise K3Error(f"A target is one token, and {given!r:.40} is {len(ids)}: {pieces}. Give the first, or an id.")
    return int(make_prompt(model, ids).ids[0])
