"""One product for every format and back end, so that the model never asks about either."""

import dataclasses
from typing import TypeVar

import jax
from absl import logging
from jaxtyping import Array, Float

from kimi_k3.kernels import cpu, gpu, plain
from kimi_k3.kernels.formats import MXFP4, PLAIN, Dense, Int8, Matrix

TUNED = Dense | Int8 | MXFP4  # the formats that the CPU's and the GPU's kernels know; plain JAX multiplies any other

Tree = TypeVar("Tree")


def matmul(x: Float[Array, "tokens columns"], matrix: Matrix) -> Float[Array, "tokens rows"]:
    """`x @ matrix.T`, accumulated in float32 or wider, and returned in the type of `x`."""
    if x.shape[-1] != matrix.shape[-1]:
        raise ValueError(f"cannot multiply activations {x.shape} by a matrix {matrix.shape}")
    kernels = matrix.kernels if isinstance(matrix, TUNED) else PLAIN
    multiply = {PLAIN: plain.multiply, gpu.CUDA: gpu.multiply}.get(kernels, cpu.multiply)
    return multiply(x, matrix).astype(x.dtype)


def with_kernels(weights: Tree, kernels: str) -> Tree:
    """The same weights, with every matrix multiplied by `kernels`."""
    return jax.tree.map(
        lambda node: dataclasses.replace(node, kernels=kernels) if isinstance(node, Matrix) else node,
        weights,
        is_leaf=lambda node: isinstance(node, Matrix),
    )


def choose_kernels(platform: str) -> str:
    """The fastest kernels for a JAX platform. Warns when a CPU has to do without its own."""
    if platform != "cpu":
        return gpu.CUDA if platform == "gpu" else PLAIN
    try:
        return cpu.instruction_sets()[0]
    except cpu.UnavailableError as reason:
        logging.warning("Using plain JAX, which is many times slower than the CPU kernels, because %s.", reason)
        return PLAIN
