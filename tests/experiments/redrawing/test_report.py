import base64
import csv
import io
import re
import shutil

import numpy as np
import pytest
from command import kimi
from studies import positions
from tiny import K3, ids

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate, attribute, capture, routing, verify, write_report
from kimi_k3.experiments.report import drawing
from kimi_k3.experiments.report.cells import Bounded, as_csv, as_latex
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.report.plots import plot_by_name

ROWS = [{"ids": ids("prompt150")[start:][:37], "domain": "ab"[start % 2]} for start in range(0, 90, 15)]


def test_users_text_stays_text_in_csv_and_latex():
    columns = {"Arm": ["=1+1", "[a]_b \\input{x} 5%&"], "KL": [Bounded(-0.123456, [-1.0, 2.0]), Bounded(None, None)]}
    assert list(csv.reader(io.StringIO(as_csv(columns)))) == [
        ["Arm", "KL", "KL low", "KL high"],
        ["'=1+1", "-0.123456", "-1.0", "2.0"],
        [columns["Arm"][1], "", "", ""],
    ]
    latex = as_latex("$x", columns)
    assert r"{[}a{]}\_b \textbackslash{}input\{x\} 5\%\& & n/a \\" in latex and r"\caption{\$x}" in latex


def test_names_are_not_clipped_and_a_character_without_a_font_is_left_to_the_browser(monkeypatch):
    monkeypatch.setattr(drawing, "_drawable", lambda: frozenset(range(128)))
    names, report = [f"{n}:" + "quantize=experts:int3g32," * (n % 5) + "你" for n in range(40)], Report("", "")
    plot_by_name(report, "arms", "", names, {"a": [(n, None) for n in range(40)]})
    figure = report.drawn["arms"]
    boxes = [text.get_window_extent() for text in figure.axes[0].get_yticklabels()]
    assert min(box.x0 for box in boxes) >= 0 and not any(box.count_overlaps(boxes) > 1 for box in boxes)
    assert "0:&#x4f60;" in base64.b64decode(re.search(r'svg\+xml;base64,(.*?)"', report.body[-1])[1]).decode()


@pytest.mark.slow
def test_ablations_of_the_same_documents_are_merged_and_any_two_arms_are_paired(tmp_path):
    model = shutil.copytree(K3, tmp_path / "model")
    one, two, other = (
        ablate(model, rows, out=tmp_path / name, top_k=k, progress=False)
        for name, rows, k in (("one", ROWS, [3]), ("two", ROWS, [2, 3]), ("other", ROWS[:2], [1]))
    )
    assert re.search(r"\[\S+, \S+\]", str(one))  # the terminal shows intervals
    shutil.rmtree(model)
    merged = write_report([one.out, two.out], out=tmp_path / "merged", compare=[("k=2", "k=3")])
    assert merged.tables["comparisons"] == two.compare("k=2", "k=3")
    overall, in_a, _ = merged.summary["comparisons"]
    gaps = np.subtract(positions(two, "k=2")["kl"], positions(one, "k=3")["kl"]).reshape(6, 37).mean(axis=1)
    reach = 2.5706 * gaps.std(ddof=1) / np.sqrt(6)  # Student's t with 5 degrees of freedom
    assert overall["kl_mean_difference_interval"] == pytest.approx([gaps.mean() - reach, gaps.mean() + reach], abs=1e-5)
    assert in_a["kl_mean_difference"] == pytest.approx(gaps[::2].mean())
    with (merged.out / "arms.csv").open() as file:
        assert [row["Arm"] for row in csv.DictReader(file)] == ["k=4", "k=3", "k=2"]
    assert (merged.out / "quality.pdf").read_bytes().startswith(b"%PDF") and b"<text" in (
        merged.out / "arms.svg"
    ).read_bytes()

    apart = write_report([one.out, other.out], out=tmp_path / "apart")
    assert {"one-arms.tex", "other-arms.tex", "together-quality.pdf"} <= set(apart.summary["files"])
    with pytest.raises(K3Error, match="No study has both 'k=1' and 'k=3'"):
        write_report([one.out, other.out], out=tmp_path / "apart", compare=[("k=1", "k=3")])
    assert "holds a study" in kimi("report", one.out, "--out", two.out).err
    assert "no finished study" in kimi("report", tmp_path, "--out", tmp_path / "apart").err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "options"),
    [
        (verify, {"corpus": ROWS, "arms": ["kernels"]}),
        (routing, {"corpus": ROWS}),
        (capture, {"corpus": ROWS, "sites": "mlp_out@1"}),
        (attribute, {"prompt": [1, 2, 3], "against": [1, 5, 3], "target": 4, "checks": 1}),
    ],
    ids=lambda own: getattr(own, "__name__", ""),
)
def test_every_study_has_a_plan_and_is_redrawn_as_it_was(tmp_path, study, options):
    assert study(K3, plan=True, progress=False, **options).summary["plan"]["waves"] == 1
    done = study(K3, out=tmp_path / "study", progress=False, **options)
    again = write_report(done.out, out=tmp_path / "again")
    assert str(again).endswith(str(done))
    assert {p.name: p.read_bytes() for p in again.out.glob("*.png")} == {
        p.name: p.read_bytes() for p in done.out.glob("*.png")
    }
