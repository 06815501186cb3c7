"""Launching a Pallas kernel, and reading and writing tiles of its arrays. A tile's sides are powers of two."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from kimi_k3.kernels import target
from kimi_k3.kernels.fusion import apart

TRITON = "jax.experimental.pallas.triton"  # which JAX 0.12 no longer has
triton: Any = importlib.import_module(TRITON) if importlib.util.find_spec(TRITON) else None
CAN_LAUNCH = hasattr(triton, "CompilerParams")  # which the oldest JAX lacks
LEAST_SIDE = 16  # of a tile that the tensor cores multiply


class Span(NamedTuple):
    """Along one axis, the tile with this number among tiles of this size."""

    number: Any
    size: int


class Run(NamedTuple):
    """Along one axis, a tile that may begin anywhere. If it has a `stop`, that counts as the array's edge."""

    start: Any
    size: int
    stop: Any = None


class Schedule(NamedTuple):
    warps: int
    stages: int = 1  # of a loop's loads that are under way at once


def launch(
    kernel: Callable[..., None], grid: tuple[int, ...], results: Any, schedule: Schedule, **options: Any
) -> Callable[..., Any]:
    """Each program of the grid is given all the arrays whole: the arguments, and then the results."""
    compiler = triton.CompilerParams(num_warps=schedule.warps, num_stages=schedule.stages)
    return pl.pallas_call(kernel, results, grid=grid, compiler_params=compiler, interpret=is_interpreted(), **options)


def is_interpreted() -> bool:
    return target.platform() != "gpu"


def settled(values: Array) -> Array:
    """For a product that is added to another. Interpreted, XLA could fuse either with the sum, as the grid varies."""
    return apart(values, everywhere=True) if is_interpreted() else values


def is_hopper() -> bool:
    """Its programs have 227 kB of shared memory. Every other GPU is given tiles that fit in 99 kB."""
    return target.capability() == (9, 0)


def assemble(program: str, constraints: str, dtype: Any, *arguments: Array, pack: int = 1) -> Array:
    """Run PTX on `pack` elements at a time. The interpreter cannot."""
    results = [jax.ShapeDtypeStruct(arguments[0].shape, dtype)]
    [result] = triton.elementwise_inline_asm(
        program, args=arguments, constraints=constraints, pack=pack, result_shape_dtypes=results
    )
    return result


def exp2(x: Array, factor: Array, offset: Array) -> Array:
    """`2^(x * factor + offset)`, in two instructions where Triton would take six."""
    if is_interpreted():
        return jnp.exp2(x * factor + offset)
    program = "fma.rn.f32 $0, $1, $2, $3; ex2.approx.ftz.f32 $0, $0;"
    return assemble(program, "=f,f,f,f", jnp.float32, *jnp.broadcast_arrays(x, factor, offset))


def padded(x: Array, axis: int, size: int) -> Array:
    return jnp.pad(x, [(0, (size - x.shape[axis]) * (number == axis)) for number in range(x.ndim)])


def side(size: int, most: int | None = None) -> int:
    """The least side that covers `size`, or else `most`."""
    whole = max(LEAST_SIDE, pl.next_power_of_2(size))
    return min(whole, most or whole)


def divide(value: Array, divisor: int) -> Array:
    """Of an int32 that is not negative. `//` would take several instructions more."""
    return jax.lax.div(value, jnp.int32(divisor))


def count_up(size: int) -> Array:
    """In int32, even where a float64 run beside this one has made JAX's integers 64 bits wide."""
    return jnp.arange(size, dtype=jnp.int32)


def read(ref: Any, *index: Span | Run | Any) -> Array:
    """What lies past an edge of the array is zero."""
    view, mask = _view(ref, index)
    return triton.load(view, mask=mask, other=None if mask is None else jnp.zeros((), ref.dtype))


def write(ref: Any, *index: Span | Run | Any, values: Array) -> None:
    view, mask = _view(ref, index)
    triton.store(view, values.astype(ref.dtype), mask=mask)


def gather(ref: Any, rows: Array, columns: Span) -> Array:
    """A tile of a matrix whose rows may lie anywhere in it."""
    places = columns.number * columns.size + count_up(columns.size)[None]
    view = ref.at[rows[:, None], places]
    if ref.shape[1] % columns.size == 0:
        return triton.load(view)
    is_inside = jnp.broadcast_to(places < ref.shape[1], (len(rows), columns.size))
    return triton.load(view, mask=is_inside, other=jnp.zeros((), ref.dtype))


def scatter(ref: Any, row: Array, columns: Array, values: Array, mask: Array) -> None:
    """The interpreter writes back what it read where the mask is false, so those places are moved out of the row."""
    columns = jnp.where(mask, columns, ref.shape[1])
    triton.store(ref.at[jnp.full(columns.shape, row, jnp.int32), columns], values.astype(ref.dtype), mask=mask)


def _view(ref: Any, index: tuple[Span | Run | Any, ...]) -> tuple[Any, Array | None]:
    parts = [_as_run(part, length) for part, length in zip(index, ref.shape, strict=True)]
    runs = [part for part in parts if isinstance(part, Run)]
    shape, mask = tuple(run.size for run in runs), None
    for axis, run in enumerate(runs):
        if run.stop is not None:
            inside = run.start + jax.lax.broadcasted_iota(jnp.int32, shape, axis) < run.stop
            mask = inside if mask is None else mask & inside
    slices = (pl.ds(jnp.int32(part.start), part.size) if isinstance(part, Run) else jnp.int32(part) for part in parts)
    return ref.at[tuple(slices)], mask


def _as_run(part: Span | Run | Any, length: int) -> Run | Any:
    if not isinstance(part, Span):
        return part
    return Run(part.number * part.size, part.size, length if length % part.size else None)
