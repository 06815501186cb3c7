"""Applying experts to a few rows with the C++ kernels, without XLA: in NumPy's memory, while the caller goes on."""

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
        self._x, self._weights = (np.ascontiguousarray(own, np.float32) for own in (x, weights))
        self._ids = np.ascontiguousarray(ids, np.int32)
        self._terms = np.zeros((len(x), ids.shape[1], x.shape[1]), np.float32)
        self.norms = np.zeros(ids.shape, np.float32)

    def start(self, experts: Mapping[int, HostExpert], thread: ThreadPoolExecutor) -> Future[None]:
        return thread.submit(self._add, experts)

    def total(self) -> NDArray[np.float32]:
        """Once all that was started has ended. Each row's terms are added in the order of its route."""
        return np.add.reduce(self._terms, axis=1)

    def _add(self, experts: Mapping[int, HostExpert]) -> None:
        located = np.array([[number, *expert.numbers] for number, expert in experts.items()], np.int64)
        inputs = self._x.ctypes, self._rounded, self._ids.ctypes, self._weights.ctypes, *self._ids.shape
        caps, results = (ctypes.c_float(cap or 0) for cap in self._caps), (self._terms.ctypes, self.norms.ctypes)
        if not _add_terms()(self._set, located.ctypes, len(located), *inputs, *caps, *results):
            raise MemoryError("There is no memory for a kernel's intermediate values.")


@functools.cache
def _add_terms() -> Any:
    function = ctypes.CDLL(library.library_path()).k3_add_terms
    function.restype = ctypes.c_bool
    return function
