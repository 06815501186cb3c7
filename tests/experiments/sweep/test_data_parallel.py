"""Sweeps whose documents and experts are divided between devices and processes."""

import json
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest
from cluster import ended, started, together
from hypothesis import given
from hypothesis import strategies as st
from studies import corpus
from tiny import K3, close, ids

from kimi_k3.experiments import ablate, routing, verify
from kimi_k3.experiments.sweep.waves import find_homes

DOCUMENTS = [ids("prompt150"), ids(), ids("prompt5"), ids("prompt150")[::-1], ids()[::-1]]


def assert_alike(first, second, table, tolerance=1e-3):
    ours, theirs = (pq.read_table(out / f"{table}.parquet").to_pydict() for out in (first, second))
    for name, values in theirs.items():
        if name in ("nll", "kl", "logit_error", "weights", "margin", "saliency"):
            np.testing.assert_allclose(np.array(ours[name], float), np.array(values, float), atol=tolerance, rtol=1e-4)
        else:
            assert ours[name] == values, name


@given(st.lists(st.integers(1, 5), min_size=1, max_size=30), st.integers(1, 4))
def test_a_wave_is_even(sizes, ranks):
    loads = np.bincount(find_homes(sizes, ranks), sizes, ranks)
    assert loads.max() <= loads.min() + max(sizes)


@pytest.mark.slow
def test_a_trace_from_several_devices(tmp_path):
    path = corpus(tmp_path, DOCUMENTS)
    one, three = (routing(K3, path, out=tmp_path / str(n), devices=n, progress=False) for n in (1, 3))
    assert_alike(three.out, one.out, "trace")


@pytest.mark.slow
def test_more_processes_than_documents_and_every_kind_of_arm(tmp_path):
    path, arms = corpus(tmp_path, [ids("prompt5")]), "float64,decoding,int8"
    runs = together(
        [["verify", "--model", K3, "--corpus", path, "--arms", arms, "--out", tmp_path / "2", "--json"]] * 2
    )
    assert [run.status for run in runs] == [0, 0], runs[0].err
    assert json.loads(runs[0].out) == json.loads(runs[1].out)
    assert_alike(tmp_path / "2", verify(K3, path, arms=arms, out=tmp_path / "1", progress=False).out, "positions")


DYING = """
import os, sys
from kimi_k3.experiments.sweep import resuming

resuming.SAVE_SECONDS, end = 0, resuming.ResumableRun._after_layer
def dying(self, documents, layer, *rest):
    if layer == 3 and "--process_id=%d" in sys.argv:
        os.kill(os.getpid(), 9)
    end(self, documents, layer, *rest)
resuming.ResumableRun._after_layer = dying
"""


@pytest.mark.slow
@pytest.mark.parametrize(("count", "victim"), [(2, 0), (4, 2)])
def test_a_killed_process_ends_the_others_and_the_sweep_resumes(tmp_path, count, victim):
    path, out = corpus(tmp_path, DOCUMENTS), tmp_path / "out"
    commands = [["ablate", "--model", K3, "--corpus", path, "--top_k", 2, "--out", out, "--json"]] * count
    with started(commands, DYING % victim) as processes:
        assert ended(processes.pop(victim)).status == -signal.SIGKILL
        for run in (ended(process, seconds=60) for process in processes):
            if victim or run.status != -signal.SIGABRT:
                assert (run.status, "Another process has ended" in run.err) == (2, True), run.err
            else:  # JAX noticed first that the coordinator has gone
                assert "JAX distributed service detected fatal errors" in run.err
    runs = together(commands)
    assert all("Resuming after 0 of 5 documents, at layer 3" in run.err for run in runs), runs[0].err
    alone, summary = ablate(K3, path, top_k=2, out=tmp_path / "alone", progress=False), json.loads(runs[0].out)
    assert_alike(out, alone.out, "positions")
    [whole] = alone.summary["expert_bytes_by_process"]
    assert sum(summary["expert_bytes_by_process"]) == whole
    close(np.array(summary["expert_bytes_by_process"]) * count / whole, 1, 0.2)
