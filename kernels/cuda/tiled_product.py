"""The product as a kernel of our own. It decodes packed weights in the registers that feed the tensor cores.

Each tile of rows meets one matrix of a stack, so one call multiplies many experts. A row's bits depend on the
`Tiling`'s columns and parts alone, and never on the other rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int, UInt8

from kimi_k3.kernels import formats
from kimi_k3.kernels.cuda import terms
from kimi_k3.kernels.cuda.terms import Terms
from kimi_k3.kernels.cuda.tiles import LEAST_SIDE, Schedule, Span, assemble, is_interpreted, launch, read, side, write
from kimi_k3.kernels.cuda.widening import Paired, Widened
from kimi_k3.kernels.formats import GROUP, MXFP4, Dense, Matrix


class Tiling(NamedTuple):
    rows: int  # of the input
    outputs: int
    columns: int  # at a time; fewer if the weights take more room
    schedule: Schedule
    parts: int = 1  # of the columns, each summed by a program of its own


def multiply(
    x: Terms | Paired,
    stack: Matrix | Widened,
    count: int,
    owners: Int[Array, "tiles"] | None,
    tiling: Tiling,
    finish: Callable[[Array], list[Array]] = lambda sums: [sums],
    transposed: bool = False,
) -> list[Float[Array, "parts rows outputs"]]:
    """Tile t of `x` times matrix `owners[t]` of the stack, put through `finish`.

    Float32 weights are cut to `count` terms. A tile whose owner is negative is left unwritten. Without `owners`, all
    tiles meet the first matrix. Only a `Widened` stack without scales can be `transposed`.
    """
    is_packed, (_, outputs, columns) = isinstance(stack, MXFP4), stack.shape
    outputs, columns = (columns, outputs) if transposed else (outputs, columns)
    x, row_scales = ([x.halves], x.scales) if isinstance(x, Paired) else (x, None)
    halves = 1 if row_scales is None else 2
    weights = _terms_of(stack, count)
    weight_bytes = pl.next_power_of_2(len(weights)) * (weights[0].dtype.itemsize if tiling.columns > 64 else 1)
    width = side(max(GROUP, columns), max(LEAST_SIDE, tiling.columns // weight_bytes))
    size, steps = side(outputs, tiling.outputs), pl.cdiv(columns, width)
    parts = max(number for number in range(1, tiling.parts + 1) if steps % number == 0)
    # A byte of MXFP4 holds an even and an odd column. They are multiplied apart, which is quicker than interleaving.
    inputs = [rearrange(term, "rows (bytes nibble) -> nibble rows bytes", nibble=1 + is_packed) for term in x]
    order = -1 if owners is None else 1  # programs that run together share a tile of the larger array

    def kernel(inputs: list[Any], row_scales: Any, weights: list[Any], scales: Any, owners: Any, *results: Any) -> None:
        own, rows = map(Span, (pl.program_id(0), pl.program_id(1))[::order], (size, tiling.rows))
        owner, part = 0 if owners is None else owners[rows.number], pl.program_id(2)

        def add(step: Array, sums: Array) -> Array:
            span = Span(part * (steps // parts) + step, width >> is_packed)
            codes = [read(term, owner, span, own).T if transposed else read(term, owner, own, span) for term in weights]
            if not is_packed:
                left = [term.astype(inputs[0].dtype) for term in codes]
                return terms.dot(left, [read(term, 0, rows, span) for term in inputs], (1, 1), sums)
            powers = _e8m0(read(scales, owner, own, Span(span.number, width // GROUP)))
            for nibble in 0, 1:
                right = [read(term, nibble, rows, span) for term in inputs]
                sums = terms.dot([_e2m1(codes[0], nibble) * powers], right, (1, 1), sums)
            return sums

        @pl.when(owner >= 0)
        def _() -> None:
            sums = jax.lax.fori_loop(0, steps // parts, add, jnp.zeros((own.size, rows.size), jnp.float32))
            tokens = Span(rows.number, rows.size // halves)
            if row_scales is not None:  # the halves have had sums of their own, since the tensor cores truncate
                sums = sums.reshape(own.size, tokens.size, 2).sum(axis=2) * read(row_scales, tokens)
            if scales is not None and not is_packed:
                sums *= read(scales, owner, own)[:, None]
            for result, values in zip(results, finish(sums), strict=True):
                write(result, part, tokens, own, values=values.T)

    results = jax.eval_shape(finish, jax.ShapeDtypeStruct((parts, len(x[0]) // halves, outputs), jnp.float32))
    grid = *(pl.cdiv(outputs, size), pl.cdiv(len(x[0]), tiling.rows))[::order], parts
    call = launch(kernel, grid, results, tiling.schedule, name="multiply")
    return list(call(inputs, row_scales, weights, None if isinstance(stack, Dense) else stack.scales, owners))


def _terms_of(stack: Matrix | Widened, count: int) -> list[Array]:
    if isinstance(stack, Widened):
        return stack.terms
    stored: Any = stack.values if isinstance(stack, Dense) else stack.codes
    return terms.split(stored)[:count] if stored.dtype == jnp.float32 else [stored]


def _e8m0(scales: UInt8[Array, "outputs groups"]) -> Float[Array, "outputs bytes"]:
    """Each byte's scale in bf16. It is bf16's own exponent, but for 2^-127 and NaN, which need a fraction."""
    bits = scales.astype(jnp.uint16) << 7
    powers = jax.lax.bitcast_convert_type(jnp.where((scales == 0) | (scales == 255), bits + 64, bits), jnp.bfloat16)
    return jnp.broadcast_to(powers[..., None], (*scales.shape, GROUP // 2)).reshape(len(scales), -1)


def _e2m1(codes: UInt8[Array, "..."], nibble: int) -> Float[Array, "..."]:
    """The low or the high nibbles, in bf16.

    On a GPU, a multiplication and a mask move two nibbles' bits to where bf16 has its sign, the end of its exponent
    and the start of its fraction. That is the value times 2^-126, which is then undone.
    """
    if is_interpreted():
        return formats.e2m1(codes >> 4 * nibble & 15).astype(jnp.bfloat16)
    steps = "".join(
        f"""prmt.b32 ${result}, $2, 0, {two_bytes};
        and.b32 ${result}, ${result}, {0x000F000F << 4 * nibble};
        mul.lo.u32 ${result}, ${result}, {0x1040 >> 4 * nibble};
        and.b32 ${result}, ${result}, 0x81c081c0;
        fma.rn.bf16x2 ${result}, ${result}, up, zero;"""
        for result, two_bytes in enumerate((0x4140, 0x4342))
    )
    program = f"{{ .reg .b32 up, zero; mov.b32 up, 0x7e807e80; mov.b32 zero, 0x80008000; {steps} }}"
    return assemble(program, "=&r,=&r,r", jnp.bfloat16, codes, pack=4)
