"""How much of a loss a LoRA wins back."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import pyarrow as pa

from kimi_k3.arguments import checked
from kimi_k3.errors import ComputedWrongly, K3Error
from kimi_k3.experiments.corpus.documents import corpus_hash
from kimi_k3.experiments.corpus.options import SCORES, SEQ_LEN, Options
from kimi_k3.experiments.corpus.reading import Corpus
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.sweep.quality import arms_table, assess
from kimi_k3.experiments.sweep.results import Result, publish
from kimi_k3.experiments.sweep.study import DISK_RATE, PathLike, Study, parse_disk_rate
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.experiments.sweep.terms import baseline_named, make_arms, name_arms
from kimi_k3.experiments.training.batches import Batches, split
from kimi_k3.experiments.training.lora import Lora, Params, joined
from kimi_k3.experiments.training.options import (
    BETAS,
    CLIP,
    HELD_OUT,
    LEARNING_RATE,
    RANK,
    SCHEDULES,
    WARMUP,
    Hyperparameters,
)
from kimi_k3.experiments.training.report import draw
from kimi_k3.offload.checkpoint.adapters import IN_A_STUDY, write_adapter
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.router import Policy
from kimi_k3.weight_edits import LowRank

TRAINED = "trained"


@checked
def train(
    model: ModelName = NANO,
    corpus: Corpus | None = None,
    *,
    lora: str | Sequence[str] = (),
    out: PathLike | None = None,
    rank: int = RANK,
    alpha: float | None = None,
    arm: Any = None,
    distill: bool = False,
    steps: int | None = None,
    epochs: float | None = None,
    batch_tokens: int | None = None,
    learning_rate: float = LEARNING_RATE,
    schedule: str = SCHEDULES[0],
    warmup: float = WARMUP,
    beta1: float = BETAS[0],
    beta2: float = BETAS[1],
    weight_decay: float = 0.0,
    clip: float = CLIP,
    seed: int = 0,
    held_out: float = HELD_OUT,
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
    numerics: str = "exact",
    backbone: str = "original",
    plan: bool = False,
    disk_rate: str | int = DISK_RATE,
    progress: bool = True,
    **machine: Any,
) -> Result:
    """Train a LoRA on the matrices that match `lora`, with AdamW, and write it to `out/adapter` in PEFT's layout.

    `arm` is what the model runs under meanwhile, as one arm of `ablate`: terms, a policy, edits, or a list of those.
    The objective is the corpus's loss, or with `distill` the KL from the model without the arm.
    """
    given = dict(locals())
    given |= {"lora": (lora,) if isinstance(lora, str) else tuple(lora), "alpha": rank if alpha is None else alpha}
    options = Hyperparameters(**{name: given[name] for name in Hyperparameters.__dataclass_fields__})
    if distill and arm is None:
        raise K3Error("--distill brings an arm back to the released model. Give one, as in --arm k=4.")
    if machine.get("coordinator"):
        raise K3Error("train runs in one process. Leave out --coordinator.")
    study = Study("train", model, out, progress, machine, plan)
    adapter = Lora(study.config, options.lora, options.rank, options.alpha)
    named = baseline_named(study.config, policy)
    if arm is not None:
        named = name_arms([], {arm if isinstance(arm, str) else "untrained": arm}, named)
    study.read(corpus, Options(**{name: given[name] for name in Options.__dataclass_fields__}))
    training, held = split(study.documents, options.held_out)
    batches, measuring = Batches(training, options), study.beside(study.store.out / "held-out", held)

    from kimi_k3.experiments.training.loop import Loop  # optax is slow to import
    from kimi_k3.experiments.training.planning import plan_training
    from kimi_k3.experiments.training.trainer import Trainer

    with study.open():
        runtime = measuring.runtime = study.runtime
        arms = make_arms(named, study.spec(numerics, backbone, None, None), runtime)
        if distill and arms[0].spec == arms[-1].spec:
            raise K3Error("The arm is the model itself, so there is nothing to distil.")
        trainer = Trainer(
            runtime, arms[-1].for_decoding, arms[0].spec if distill else None, adapter, options, batches.steps
        )
        settings: dict[str, Any] = asdict(options) | {"held_out_sha256": corpus_hash(held)}
        settings["held_out_share"] = settings.pop("held_out")
        if plan:
            study.require_same(arms, **settings)
            return plan_training(study, trainer, batches, arms, distill, measuring, parse_disk_rate(disk_rate))
        Sweep(runtime, held, arms, [Divergence(len(arms))])  # which refuses now what it would refuse at the end

        def write(params: Params) -> str:
            folder = study.store.out / IN_A_STUDY
            factors, scaled_by = adapter.factors(params), options.alpha
            if runtime.adapter:
                factors, scaled_by = joined([*runtime.adapter, *adapter.edits(params)])
            write_adapter(folder, study.checkpoint, os.fspath(model), factors, scaled_by)
            return str(folder)

        with study.claim(arms, **settings):
            loop = Loop(runtime, trainer, batches, study.store.saves)
            state = loop.run(write)
            study.summary |= {"adapter": write(state.params), "matrices": adapter.matrices, "parameters": adapter.size}
            try:
                study.summary["held_out"] = _measure(measuring, arms, adapter.edits(state.params))
            except ComputedWrongly as error:
                raise loop.stopped(error, state, write) from error
            tables = {"steps": pa.Table.from_pylist(loop.rows), "arms": arms_table(study.summary["held_out"]["arms"])}
            tables["documents"] = study.documents_table().append_column(
                "held_out", [list(map(set(held).__contains__, study.documents))]
            )
            return publish(study.store, "train", study.summary, tables, draw)


def _measure(study: Study, arms: list[Arm], edits: list[LowRank]) -> dict[str, Any]:
    """A sweep of the held-out documents, in a folder of its own."""
    spec = arms[-1].spec.with_edits(study.config, edits, study.runtime.settings.chunk_rows)
    with study.sweep([*arms, replace(arms[-1], name=TRAINED, spec=spec)], [Divergence(len(arms) + 1)]):
        comparisons = assess(study, study.summary["arms"]).compare(TRAINED, arms[-1].name)
    return {"documents": len(study.documents), "arms": study.summary["arms"], "comparisons": comparisons}
