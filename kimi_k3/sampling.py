"""Choosing the next token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray


def sample(
    logits: Float[Array, "vocabulary"], key: PRNGKeyArray, temperature: float = 0.0, top_p: float = 1.0
) -> Int[Array, ""]:
    """The best token at temperature 0; otherwise a draw from the fewest tokens that hold `top_p` of the mass.

    `temperature` and `top_p` are static under `jax.jit`.
    """
    if temperature < jnp.finfo(logits.dtype).tiny:
        return jnp.argmax(logits)
    logits = (logits - logits.max()) / temperature
    if top_p >= 1:
        return jax.random.categorical(key, logits)
    order = jnp.argsort(-logits)
    mass = jax.nn.softmax(logits[order])
    kept = (jnp.cumsum(mass) - mass < top_p).at[0].set(True)
    return order[jax.random.categorical(key, jnp.where(kept, logits[order], -jnp.inf))]
