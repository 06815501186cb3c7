"""The small operations that every part of the model uses.

Numerics follow the activations: whatever type the stream has, norms, gates and sums are taken in
float32 or wider and handed back in that type.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from kimi_k3.config import Config
from kimi_k3.kernels import PLAIN, Kernels, Matrix, matmul, matmuls, target


def widen(x: Float[Array, "..."]) -> Float[Array, "..."]:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def by_row(flags: Bool[Array, "rows"], like: Array) -> Array:
    return flags.reshape(-1, *[1] * (like.ndim - 1))


def einsum(*operands_and_pattern: Any) -> Array:
    """`einops.einsum` at full precision, which is not JAX's default on a GPU."""
    with jax.default_matmul_precision("highest"):
        return einops.einsum(*operands_and_pattern)


def top_k(values: Float[Array, "*rows count"], k: int) -> Int[Array, "*rows k"]:
    """The places of the k largest, the best first. `lax.top_k` is a custom call, which not every back end has."""
    if target.platform() in target.FULL:
        return jax.lax.top_k(values, k)[1]
    return jnp.argsort(-values, axis=-1, stable=True)[..., :k].astype(jnp.int32)


def tuned(kernel: Callable[..., Any] | None, definition: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """`definition(*arguments)`, by the kernel if there is one, which takes `options` too.

    Its gradient is the definition's.
    """
    if kernel is None:
        return definition(*arguments)
    call = jax.custom_vjp(lambda *given: kernel(*given, **options))
    call.defvjp(lambda *given: (call(*given), given), lambda given, grad: jax.vjp(definition, *given)[1](grad))
    return call(*arguments)


def rms_norm(
    x: Float[Array, "*rows width"], gain: Float[Array, "width"], eps: float, kernels: Kernels = PLAIN
) -> Float[Array, "*rows width"]:
    def definition(x: Array, gain: Array) -> Array:
        wide = widen(x)
        return (gain * wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + eps)).astype(x.dtype)

    return tuned(kernels.rms_norm, definition, x, gain, eps=eps)


def activate(config: Config, gate: Float[Array, "..."], up: Float[Array, "..."]) -> Float[Array, "..."]:
    """SiTU, `a tanh(g / a) sigmoid(g) * b tanh(u / b)`. Without the caps a and b it is `silu(g) * u`."""

    def capped(x: Float[Array, "..."], cap: float | None) -> Float[Array, "..."]:
        return x if cap is None else cap * jnp.tanh(x / cap)

    gate_cap, up_cap = config.situ_caps or (None, None)
    g, u = widen(gate), widen(up)
    return (capped(g, gate_cap) * jax.nn.sigmoid(g) * capped(u, up_cap)).astype(gate.dtype)


@register_dataclass
@dataclass(frozen=True)
class MLPWeights:
    gate: Matrix
    up: Matrix
    down: Matrix


def mlp(config: Config, weights: MLPWeights, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
    return matmul(gated(config, weights, x), weights.down)


def gated(config: Config, weights: MLPWeights, x: Float[Array, "tokens width"]) -> Float[Array, "tokens inner"]:
    return activate(config, *matmuls(x, weights.gate, weights.up))
