"""One product for every format and back end, so that the model never asks about either."""

import dataclasses
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kimi_k3.kernels import plain
from kimi_k3.kernels.formats import MXFP4, Adapted, Dense, Int8, Matrix, Window, base_of
from kimi_k3.kernels.fusion import apart
from kimi_k3.kernels.kernel_set import PLAIN, Kernels

TUNED = Dense | Int8 | MXFP4  # the formats that the CPU's and the GPU's kernels know; plain JAX multiplies any other

Tree = TypeVar("Tree")


def matmul(x: Float[Array, "tokens columns"], matrix: Matrix) -> Float[Array, "tokens rows"]:
    """`x @ matrix.T`, accumulated in float32 or wider, and returned in the type of `x`."""
    return matmuls(x, matrix)[0]


def matmuls(x: Float[Array, "tokens columns"], *matrices: Matrix | None) -> list[Any]:
    """The products of one input with several matrices, which the CPU's kernels take in one call. None gives None."""
    present = [matrix for matrix in matrices if matrix is not None]
    for matrix in present:
        if x.shape[-1] != matrix.shape[-1]:
            raise ValueError(f"cannot multiply activations {x.shape} by a matrix {matrix.shape}")
    sets = set(map(kernels_of, present))
    if any(isinstance(matrix, Adapted) for matrix in present):
        products = (product for product in _adapted_products(x, present))
    elif len(sets) > 1:
        products = (matmul(x, matrix) for matrix in present)
    elif any(kernels.multiply for kernels in sets):
        products = (product for product in _tuned_products(x, present))
    else:
        products = (plain.multiply(x, matrix) for matrix in present)
    return [None if matrix is None else next(products).astype(x.dtype) for matrix in matrices]


def matmul_by_head(
    x: Float[Array, "tokens heads inputs"], matrix: Matrix, part: range, transposed: bool = False
) -> Float[Array, "tokens heads outputs"]:
    """Each head owns an equal run of the matrix's rows. Multiply its `x` by `part` of them, or by their transpose."""
    multiply = _tuned_by_head if kernels_of(base_of(matrix)).multiply_by_head else plain.multiply_by_head
    return with_factors_by_head(multiply, x, matrix, part, transposed)


def with_factors_by_head(
    multiply: Callable[..., Array], x: Array, matrix: Matrix | Adapted, part: range, transposed: bool
) -> Array:
    """`multiply` is a product by head that knows no factors. The heads share `a`, and each has its rows of `b`."""
    product = multiply(x, base_of(matrix), part, transposed)
    if not isinstance(matrix, Adapted):
        return product

    def by_a(values: Array) -> Array:
        a = Dense(matrix.a.T if transposed else matrix.a, matrix.kernels)
        return matmul(values.reshape(-1, values.shape[-1]).astype(x.dtype), a).reshape(*x.shape[:2], -1)

    b = Dense(matrix.b, matrix.kernels)
    change = by_a(multiply(x, b, part, True)) if transposed else multiply(by_a(x), b, part, False)
    return _added(product, change)


def _adapted_products(x: Float[Array, "tokens columns"], matrices: list[Any]) -> list[Float[Array, "tokens rows"]]:
    """All the first factors are one more matrix, beside the bases."""
    adapted = {place: matrix for place, matrix in enumerate(matrices) if isinstance(matrix, Adapted)}
    firsts = [matrix.a for matrix in adapted.values()]
    *products, lows = matmuls(x, *map(base_of, matrices), Dense(jnp.concatenate(firsts), matrices[0].kernels))
    each = jnp.split(lows, list(accumulate(map(len, firsts[:-1]))), axis=1)
    for (place, matrix), low in zip(adapted.items(), each, strict=True):
        products[place] = _added(products[place], matmul(low, Dense(matrix.b, matrix.kernels)))
    return products


def _added(product: Array, change: Array) -> Array:
    """Kept apart, so that a change of zero leaves the bits of what follows."""
    return apart(product + change.astype(product.dtype))


def kernels_of(matrix: Matrix) -> Any:
    return matrix.kernels if isinstance(matrix, TUNED) else PLAIN


@jax.custom_vjp
def _tuned_products(x: Float[Array, "tokens columns"], matrices: list[Matrix]) -> list[Float[Array, "tokens rows"]]:
    """Its gradient is a transposed product. That of the GPU's split into bf16 would have only bf16's precision."""
    return kernels_of(matrices[0]).multiply(x, matrices)


def _products_gradient(given: tuple[Array, list[Matrix]], gradients: list[Array]) -> tuple[Array, list[Any]]:
    x, matrices = given
    narrow = [gradient.astype(x.dtype) for gradient in gradients]  # exactly, since `matmuls` returns that type
    first, *others = map(kernels_of(matrices[0]).multiply_transposed, narrow, matrices)
    of_weights = [
        _weights_gradient(matrix, partial(_outer_product, gradient, x))
        for matrix, gradient in zip(matrices, narrow, strict=True)
    ]
    return sum(others, first).astype(x.dtype), of_weights


def _outer_product(gradient: Float[Array, "tokens rows"], x: Float[Array, "tokens columns"]) -> Array:
    return jnp.dot(gradient.T, x.astype(gradient.dtype), precision="highest", preferred_element_type=jnp.float32)


_tuned_products.defvjp(lambda *given: (_tuned_products(*given), given), _products_gradient)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _tuned_by_head(x: Array, matrix: Matrix, part: range, transposed: bool) -> Array:
    return kernels_of(matrix).multiply_by_head(x, matrix, part, transposed)


def _by_head_gradient(part: range, transposed: bool, given: tuple[Array, Matrix], gradient: Array) -> tuple[Array, Any]:
    x, matrix = given
    definition = partial(plain.multiply_by_head, x, part=part, transposed=transposed)
    of_weights = _weights_gradient(matrix, lambda: jax.vjp(definition, matrix)[1](gradient)[0].values)
    of_input = kernels_of(matrix).multiply_by_head(gradient, matrix, part, not transposed)
    return of_input.astype(x.dtype), of_weights


_tuned_by_head.defvjp(lambda x, matrix, *rest: (_tuned_by_head(x, matrix, *rest), (x, matrix)), _by_head_gradient)


def _weights_gradient(matrix: Matrix, compute: Any) -> Any:
    """Only weights that are an array of floats have one."""
    if not isinstance(matrix, Dense) or isinstance(matrix.values, Window):
        return None
    return dataclasses.replace(matrix, values=compute().astype(matrix.values.dtype))


def with_kernels(weights: Tree, kernels: Kernels) -> Tree:
    """The same weights, with every matrix multiplied by `kernels`."""
    return jax.tree.map(
        lambda node: dataclasses.replace(node, kernels=kernels) if isinstance(node, Matrix) else node,
        weights,
        is_leaf=lambda node: isinstance(node, Matrix),
    )
