"""Applying experts with the C++ kernels, without XLA: in NumPy's memory, while the caller goes on."""

import ctypes
import functools
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.kernels import library
from kimi_k3.kernels.cpu.products import format_of, parts_of
from kimi_k3.kernels.formats import Matrix


class HostExpert:
    """An expert's gate, up and down, whose arrays are NumPy's. It keeps them alive."""

    def __init__(self, *matrices: Matrix) -> None:
        self._matrices, parts = matrices, list[Any](map(parts_of, matrices))
        places = ([part.ctypes.data for part in own] for own in parts)
        self.numbers = [n for m, at in zip(matrices, places, strict=True) for n in (format_of(m), *m.shape, *at)]


class WeightedSum:
    """Each choice's term is kept apart until the end, so the experts may come in any order."""

    def __init__(
        self,
        instruction_set: str,
        x: NDArray[Any],
        ids: NDArray[np.int32],
        weights: NDArray[np.floating],
        caps: tuple[float | None, float | None],
    ) -> None:
        """`ids` and `weights` are [tokens, k], for the first rows of `x`. A choice with a weight of 0 is left out."""
        self._set = library.instruction_sets().index(instruction_set)
        self._caps = caps
        self._rounded = x.itemsize == 2
        self._x = np.ascontiguousarray(x, np.float32)
        self._shape = ids.shape
        cells = np.flatnonzero(weights)  # one for each term
        order = np.argsort(ids.ravel()[cells], kind="stable")
        self._cells = cells[order]
        self._experts = ids.ravel()[self._cells]
        self._choices = (
            (self._cells // ids.shape[1]).astype(np.int32),
            order.astype(np.int32),
            weights.ravel()[self._cells].astype(np.float32),
        )
        self._starts = np.searchsorted(cells, ids.shape[1] * np.arange(len(x) + 1)).astype(np.int32)
        self._terms = np.zeros((len(cells), x.shape[1]), np.float32)
        self._norms = np.zeros(len(cells), np.float32)

    def start(self, experts: Mapping[int, HostExpert], thread: ThreadPoolExecutor) -> Future[None]:
        return thread.submit(self._add, experts)

    def total(self) -> NDArray[np.float32]:
        """Once all that was started has ended. Each row's terms are added in the order of its route."""
        totals = np.zeros_like(self._x)
        _library().k3_sum_terms(self._terms.ctypes, self._starts.ctypes, *totals.shape, totals.ctypes)
        return totals

    @property
    def norms(self) -> NDArray[np.float32]:
        """Likewise, of each term: [tokens, k]."""
        norms = np.zeros(self._shape, np.float32)
        norms.flat[self._cells] = self._norms
        return norms

    def _add(self, experts: Mapping[int, HostExpert]) -> None:
        firsts, stops = (self._experts.searchsorted(list(experts), side).tolist() for side in ("left", "right"))
        spans = zip(firsts, stops, experts.values(), strict=True)
        located = np.array([[first, stop - first, *expert.numbers] for first, stop, expert in spans], np.int64)
        inputs = self._x.ctypes, self._rounded, *(column.ctypes for column in self._choices)
        caps = (ctypes.c_float(cap or 0) for cap in self._caps)
        results = self._terms.ctypes, self._norms.ctypes
        if not _library().k3_add_terms(self._set, located.ctypes, len(located), *inputs, *caps, *results):
            raise MemoryError("There is no memory for a kernel's intermediate values.")


@functools.cache
def _library() -> Any:
    functions = ctypes.CDLL(library.library_path())
    functions.k3_add_terms.restype = ctypes.c_bool
    functions.k3_sum_terms.restype = None
    return functions
