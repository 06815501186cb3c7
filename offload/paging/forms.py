"""A block of the backbone that is in use, in each form that the chunks of a pass ask for."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from kimi_k3.changes import Changes, Map, Pack, Simulate, changed, rewrites, sliced
from kimi_k3.config import Config
from kimi_k3.kernels import Kernels, Matrix, with_kernels
from kimi_k3.offload.machine.compiling import alone
from kimi_k3.stages import Call
from kimi_k3.weight_changes import WeightChanges, is_matrix
from kimi_k3.weight_names import Path


@dataclass(frozen=True)
class Place:
    """Of a block in the model."""

    config: Config
    layer: int
    half: int
    first_row: int = 0  # of a slice of the head
    whole: "WholeHead | None" = None  # if the head has several slices


class Source(NamedTuple):
    """What a changed matrix is made of. It is `rows` rows of the result, from `first_row`."""

    matrix: Matrix
    changes: Changes
    first_row: int
    rows: int

    def made(self, call: Call) -> Any:
        if self.matrix.shape[0] == self.rows:
            return changed(call, self.matrix, self.changes, self.first_row)
        return sliced(changed(call, self.matrix, self.changes), self.first_row, self.rows)


class WholeHead:
    """A user's function takes the head whole, though a pass takes it in slices. So the result is kept for a while."""

    def __init__(self, read: Callable[[], Matrix]) -> None:
        self._read = read
        self._stored: Matrix | None = None
        self._changed: dict[Hashable, Any] = {}

    @property
    def stored(self) -> Matrix:
        self._stored = self._stored or self._read()
        return self._stored

    def changed(self, key: Hashable, changes: Changes) -> Any:
        if key not in self._changed:
            self._changed[key] = changed(alone, self.stored, changes)
        return self._changed[key]

    def clear(self) -> None:
        self._stored = None
        self._changed.clear()


# By the kernels and the identity of the changes, since a reverse pass knows their arrays by theirs.
LightForms = dict[tuple[Kernels, int], tuple[WeightChanges, Any]]


class LeasedBlock:
    """A matrix is changed when a run first needs that. Runs that begin with the same changes share them."""

    def __init__(
        self, weights: Any, kernels: Kernels, stored: WeightChanges, place: Place, earlier: LightForms | None = None
    ) -> None:
        """`kernels` and `stored` describe `weights` as they were read. `earlier` is the last lease's `light_forms`."""
        self.light_forms: LightForms = {}  # those that have only factors beside `weights`, and take no memory
        self._earlier = earlier or {}
        self._stored = stored
        self._weights = weights
        self._place = place
        self._forms: dict[tuple[Any, ...], Any] = {(kernels, stored, None): weights}
        self._matrices: dict[tuple[Any, ...], Any] = {}  # by path, and the changes so far

    def weights(self, kernels: Kernels, changes: WeightChanges, device: Any = None) -> Any:
        """For those kernels, on `device` or the default one."""
        if (form := self._forms.get((kernels, changes, device))) is not None:
            return form
        if device:
            form = jax.tree.map(partial(_move, device), self.weights(kernels, changes))
        elif kept := self._earlier.get((kernels, id(changes))):
            _, form = self.light_forms[kernels, id(changes)] = kept
        else:
            by_path = self._by_path(changes)
            change = partial(self._changed, kernels, changes, by_path)
            form = jax.tree_util.tree_map_with_path(change, self._weights, is_leaf=is_matrix)
            if changes.rounded == self._stored.rounded and not any(map(rewrites, by_path.values())):
                self.light_forms[kernels, id(changes)] = changes, form
        self._forms[kernels, changes, device] = form
        return form

    def sources(self, kernels: Kernels, changes: WeightChanges) -> Iterator[tuple[Any, Source]]:
        """Each changed matrix of `weights`, and what it is made of."""
        by_path, place = self._by_path(changes), self._place
        results = dict(jax.tree_util.tree_leaves_with_path(self.weights(kernels, changes), is_matrix))
        for path, matrix in jax.tree_util.tree_leaves_with_path(self._weights, is_matrix):
            if of_matrix := by_path.get(path):
                given = place.whole.stored if place.whole and _needs_whole(of_matrix) else matrix
                yield results[path], Source(given, of_matrix, place.first_row, matrix.shape[0])

    def clear(self) -> None:
        self._weights, self._forms, self._matrices, self._earlier, self.light_forms = None, {}, {}, {}, {}

    def _by_path(self, changes: WeightChanges) -> dict[Path, Changes]:
        place = self._place
        return changes.in_half(place.config, place.layer, place.half) if changes else {}

    def _changed(
        self, kernels: Kernels, every: WeightChanges, by_path: dict[Path, Changes], path: Path, node: Any
    ) -> Any:
        if not is_matrix(node):
            return node
        changes, place = by_path.get(path, ()), self._place
        if place.whole and _needs_whole(changes):
            return with_kernels(sliced(place.whole.changed(every, changes), place.first_row, node.shape[0]), kernels)
        key: tuple[Any, ...] = (path,)
        for change in changes:
            key += (change if isinstance(change, Simulate | Pack) else id(change),)
            if key not in self._matrices:
                self._matrices[key] = change.apply(alone, node, place.first_row)
            node = self._matrices[key]
        return node if node.kernels is kernels else with_kernels(node, kernels)


def _needs_whole(changes: Changes) -> bool:
    return any(isinstance(change, Map) for change in changes)


def _move(device: Any, array: Any) -> Any:
    """CPU devices share a buffer that they are given as NumPy's."""
    return jax.device_put(np.asarray(array) if device.platform == "cpu" else array, device)
