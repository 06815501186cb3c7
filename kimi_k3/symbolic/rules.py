"""What each primitive that is not elementwise makes of symbols. A rule takes its operands and parameters."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kimi_k3.symbolic import indexing
from kimi_k3.symbolic.values import (
    Hashes,
    Shape,
    Value,
    bounded,
    combine,
    fold,
    known,
    moved,
    one_of,
    places_along,
    scramble,
    unknown,
)


def _unchanged(*operands: Value, **_: Any) -> list[Value]:
    return list(operands)


def _broadcast(operand: Value, *, shape: Shape, broadcast_dimensions: Shape, **_: Any) -> Value:
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return moved(lambda part: np.broadcast_to(np.expand_dims(part, new_axes), shape), operand)


def _reshape(operand: Value, *, outline: Any, name: str, dimensions: Shape | None = None, **_: Any) -> Value:
    order = dimensions if name == "reshape" else None
    return moved(lambda part: (part.transpose(order) if order else part).reshape(outline.shape), operand)


def _slice(operand: Value, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None, **_: Any) -> Value:
    index = tuple(map(slice, start_indices, limit_indices, strides or [1] * len(start_indices)))
    return moved(lambda part: part[index], operand)


def _split(operand: Value, *, outlines: list[Any], axis: int, sizes: Shape | None = None, **_: Any) -> list[Value]:
    ends = np.cumsum([0, *(sizes or [1] * len(outlines))])

    def piece(number: int, part: Any) -> Any:
        return part.take(range(ends[number], ends[number + 1]), axis).reshape(outlines[number].shape)

    return [moved(partial(piece, number), operand) for number in range(len(outlines))]


def _pad(operand: Value, filling: Value, *, outline: Any, padding_config: Sequence[Shape], **_: Any) -> Value:
    sources, targets = [], []
    for (before, _after, between), size, padded_size in zip(padding_config, operand.shape, outline.shape, strict=True):
        target = before + (between + 1) * np.arange(size)
        sources.append(np.flatnonzero((target >= 0) & (target < padded_size)))
        targets.append(target[sources[-1]])

    def padded(part: Any, filler: Any) -> Any:
        result = np.full(outline.shape, filler)
        result[np.ix_(*targets)] = part[np.ix_(*sources)]
        return result

    return moved(padded, operand, filling)


def _reduce(operand: Value, *, name: str, outline: Any, axes: Shape, **_: Any) -> Value:
    """Zeros add nothing to the hash."""
    return unknown(combine(name, scramble(operand.hashes).sum(axes, np.uint32)), outline)


def _arg_reduce(operand: Value, *, name: str, outline: Any, axes: Shape, **_: Any) -> Value:
    symbols = combine(name, fold(operand.hashes, axes).squeeze(axes))
    return bounded(symbols, 0, operand.shape[axes[0]] - 1, outline.shape)


def _along(name: str, operands: Sequence[Value], axes: Sequence[int], shape: Shape) -> Hashes:
    """Each element of the result depends on all the operands' elements along these axes."""
    return combine(name, *(fold(operand.hashes, axes) for operand in operands), places_along(shape, axes))


def _accumulate(operand: Value, *, name: str, outline: Any, axis: int, reverse: bool, **_: Any) -> Value:
    return unknown(_along(f"{name} {reverse}", [operand], [axis], outline.shape), outline)


def _sort(*operands: Value, outlines: list[Any], dimension: int, **_: Any) -> list[Value]:
    symbols = _along("sort", operands, [dimension], outlines[0].shape)
    return [one_of(combine(str(n), symbols), [operands[n]], outline) for n, outline in enumerate(outlines)]


def _top_k(operand: Value, *, name: str, outlines: list[Any], **params: Any) -> list[Value]:
    axis = params.get("axis", params.get("reduction_dimension", -1)) % len(operand.shape)
    symbols = _along(name, [operand], [axis], outlines[0].shape)
    indices = bounded(combine("indices", symbols), 0, operand.shape[axis] - 1, outlines[1].shape)
    return [one_of(symbols, [operand], outlines[0]), indices]


def _reduce_window(operand: Value, *, name: str, outline: Any, window_dimensions: Shape, **params: Any) -> Value:
    ways = zip(window_dimensions, params["window_strides"], params["base_dilation"], params["padding"], strict=True)
    return unknown(_along(name, [operand], _windowed_axes(ways), outline.shape), outline)


def _convolve(signal: Value, kernel: Value, *, outline: Any, dimension_numbers: Any, **params: Any) -> Value | None:
    """None if it has groups."""
    if params["feature_group_count"] > 1 or params["batch_group_count"] > 1:
        return None
    signal_axes, kernel_axes, result_axes = dimension_numbers  # each: batch or outputs, features, then space
    inputs = signal.hashes.transpose(signal_axes)
    weights = kernel.hashes.transpose(kernel_axes)
    ways = zip(weights.shape[2:], params["window_strides"], params["lhs_dilation"], params["padding"], strict=True)
    axes = [2 + axis for axis in _windowed_axes(ways)]
    filters = fold(weights, range(1, weights.ndim)).swapaxes(0, 1)
    steps = places_along(tuple(outline.shape[axis] for axis in result_axes), axes)
    return unknown(
        combine("convolve", fold(inputs, [1, *axes]), filters, steps).transpose(np.argsort(result_axes)), outline
    )


def _windowed_axes(ways: Iterable[tuple[Any, ...]]) -> list[int]:
    """Given each axis's window, stride, dilation and padding."""
    return [axis for axis, (*steps, padding) in enumerate(ways) if steps != [1, 1, 1] or any(padding)]


def _fft(operand: Value, *, outline: Any, fft_lengths: Shape, **_: Any) -> Value:
    axes = range(len(outline.shape))[-len(fft_lengths) :]
    return unknown(_along("fft", [operand], axes, outline.shape), outline)


def _triangular_solve(matrix: Value, sides: Value, *, outline: Any, left_side: bool, **_: Any) -> Value:
    last = len(outline.shape) - 1
    symbols = _along("solve", [sides], [last - 1 if left_side else last], outline.shape)
    return unknown(combine("solve", symbols, fold(matrix.hashes, [last - 1, last])), outline)


def _batched(core_axes: int, *operands: Value, name: str, outlines: list[Any], **_: Any) -> list[Value]:
    """For a primitive that acts on the last `core_axes` of its first operand, once for each element of the others."""
    batch = operands[0].shape[: len(operands[0].shape) - core_axes]
    cores = (fold(value.hashes, range(len(batch), len(value.shape))).reshape(batch) for value in operands)
    symbols = combine(name, *cores)
    results = []
    for number, outline in enumerate(outlines):
        axes = tuple(range(len(batch), len(outline.shape)))
        spread = combine(str(number), np.expand_dims(symbols, axes), places_along(outline.shape, axes))
        results.append(unknown(spread, outline))
    return results


def _bitcast(operand: Value, *, outline: Any, **params: Any) -> list[Value]:
    return _batched(max(0, len(operand.shape) - len(outline.shape)), operand, **params)


def _dot(left: Value, right: Value, *, outline: Any, dimension_numbers: Any, **_: Any) -> Value:
    """The hash is the same whichever operand comes first, as `einsum` may change that with the sizes."""
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    first = _as_matrices(left, left_batch, left_summed)
    second = _as_matrices(right, right_batch, right_summed)
    if _selects(first):
        symbols = _selected(first, second)
    elif _selects(second):
        symbols = _selected(second, first).swapaxes(1, 2)
    else:
        symbols = fold(first, [2]) + fold(second, [2]).swapaxes(1, 2)
    return unknown(combine("dot", symbols).reshape(outline.shape), outline)


def _as_matrices(operand: Value, batch_axes: Shape, summed_axes: Shape) -> Hashes:
    """As [batch, free, summed]."""
    free_axes = [axis for axis in range(len(operand.shape)) if axis not in (*batch_axes, *summed_axes)]
    groups = batch_axes, free_axes, summed_axes
    sizes = [int(np.prod([operand.shape[axis] for axis in group])) for group in groups]
    return operand.hashes.transpose(*(axis for group in groups for axis in group)).reshape(sizes)


def _selects(matrices: Hashes) -> bool:
    """Whether each sum has one term at most, as with a diagonal matrix."""
    return bool(matrices.size) and all(np.count_nonzero(row) <= 1 for matrix in matrices for row in matrix)


def _selected(sparse: Hashes, dense: Hashes) -> Hashes:
    terms = np.take_along_axis(dense.swapaxes(1, 2), sparse.argmax(axis=2, keepdims=True), axis=1)
    return scramble(sparse.max(axis=2, keepdims=True)) + scramble(terms)


def _named(names: str, rule: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Callable[..., Value | list[Value] | None]] = {
    **_named("copy device_put name optimization_barrier random_clone sharding_constraint stop_gradient", _unchanged),
    **_named("reshape squeeze", _reshape),
    **_named("split unstack", _split),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "transpose": lambda operand, permutation, **_: moved(lambda part: part.transpose(permutation), operand),
    "rev": lambda operand, dimensions, **_: moved(lambda part: np.flip(part, dimensions), operand),
    "tile": lambda operand, reps, **_: moved(lambda part: np.tile(part, reps), operand),
    "stack": lambda *operands, axis, **_: moved(lambda *parts: np.stack(parts, axis), *operands),
    "concatenate": lambda *operands, dimension, **_: moved(lambda *parts: np.concatenate(parts, dimension), *operands),
    "iota": lambda outline, dimension, **_: known(np.indices(outline.shape, sparse=True)[dimension], outline),
    "empty": lambda outline, **_: known(0, outline),
    "platform_index": lambda outline, **_: known(2**30, outline),  # the last branch is for any platform
    "gather": indexing.gather,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    **_named("scatter scatter_add scatter_sub scatter_mul scatter_min scatter_max", indexing.scatter),
    **_named("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor", _reduce),
    **_named("argmax argmin", _arg_reduce),
    **_named("cumsum cumprod cummax cummin cumlogsumexp", _accumulate),
    **_named("reduce_window_sum reduce_window_max reduce_window_min", _reduce_window),
    **_named("top_k approx_top_k", _top_k),
    "sort": _sort,
    "conv_general_dilated": _convolve,
    "fft": _fft,
    "dot_general": _dot,
    "triangular_solve": _triangular_solve,
    "bitcast_convert_type": _bitcast,
    **_named("random_bits random_split random_unwrap", partial(_batched, 0)),
    **_named("random_wrap lu_pivots_to_permutation", partial(_batched, 1)),
    **_named("cholesky eig eigh householder_product lu qr svd", partial(_batched, 2)),
}
