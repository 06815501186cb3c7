"""What each change to the model costs in quality, and what it saves in bytes."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.arguments import checked
from kimi_k3.errors import K3Error
from kimi_k3.experiments.ablation.forks import add_forks, continue_prompts, decoding_cost
from kimi_k3.experiments.ablation.report import draw
from kimi_k3.experiments.ablation.scan import scan_arms
from kimi_k3.experiments.ablation.schedule import Budget
from kimi_k3.experiments.corpus.documents import corpus_hash
from kimi_k3.experiments.corpus.options import SCORES, SEQ_LEN, Options
from kimi_k3.experiments.corpus.reading import Corpus
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.collector import Collector
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.sweep.estimate import Cost, sweep_cost
from kimi_k3.experiments.sweep.figures import Figures, Row
from kimi_k3.experiments.sweep.quality import arms_table, assess
from kimi_k3.experiments.sweep.results import Result, publish
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.experiments.sweep.study import DISK_RATE, PathLike, Study
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.experiments.sweep.terms import Arms, Named, baseline_named, make_arms, name_arms
from kimi_k3.experiments.sweep.usage import Usage, add_bytes
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.router import Policy, TopK


@checked
def ablate(
    model: ModelName = NANO,
    corpus: Corpus | None = None,
    *,
    out: PathLike | None = None,
    top_k: int | Sequence[int] = (),
    arms: Arms = (),
    policy: Policy | str | None = None,
    scan: str | Sequence[str] = (),
    scan_layers: int = 1,
    budget: str | int | None = None,
    generate: int = 0,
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
    """Compare arms with the model as it is, on one corpus. With none given, k is halved down to 1.

    `arms` holds terms such as `"k=8,numerics=approx"`, or maps names to those, to policies, edits or a `Quantize`, or
    to lists of them. `policy` is the baseline's, and that of the arms that do not route by themselves.
    `machine` takes `memory`, `device` and the other options of `load` for the machine.
    """
    if generate < 0:
        raise K3Error(f"generate must be 0 or more, not {generate}.")
    study, scans = Study("ablate", model, out, progress, machine, plan), [scan] if isinstance(scan, str) else list(scan)
    if budget is not None and not scans:
        raise K3Error("A budget is met from a scan of k. Add one or more, as in --scan k=4 --scan k=8.")
    steps, scanned = scan_arms(study.config, scans, scan_layers, policy)
    first = baseline_named(study.config, policy)
    named = name_arms([], scanned, name_arms(_top_ks(study, top_k, bool(arms or scans)), arms, first))
    study.read(
        corpus,
        Options(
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
        ),
    )
    with study.open():
        chosen = make_arms(named, study.spec(numerics, backbone, None, None), study.runtime)
        base, wanted = chosen[0].spec, None
        if budget is not None:
            if not isinstance(base.policy, TopK) or len(study.documents) < 2:
                raise K3Error("A budget needs a baseline of plain top-k, and two documents or more.")
            wanted = Budget(study.index, steps, base.top_k, parse_size(budget))
        if plan:
            later = partial(_later_costs, study, chosen, generate, wanted, first)
            return study.plan(chosen, _collectors(chosen), disk_rate, later)
        with study.sweep(chosen, _collectors(chosen)):
            study.summary |= {"generate": generate} | ({"scans": steps} if steps else {})
            figures, generations = _assess(study), None
            try:
                if wanted:
                    study.summary["schedule"] = _try_schedule(study, wanted, figures, first, base)
                elif steps and (earlier := study.store.earlier_result("schedule")):
                    study.summary["schedule"] = earlier
                generations = continue_prompts(study, chosen, generate) if generate else None
            except (Exception, KeyboardInterrupt) as error:
                if figures:
                    study.summary["generate"] = 0
                    _conclude(study, None)
                kept = (
                    f"The sweep's results are in {study.store.out}, and are used again with any --generate or --budget."
                )
                if isinstance(error, K3Error):
                    raise K3Error(f"{error} {kept}") from error
                error.add_note(kept)
                raise
            return study.conclude(partial(_conclude, study, generations))


def _top_ks(study: Study, top_k: Any, has_others: bool) -> list[int]:
    """A study that began with the default keeps those arms when others are added."""
    own = study.config.moe.top_k
    halved = [own >> halvings for halvings in range(own.bit_length())]
    begun = study.tell(study.store.of_arms("name"))[: len(halved)] == [f"k={k}" for k in halved]
    return np.ravel(top_k).tolist() or (halved if begun or not has_others else [])


def _collectors(arms: list[Arm]) -> list[Collector]:
    return [Divergence(len(arms)), Usage()]


def _later_costs(study: Study, arms: list[Arm], generate: int, budget: Budget | None, first: Named) -> dict[str, Cost]:
    """The schedule is not known yet. Random routing at the budget's k costs as much, and shares no layer either."""
    costs = {}
    measured = study.tell(study.store.earlier_result("schedule")) or {}
    if budget and measured.get("budget_bytes") != budget.nbytes:
        named = name_arms([], [*budget.uniform, f"{budget.uniform[-1]},random"], first)
        tried = make_arms(named, arms[0].spec, study.runtime)
        held_out = Sweep(study.runtime, study.documents[1::2], tried, _collectors(tried))
        pending = np.ones((len(tried), len(held_out.documents)), bool)
        costs["budget"] = sweep_cost(held_out, held_out.waves.cover(pending))
    if generate and (cost := decoding_cost(study, arms, generate)):
        costs["generate"] = cost
    return costs


def _assess(study: Study) -> Figures | None:
    """Only the first process has the results."""

    def assess_arms() -> Figures:
        add_bytes(study, study.summary["arms"])
        return assess(study, study.summary["arms"])

    return study.runtime.settings.hosts.on_first(assess_arms)


def _try_schedule(study: Study, budget: Budget, figures: Figures | None, first: Named, base: RunSpec) -> Row:
    """Propose a schedule, and measure it on the held-out documents as a study of its own, in a subfolder."""
    schedule, held = study.tell(figures and budget.propose(figures))
    documents = [study.documents[number] for number in held]
    folder = f"held-out-{hashlib.sha256(repr([schedule['terms'], schedule['uniform']]).encode()).hexdigest()[:8]}"
    # Other units, as from another --group_by, hold out other documents.
    if study.tell(Store(study.store.out / folder).setting("corpus")) not in (None, digest := corpus_hash(documents)):
        folder += f"-{digest[:8]}"
    other = study.beside(study.store.out / folder, documents)
    arms = make_arms(name_arms([], schedule["uniform"], first | {"schedule": [schedule["terms"]]}), base, study.runtime)
    study.runtime.terminal.say(f"Measuring the schedule {schedule['terms']} on {len(held)} held-out documents")
    with other.sweep(arms, _collectors(arms)):
        if measured := _assess(other):
            _conclude(other, None)
            schedule["comparisons"] = [
                row for name in schedule["uniform"] for row in measured.compare("schedule", name)
            ]
        return schedule | {"folder": folder, "arms": other.summary["arms"]}


def _conclude(study: Study, generations: pa.Table | None) -> Result:
    tables = {"arms": arms_table(study.summary["arms"]), "documents": study.documents_table()}
    if generations is not None:
        tables["generations"] = generations
        add_forks(study.summary["arms"], generations)
    return publish(study.store, "ablate", study.summary, tables, draw)
