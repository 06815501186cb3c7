"""95% intervals for ratios of sums, from leaving out one unit at a time (the cluster jackknife).

Documents that are alike must be left out together. Pieces of one row are, and so are neighbouring rows, which are
often the paragraphs of one text. With few units, resampling with replacement gives intervals that are too narrow;
the jackknife with Student's t does not.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LEAST_SOURCES = 2.5  # as an effective number, so three of about one size
BLOCKS = 8  # few, so that each is long beside the reach of its neighbours' likeness
LEAST_RUNS = 6  # likewise. A large corpus has the cube root of its sources
FEW_SOURCES = 12  # below this, runs would be too short to help
FEW_DOMAINS = 8  # from this many on, domains may be a sample, as sources are

Floats = NDArray[np.float64]
Names = Sequence[Any] | NDArray[Any]


class Units(NamedTuple):
    """What is left out together."""

    of_document: NDArray[np.intp]
    kind: str  # "source", "run", "block" or "group"
    effective: float  # their number if all were of one size

    @property
    def number(self) -> int:
        return int(self.of_document.max()) + 1

    def sums(self, values: Floats) -> Floats:
        """From [documents, columns] to [units, columns]."""
        return np.stack([np.bincount(self.of_document, column, self.number) for column in values.T], axis=1)


def find_units(sources: Names, sizes: NDArray[Any], domains: Names | None = None, are_groups: bool = False) -> Units:
    """Runs of neighbouring sources. Sources stand alone if they are few, or are the groups that a user named.

    If one or two hold nearly all the tokens, the units are blocks of consecutive documents within each.
    """
    source = _numbered(sources)
    sizes = np.maximum(sizes, 1e-9)
    totals = np.bincount(source, sizes)
    if _effective(totals) < LEAST_SOURCES and len(totals) < len(source):
        blocks = np.maximum(1, np.rint(BLOCKS * totals / totals.sum()))
        return _units(source * BLOCKS + _equal_parts(source, sizes, blocks), "block", sizes)
    if are_groups or len(totals) < FEW_SOURCES:
        return _units(source, "group" if are_groups else "source", sizes)
    section = np.zeros(len(totals), np.intp)
    if domains is not None:
        section[source] = _sections(_numbered(domains))
    runs = np.full(section.max() + 1, max(LEAST_RUNS, round(len(totals) ** (1 / 3))))
    return _units(_equal_parts(section, totals, runs)[source], "run", sizes)


def _sections(domain: NDArray[np.intp]) -> NDArray[np.intp]:
    """A few domains, one after another, are a mixture that the user chose, and no source of error.

    So each is a section that is cut into runs by itself, and a unit has one run of each.
    """
    stretches = 1 + np.count_nonzero(np.diff(domain))
    return domain if stretches == domain.max() + 1 < FEW_DOMAINS else np.zeros_like(domain)


def _equal_parts(owner: NDArray[np.intp], sizes: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.intp]:
    """Which part each item is in, if each owner's items are cut in their order into `counts` parts of like size."""
    totals = np.bincount(owner, sizes)
    order = np.argsort(owner, kind="stable")
    middles = np.zeros(len(owner))
    middles[order] = np.cumsum(sizes[order]) - sizes[order] / 2 - (np.cumsum(totals) - totals)[owner[order]]
    return np.minimum(middles / totals[owner] * counts[owner], counts[owner] - 1).astype(np.intp)


def _numbered(names: Names) -> NDArray[np.intp]:
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.intp)


def _units(labels: NDArray[np.intp], kind: str, sizes: Floats) -> Units:
    _, of_document = np.unique(labels, return_inverse=True)
    return Units(of_document, kind, _effective(np.bincount(of_document, sizes)))


def estimate(
    units: Units, sums: Floats, statistic: Callable[[Floats], Any], scale: str = "linear"
) -> tuple[float | None, list[float] | None]:
    """`statistic` takes the totals of the columns of `sums`. "log" and "perplexity" are logarithmic scales."""
    from scipy.special import stdtrit  # slow to import

    with np.errstate(all="ignore"):
        total = sums.sum(axis=0)
        value, without = float(statistic(total)), np.asarray(statistic((total - sums).T))
        if not np.isfinite(value) or len(without := without[np.isfinite(without)]) < 2:
            return value if np.isfinite(value) else None, None
        is_log = scale in ("log", "perplexity") and without.min() > 0
        spread = np.std(np.log(without) if is_log else without) * np.sqrt(len(without) - 1)
        reach = np.array([-1, 1]) * spread * stdtrit(max(1, units.effective - 1), 0.975)
        bounds = value * np.exp(reach) if is_log else value + reach
    low, high = {"log": (0, 1e300), "perplexity": (1, 1e300), "share": (0, 1)}.get(scale, (-1e300, 1e300))
    return value, np.nan_to_num(bounds).clip(low, high).tolist()


def _effective(sizes: NDArray[Any]) -> float:
    return float(sizes.sum() ** 2 / np.square(sizes).sum())
