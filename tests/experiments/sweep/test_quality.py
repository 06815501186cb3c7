import numpy as np
import pyarrow as pa
import pytest

from kimi_k3.experiments.sweep.quality import _figures


def figures(nll, base_nll):
    """Each document has one position."""

    def table(values):
        zeros = np.zeros(len(values))
        return pa.table(
            {"document": range(len(values)), "nll": values, "kl": zeros, "top1": zeros, "logit_error": zeros}
        )

    return _figures(table(nll), table(base_nll), np.ones(len(nll), bool))


def test_two_documents_bound_the_difference_of_perplexities():
    found = figures(np.log([4.0, 25.0]), np.log([3.0, 12.0]))
    assert found["perplexity_difference"] == pytest.approx(10 - 6)
    assert found["perplexity_difference_interval"] == pytest.approx([4 - 3, 25 - 12])


def test_the_interval_of_the_difference_is_paired_and_holds_95_percent():
    """Against the delta method. Unpaired, it would be some 30 times as wide."""
    rng = np.random.default_rng(1)
    base_nll = rng.normal(2, 0.5, 400)
    nll = base_nll + rng.normal(0.01, 0.02, 400)
    ours, theirs = np.exp(nll.mean()), np.exp(base_nll.mean())
    error = np.std(ours * nll - theirs * base_nll) / np.sqrt(400)
    low, high = figures(nll, base_nll)["perplexity_difference_interval"]
    assert (high - low) / 2 == pytest.approx(1.96 * error, rel=0.07)
    assert (high + low) / 2 == pytest.approx(ours - theirs, abs=0.2 * error)
