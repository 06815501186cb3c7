"""Gathers and scatters. An index that is not known stands for all the elements within its bounds.

One past an end is taken for that end, even where JAX would drop it, since a longer array would have the element.
"""

from typing import Any, NamedTuple

import numpy as np

from kimi_k3.symbolic.values import Hashes, Shape, Value, combine, known, moved, one_of, unknown


class Layout(NamedTuple):
    """The dimension numbers of a gather, or of the scatter that is its transpose."""

    window_axes: Shape  # of the gathered array
    dropped_axes: Shape  # of the operand
    indexed_axes: Shape
    batch_axes: Shape = ()
    indices_batch_axes: Shape = ()


class Reach(NamedTuple):
    """The elements of the operand that each element of the gathered array may be."""

    firsts: tuple[Any, ...]  # an index array for each axis
    widths: dict[int, int]  # along the axes whose index is not known
    choice: Hashes  # of the index within those widths


def gather(
    operand: Value, indices: Value, *, outline: Any, dimension_numbers: Any, slice_sizes: Shape, **_: Any
) -> Value:
    numbers = dimension_numbers
    layout = Layout(
        numbers.offset_dims,
        numbers.collapsed_slice_dims,
        numbers.start_index_map,
        numbers.operand_batching_dims,
        numbers.start_indices_batching_dims,
    )
    return _read(operand, _reach(operand.shape, indices, layout, outline.shape), outline)


def dynamic_slice(operand: Value, *starts: Value, outline: Any, **_: Any) -> Value:
    return _read(operand, _reach_of_slice(operand.shape, starts, outline.shape), outline)


def scatter(operand: Value, indices: Value, updates: Value, *, name: str, outline: Any, **params: Any) -> Value:
    numbers = params["dimension_numbers"]
    layout = Layout(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        numbers.operand_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    return _write(name, operand, _reach(operand.shape, indices, layout, updates.shape), updates, outline)


def dynamic_update_slice(operand: Value, updates: Value, *starts: Value, outline: Any, **_: Any) -> Value:
    return _write("scatter", operand, _reach_of_slice(operand.shape, starts, updates.shape), updates, outline)


def _reach_of_slice(shape: Shape, starts: tuple[Value, ...], sizes: Shape) -> Reach:
    axes = tuple(range(len(shape)))
    indices = moved(lambda *parts: np.stack(parts), *starts) if starts else known((), np.zeros(0, np.int32))
    return _reach(shape, indices, Layout(axes, (), axes), sizes)


def _reach(shape: Shape, indices: Value, layout: Layout, gathered: Shape) -> Reach:
    counters = np.indices(gathered, sparse=True)
    batch_axes = [axis for axis in range(len(gathered)) if axis not in layout.window_axes]
    kept_axes = [axis for axis in range(len(shape)) if axis not in (*layout.dropped_axes, *layout.batch_axes)]
    firsts: list[Any] = [0] * len(shape)
    sizes = [1] * len(shape)
    for axis, window_axis in zip(kept_axes, layout.window_axes, strict=True):
        firsts[axis] = counters[window_axis]
        sizes[axis] = gathered[window_axis]
    for axis, indices_axis in zip(layout.batch_axes, layout.indices_batch_axes, strict=True):
        firsts[axis] = counters[batch_axes[indices_axis]]
    widths = {}
    choice = combine("choice")
    for place, axis in enumerate(layout.indexed_axes):
        symbols, low, high = (np.expand_dims(part[..., place], layout.window_axes) for part in indices)
        last = shape[axis] - sizes[axis]
        width = 1 + int((np.clip(high, 0, last) - np.clip(low, 0, last)).max(initial=0))
        start = np.clip(low, 0, last + 1 - width)
        firsts[axis] = firsts[axis] + start
        if width > 1:
            widths[axis] = width
            choice = combine("choice", choice, symbols, (low - start).astype(np.uint32))
    return Reach(tuple(np.broadcast_to(first, gathered) for first in firsts), widths, choice)


def _read(operand: Value, reach: Reach, outline: Any) -> Value:
    if not reach.widths:
        return moved(lambda part: np.broadcast_to(part[reach.firsts], outline.shape), operand)
    hashes = operand.hashes
    for axis, width in reach.widths.items():
        hashes = _window_sums(hashes, axis, width)
    return one_of(combine("read", hashes[reach.firsts], reach.choice), [operand], outline)


def _write(name: str, operand: Value, reach: Reach, updates: Value, outline: Any) -> Value:
    def assigned(old: Any, new: Any) -> Any:
        result = old.copy()
        result[reach.firsts] = new
        return result

    if name == "scatter" and not reach.widths:
        return moved(assigned, operand, updates)
    arrivals = np.zeros(operand.shape, np.uint32)
    np.add.at(arrivals, reach.firsts, combine("update", updates.hashes, reach.choice))
    for axis, width in reach.widths.items():
        padding = [(width - 1, 0) if other == axis else (0, 0) for other in range(arrivals.ndim)]
        arrivals = _window_sums(np.pad(arrivals, padding), axis, width)
    symbols = np.where(arrivals == 0, operand.hashes, combine(name, operand.hashes, arrivals))
    return one_of(symbols, [operand, updates], outline) if name == "scatter" else unknown(symbols, outline)


def _window_sums(hashes: Hashes, axis: int, width: int) -> Hashes:
    """The sum of each run of so many elements."""
    if width == hashes.shape[axis]:
        return hashes.sum(axis, np.uint32, keepdims=True)
    totals = np.moveaxis(hashes, axis, 0).cumsum(0, np.uint32)
    sums = totals[width - 1 :].copy()
    sums[1:] -= totals[:-width]
    return np.moveaxis(sums, 0, axis)
