"""A failure after the sweep keeps what came before it."""

import json

import pytest
from studies import corpus
from tiny import K3, ids

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate
from kimi_k3.experiments.ablation import forks, study
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.sweep import Sweep


@pytest.mark.slow
def test_a_failure_in_generation_or_in_the_report(tmp_path, monkeypatch):
    def run(generate):
        return ablate(K3, corpus(tmp_path, [ids()]), out=tmp_path / "out", top_k=2, generate=generate, progress=False)

    monkeypatch.setattr(study, "draw", lambda *_: Report("", ""))
    with pytest.raises(K3Error, match=r"positions are needed.*The sweep's results are in"):
        run(10**9)
    first = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert first["generate"] == 0 < first["arms"][1]["kl_mean"]

    monkeypatch.setattr(Sweep, "run_wave", None)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(study, "draw", lambda *_: 1 / 0)
        run(3)
    assert (tmp_path / "out" / "generations.parquet").exists()

    monkeypatch.setattr(forks, "_decode", None)
    last = run(3)
    assert [len(ids) for ids in last.tables["generations"]["token_ids"]] == [3, 3]
    assert last.summary["arms"][1]["kl_mean"] == first["arms"][1]["kl_mean"] and last.summary["generation_disk_bytes"]
