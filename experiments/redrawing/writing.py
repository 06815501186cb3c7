"""One page for several studies, with each figure as PDF, SVG and PNG, and each table as CSV and LaTeX."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from kimi_k3.arguments import checked, user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.ablation import report as ablation
from kimi_k3.experiments.activations import study as activations
from kimi_k3.experiments.attribution import report as attribution
from kimi_k3.experiments.redrawing.finished import Finished, open_finished
from kimi_k3.experiments.redrawing.replacing import PAGE, write_files
from kimi_k3.experiments.report.cells import as_csv, as_latex, visible
from kimi_k3.experiments.report.drawing import label, legend_below, legend_rows, log_scale, render
from kimi_k3.experiments.report.page import Report, page
from kimi_k3.experiments.routes import report as routes
from kimi_k3.experiments.sweep.quality import report_comparisons
from kimi_k3.experiments.sweep.results import Draw, Result
from kimi_k3.experiments.sweep.study import PathLike
from kimi_k3.experiments.tasks import report as tasks
from kimi_k3.experiments.training import report as training
from kimi_k3.experiments.verification import report as verification

DRAW: dict[str, Draw] = {"ablate": ablation.draw, "verify": verification.draw, "routing": routes.draw}
DRAW |= {"capture": activations.draw, "attribute": attribution.draw, "eval": tasks.draw, "train": training.draw}


@checked
def write_report(
    studies: PathLike | Sequence[PathLike], *, out: PathLike, compare: Sequence[Sequence[str]] = ()
) -> Result:
    """Draw finished studies without the model. `compare` lists pairs of arms, as in `[("k=4", "k=8")]`."""
    folders = list(dict.fromkeys(map(user_path, [studies] if isinstance(studies, str | os.PathLike) else studies)))
    if not folders or not all(not isinstance(pair, str) and len(pair) == 2 for pair in compare):
        raise K3Error("Give one study's folder or more, and `compare` as a list of pairs of arms.")
    if ((folder := user_path(out)) / "settings.json").exists():
        raise K3Error(f"{folder} holds a study. Choose another --out for the report.")
    found: list[Finished] = []
    for own, name in zip(folders, _names(folders), strict=True):
        study = open_finished(own, name, DRAW)
        found += [] if any(earlier.absorb(study) for earlier in found) else [study]
    reports, pairs = {study.name: _draw(study) for study in found}, []
    for arm, other in compare:
        having = [s for s in found if {arm, other} <= {own["name"] for own in s.summary.get("arms", [])}]
        if not having and {arm, other} <= {row["name"] for s in found for row in s.summary.get("arms", [])}:
            raise K3Error(
                f"No study has both {arm!r:.60} and {other!r:.60}. Ablations are paired only if they have the same "
                "model, documents, --group_by and baseline."
            )
        for study in having or found[:1]:
            pairs += _compare(study, reports[study.name], arm, other)
    sections = [(reports[study.name], study.summary) for study in found]
    if (ablations := [study for study in found if study.summary["study"] == "ablate"])[1:]:
        sections.insert(0, (reports.setdefault("together", _together(ablations)), {}))
    files = {
        f"{name}-" * bool(found[1:]) + file: contents
        for name, report in reports.items()
        for file, contents in _files(report)
    }
    files[PAGE] = page(sections).encode(errors="replace")
    write_files(folder, files)
    text = "\n\n".join(f"{visible(report.title)}\n{report.text()}" for report, summary in sections if summary)
    summary = {"study": "report", "studies": list(map(str, folders)), "files": sorted(files), "comparisons": pairs}
    return Result(folder, summary, {"comparisons": pa.Table.from_pylist(pairs)} if pairs else {}, text)


def _names(folders: list[Path]) -> list[str]:
    """They are part of files' names."""
    names = [re.sub(r"[^\w.=-]", "_", folder.resolve().name)[:40] for folder in folders]
    return [f"{name}-{n}" if names.count(name) > 1 or name == "together" else name for n, name in enumerate(names, 1)]


def _draw(study: Finished) -> Report:
    try:
        report = DRAW[study.summary["study"]](study.summary, study.tables)
    except KeyError as error:
        raise K3Error(f"The study {study.name} lacks {error}. Run its command again.") from error
    report.title += f" ({study.name})"
    if note := study.summary.get("note"):
        report.paragraph(note)
    return report


def _compare(study: Finished, report: Report, arm: str, other: str) -> list[dict[str, object]]:
    report.heading(f"{arm} against {other}")
    if study.summary["study"] == "eval":
        return tasks.report_comparison(report, study.tables["documents"], arm, other)
    if not study.figures:
        raise K3Error(f"No study has both {arm!r:.60} and {other!r:.60} on the same documents.")
    rows = study.figures.compare(arm, other)
    report_comparisons(report, rows if rows[2:] else rows[:1])
    return rows


def _together(studies: list[Finished]) -> Report:
    report = Report(
        "The ablations together", "They differ in their model, documents, groups or baseline, so they are not paired."
    )
    unit, scale = ablation.size_unit(studies[0].summary["arms"])
    panels = {"perplexity": "perplexity", "kl_mean": "mean KL from its own baseline, nats"}
    caption = "A line joins a study's top-k arms, and diamonds are its others, which its own figures below name."
    with report.figure("quality", caption, panels=2, height=3.2 + 0.2 * legend_rows(len(studies))) as row:
        for axes, (key, title) in zip(row, panels.items(), strict=True):
            for number, study in enumerate(studies):
                arms = sorted(study.summary["arms"], key=lambda arm: arm["expert_bytes_per_token"])
                for is_top_k, style, name in (False, "D", None), (True, "o-", label(study.name)):
                    own = [arm for arm in arms if ablation.is_top_k_arm(arm) == is_top_k]
                    sizes = [arm["expert_bytes_per_token"] / scale for arm in own]
                    axes.plot(sizes, [arm[key] for arm in own], style, color=f"C{number % 10}", label=name)
            axes.set(xlabel=f"expert {unit} a token", ylabel=title)
        log_scale(row[0], "y")
        legend_below(row[0])
    return report


def _files(report: Report) -> Iterator[tuple[str, bytes]]:
    for name, figure in report.drawn.items():
        yield f"{name}.png", report.figures[name]
        yield from ((f"{name}.{kind}", render(figure, kind)) for kind in ("pdf", "svg"))
    for name, (caption, columns) in report.tables.items():
        yield f"{name}.csv", as_csv(columns).encode(errors="replace")
        yield f"{name}.tex", as_latex(caption, columns).encode(errors="replace")
