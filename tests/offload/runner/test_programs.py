"""Compiled programs do not pile up past the memory plan, or until XLA crashes."""

import jax
import numpy as np
import pytest
from tiny import ids, quiet

from kimi_k3 import Capture, Edit
from kimi_k3.offload.runner import programs

pytestmark = pytest.mark.skipif(not programs.MOST_MAPS.exists(), reason="the limit is Linux's")


@pytest.fixture
def limit(monkeypatch, tmp_path):
    (file := tmp_path / "max_map_count").write_text("1000000\n")
    monkeypatch.setattr(programs, "MOST_MAPS", file)
    monkeypatch.setattr(programs, "SECONDS_BETWEEN_COUNTS", 0)
    monkeypatch.setattr(programs, "_compiled", set())  # earlier tests' idle programs would cause a drop of their own
    return file


@pytest.mark.slow
def test_the_programs_of_old_policies_are_dropped_near_the_limit_and_no_bit_changes(limit):
    model = quiet()
    runs = [model.logits(ids("prompt5"), policy=f"random={seed}").logits for seed in range(5)]
    before = programs.count_maps()
    limit.write_text(f"{before + 10}\n")
    np.testing.assert_array_equal(model.logits(ids("prompt5"), policy="random=0").logits, runs[0])
    assert programs.count_maps() < before


def test_maps_that_are_not_programs_cause_one_drop_and_no_more(limit, monkeypatch):
    maps, dropped_at, kept = {"programs": 0}, [], programs.Programs()
    limit.write_text("1000\n")
    monkeypatch.setattr(programs, "count_maps", lambda: 800 + maps["programs"])
    monkeypatch.setattr(jax, "clear_caches", lambda: dropped_at.append(maps["programs"]) or maps.update(programs=0))
    for maps["programs"] in (10, 20, 140, 160):
        kept.make_room()
    assert dropped_at == [10, 160]


def test_idle_programs_are_dropped_and_those_of_one_pass_are_not(monkeypatch):
    drops, kept = [], programs.Programs()
    monkeypatch.setattr(programs, "_compiled", set())
    monkeypatch.setattr(jax, "clear_caches", lambda: drops.append(1))
    for _ in range(3):
        kept.make_room(range(1000))
    assert not drops
    for number in range(100):
        kept.make_room([f"edit {number}"])
    assert len(drops) == 1 + 99 // (programs.MOST_IDLE + 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["edits", "reductions", "metrics"])
def test_the_programs_of_old_functions_do_not_pile_up(kind, monkeypatch):
    monkeypatch.setattr(programs, "MOST_IDLE", 4, raising=False)
    model, counts = quiet(), []
    jax.clear_caches()
    for n in range(2, 14):
        if kind == "metrics":
            model.gradients([1, 2], metric=lambda logits, n=n: logits[-1, :n].sum(), wrt="final")
        elif kind == "edits":
            model.logits([1, 2], edits=Edit("final", lambda value, at, n=n: n * value))
        else:
            model.logits([1, 2], capture=Capture("final", reduce=lambda value, at, n=n: n * value))
        counts.append(len(jax.devices()[0].client.live_executables()))
    assert max(counts) <= counts[0] + 8


@pytest.mark.slow
def test_a_metric_of_many_operations_drops_nothing_and_follows_its_arrays(monkeypatch):
    drops, model, weights = [], quiet(), np.ones(3, np.float32)
    monkeypatch.setattr(programs, "_compiled", set())
    monkeypatch.setattr(programs, "_drop_all", lambda: drops.append(1))

    def metric(logits):
        return sum((logits[-1, :n] ** n).sum() for n in range(2, 14)) * 0 + logits[-1, :3] @ weights

    first = model.gradients([1, 2], metric=metric, wrt="final").value
    weights *= 2
    assert model.gradients([1, 2], metric=metric, wrt="final").value == 2 * first and not drops
