"""The coverage of the intervals, by simulation."""

import numpy as np
import pytest
from tiny import DATA

from kimi_k3.experiments.sweep.figures import MEASURES
from kimi_k3.experiments.sweep.intervals import estimate, find_units

TRIALS = 400
PARAGRAPHS = np.load(DATA / "paragraph-losses.npy").astype(float)  # [files, paragraphs, the five sums below]
FIGURES = {
    "perplexity": (lambda sums: np.exp(sums[1] / sums[0]), "perplexity"),
    "ratio": (lambda sums: np.exp(sums[2] / sums[0]), "log"),
    "KL": (lambda sums: sums[4] / sums[3], "log"),
}


def coverage(draw, scale="linear", truth=0.0):
    rng, hits = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        sources, values = draw(rng)
        units = find_units(sources, sizes := np.ones(len(values)))
        sums = units.sums(np.stack([values, sizes], axis=1))
        low, high = estimate(units, sums, lambda own: own[0] / own[1], scale)[1]
        hits += low <= truth <= high
    return hits / TRIALS


@pytest.mark.parametrize(("count", "uneven"), [(3, False), (6, False), (12, True), (60, True)])
def test_sources_whose_pieces_are_alike(count, uneven):
    def draw(rng):
        sources = np.repeat(np.arange(count), rng.integers(1, 30, count) if uneven else 12)
        return sources, rng.standard_normal(count)[sources] + rng.standard_normal(len(sources))

    assert 0.92 <= coverage(draw) <= 0.98


def coverage_of_rows(draw, figure, **options):
    (statistic, scale), rng, hits = FIGURES[figure], np.random.default_rng(0), 0
    for _ in range(TRIALS):
        sources, rows = draw(rng)
        units = find_units(sources, rows[:, 3], **options)
        low, high = estimate(units, units.sums(rows), statistic, scale)[1]
        hits += low <= statistic(PARAGRAPHS.sum(axis=(0, 1))) <= high
    return hits / TRIALS


@pytest.mark.parametrize("figure", FIGURES)
def test_rows_that_are_paragraphs_with_real_losses(figure):
    def draw(rng):
        return np.arange(200), PARAGRAPHS[rng.integers(len(PARAGRAPHS), size=10)].reshape(200, -1)

    assert 0.90 <= coverage_of_rows(draw, figure) <= 0.98
    assert 0.90 <= coverage_of_rows(draw, figure, domains=np.arange(200) // 20) <= 0.98
    assert coverage_of_rows(draw, figure, are_groups=True) < 0.8  # were each row a unit


@pytest.mark.parametrize("figure", FIGURES)
@pytest.mark.parametrize("count", [10, 30, 200])
def test_independent_rows_with_real_losses(figure, count):
    def draw(rng):
        return np.arange(count), rng.choice(PARAGRAPHS.reshape(-1, 5), count)

    assert 0.92 <= coverage_of_rows(draw, figure) <= 0.98


def test_shuffled_paragraphs_are_known_by_their_groups():
    def draw(rng):
        order = rng.permutation(200)
        return order // 20, PARAGRAPHS[rng.integers(len(PARAGRAPHS), size=10)].reshape(200, -1)[order]

    assert 0.90 <= coverage_of_rows(draw, "perplexity", are_groups=True) <= 0.98


def test_a_mixture_of_a_few_domains_is_no_source_of_error():
    units = find_units(np.arange(180), np.ones(180), domains=np.arange(180) // 60)
    assert units.of_document.tolist() == np.repeat(np.arange(6), 10).tolist() * 3


@pytest.mark.parametrize("books", [1, 2])
def test_blocks_of_a_few_books_that_drift(books):
    def draw(rng):
        return np.arange(200) * books // 200, np.convolve(rng.standard_normal(205), np.ones(6), "valid")

    assert 0.92 <= coverage(draw) <= 0.98
    assert find_units(np.arange(200) * books // 200, np.ones(200))[1:] == ("block", 8)


def test_a_skewed_figure_such_as_kl():
    assert 0.92 <= coverage(lambda rng: (np.arange(20), rng.lognormal(0, 0.7, 20)), "log", np.exp(0.7**2 / 2)) <= 0.98


def test_one_large_source_among_small_ones_is_cut_into_blocks():
    assert find_units(["book"] * 100 + list("abcde"), np.ones(105)).number == 8 + 5


def test_no_bound_of_a_perplexity_is_below_one():
    units, (statistic, scale) = find_units(range(3), np.ones(3)), MEASURES["perplexity"]
    sums = np.array([[0, 0, 0, 1, loss] for loss in (0.1, 0.2, 3)])
    assert estimate(units, sums, statistic, scale)[1][0] == 1 > estimate(units, sums, statistic, "log")[1][0]
