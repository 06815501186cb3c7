import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from kimi_k3.experiments.sweep.figures import Figures
from kimi_k3.offload.disk.tables import write_table


def test_an_arm_that_doubles_perplexity_everywhere_has_a_ratio_well_above_one(tmp_path):
    base = np.array([0.5, 1, 1.5, 2, 2, 2.5, 3, 4, 5, 7.0])
    added = np.log(2) + np.linspace(-0.4, 0.4, 10)
    same = {"document": np.arange(10), "kl": np.zeros(10), "top1": np.zeros(10), "logit_error": np.zeros(10)}
    arms = [pa.table({"arm": [name] * 10, "nll": loss, **same}) for name, loss in (("a", base), ("b", base + added))]
    write_table(tmp_path / "positions.parquet", arms, arms[0].schema, {})
    figures = Figures(tmp_path, pa.table({"source": list("0123456789"), "domain": ["default"] * 10}))
    figures.describe(arm := {"name": "b"})
    paired = np.exp(stats.ttest_rel(base + added, base).confidence_interval())
    assert (arm["perplexity_ratio"], *arm["perplexity_ratio_interval"]) == pytest.approx((2, *paired))
    assert figures.compare("a", "b")[0]["perplexity_ratio_interval"] == pytest.approx(1 / paired[::-1])
