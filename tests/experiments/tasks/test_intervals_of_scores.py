"""Intervals of task scores, against published values and by their coverage."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import binomtest, multinomial

from kimi_k3.experiments.tasks.report import paired


def compared(values, others):
    rows = [
        {"arm": arm, "task": "t", "metric": "m", "value": float(value), "weight": 1.0}
        for arm, scores in {"a": values, "b": others}.items()
        for value in scores
    ]
    return paired(pa.Table.from_pylist(rows), "a", "b")[0]


def outcomes(won, lost, neither):
    return compared([1] * won + [0] * (lost + neither), [0] * won + [1] * lost + [0] * neither)


@pytest.mark.parametrize(("right", "count"), [(0, 8), (8, 8), (3, 8), (1, 1), (1, 500)])
def test_a_share_has_wilsons_interval(right, count):
    wanted = binomtest(right, count).proportion_ci(method="wilson")
    assert outcomes(right, 0, count - right)["value_interval"] == pytest.approx(wanted, abs=1e-12)


def test_a_paired_difference_of_shares_has_tangos_interval():
    assert outcomes(0, 0, 8)["difference_interval"] == pytest.approx([-0.3244, 0.3244], abs=1e-4)  # z² / (8 + z²)
    assert outcomes(8, 0, 0)["difference_interval"] == pytest.approx([1 - 2 * 0.32441, 1], abs=1e-4)
    assert outcomes(0, 8, 0)["difference_interval"] == pytest.approx([-1, 2 * 0.32441 - 1], abs=1e-4)


def test_it_covers_a_rare_difference():
    count, shares = 20, [0.08, 0.01, 0.91]
    covered = 0
    for won, lost in np.ndindex(9, 4):
        low, high = outcomes(won, lost, neither := count - won - lost)["difference_interval"]
        covered += multinomial.pmf([won, lost, neither], count, shares) * (low <= 0.07 <= high)
    assert covered >= 0.95


def test_other_scores_have_students_interval_and_none_if_they_all_agree():
    row = compared([0.1, 0.2, 0.6], [0.1, 0.2, 0.6])
    reach = 4.302653 * np.std([0.1, 0.2, 0.6], ddof=1) / np.sqrt(3)
    assert row["value_interval"] == pytest.approx([0.3 - reach, 0.3 + reach])
    assert (row["difference"], row["difference_interval"]) == (0, None)
    assert compared([0.1] * 3, [0] * 3)["value_interval"] is None
