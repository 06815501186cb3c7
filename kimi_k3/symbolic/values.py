"""A symbolic array. Each element is a hash of the expression that gives it, so equal hashes mean equal expressions."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from kimi_k3.compat import as_numpy

Hashes = NDArray[np.uint32]
Shape = tuple[int, ...]

MOST_KNOWN_FLOATS = 1 << 16  # a larger constant is only hashed


class Value(NamedTuple):
    """Integers have bounds, and their symbols stand for what they are above `low`. So `ids + row * experts` has the
    symbols of `ids`. Floats have bounds only where they are known. A known zero has the hash 0.
    """

    symbols: Hashes
    low: Any = None
    high: Any = None

    @property
    def shape(self) -> Shape:
        return self.symbols.shape

    @property
    def is_known(self) -> bool:
        return self.low is not None and np.array_equal(self.low, self.high)

    @property
    def hashes(self) -> Hashes:
        if self.low is None:
            return self.symbols
        return self.symbols + (_bits(self.low) if self.low.dtype.kind == "f" else scramble(self.low.astype(np.uint32)))


def is_integer(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.bool_)


def limits(dtype: Any) -> tuple[int, int]:
    """Those of 64 bits are cut short, so that sums of bounds do not overflow."""
    if jnp.issubdtype(dtype, jnp.bool_):
        return 0, 1
    return max(int(jnp.iinfo(dtype).min), -(2**52)), min(int(jnp.iinfo(dtype).max), 2**52)


def bounded(symbols: Any, low: Any, high: Any, shape: Shape) -> Value:
    low = np.asarray(low, np.int64)
    high = np.asarray(high, np.int64)
    return Value(*(np.broadcast_to(part, shape) for part in (np.where(low == high, np.uint32(0), symbols), low, high)))


def unknown(symbols: Any, outline: Any) -> Value:
    """Any value of the outline's shape and type."""
    if is_integer(outline.dtype):
        return bounded(symbols, *limits(outline.dtype), outline.shape)
    return Value(np.broadcast_to(symbols, outline.shape))


def known(numbers: Any, outline: Any) -> Value:
    exact = np.broadcast_to(np.asarray(numbers, np.int64 if is_integer(outline.dtype) else np.float64), outline.shape)
    return Value(np.broadcast_to(np.uint32(0), outline.shape), exact, exact)


def constant(array: Any) -> Value:
    if isinstance(array, jax.core.Tracer):  # of a `jit` or `grad` around `forward`
        return unknown(combine(str(id(array)), places(array.shape)), array)
    numbers = as_numpy(array)
    if numbers.shape != np.shape(array):  # random keys
        return Value(fold(numbers, (numbers.ndim - 1,)).reshape(np.shape(array)))
    if is_integer(numbers.dtype) or (numbers.size <= MOST_KNOWN_FLOATS and numbers.dtype.kind != "c"):
        return known(numbers, numbers)
    return Value(_bits(numbers.real) + 3 * _bits(numbers.imag) if numbers.dtype.kind == "c" else _bits(numbers))


def moved(move: Callable[..., Any], *values: Value) -> Value:
    """Apply a function that only rearranges the elements of arrays."""
    if any(value.low is None for value in values):
        return Value(np.asarray(move(*(value.hashes for value in values))))
    return Value(*(np.asarray(move(*parts)) for parts in zip(*values, strict=True)))


def one_of(symbols: Any, candidates: Sequence[Value], outline: Any) -> Value:
    """Each element is some element of the candidates, so it keeps within their bounds."""
    if not is_integer(outline.dtype) or not all(value.symbols.size for value in candidates):
        return unknown(symbols, outline)
    low = min(value.low.min() for value in candidates)
    high = max(value.high.max() for value in candidates)
    return bounded(symbols, low, high, outline.shape)


def scramble(hashes: Any) -> Hashes:
    """A permutation of the 32-bit integers that leaves 0 in its place."""
    hashes = np.multiply(hashes ^ (hashes >> 16), np.uint32(0x7FEB352D))  # the operator warns of overflow
    return hashes ^ (hashes >> 15)


def combine(name: str, *operands: Any) -> Hashes:
    """The hash of an operation, element by element."""
    hashes: Any = np.uint32(zlib.crc32(name.encode()))
    for operand in operands:
        hashes = scramble(np.add(np.multiply(hashes, np.uint32(0x846CA68B)), operand))
    return np.asarray(hashes)


def places(shape: Shape) -> Hashes:
    """Another odd hash for each element."""
    return combine("place", np.arange(math.prod(shape), dtype=np.uint32)).reshape(shape) | np.uint32(1)


def places_along(shape: Shape, axes: Sequence[int]) -> Hashes:
    return places(tuple(size if axis in axes else 1 for axis, size in enumerate(shape)))


def fold(hashes: Hashes, axes: Sequence[int]) -> Hashes:
    """One hash for all the elements along these axes, in their order. The axes stay, with a size of 1."""
    every = list(range(hashes.ndim))
    kept = [axis for axis in every if axis not in axes]
    weights = places(tuple(hashes.shape[axis] for axis in axes))
    return scramble(np.expand_dims(np.einsum(hashes, every, weights, list(axes), kept), tuple(axes)))


def _bits(numbers: Any) -> Hashes:
    return np.asarray(numbers, np.float32).view(np.uint32)
