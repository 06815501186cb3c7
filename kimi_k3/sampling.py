"""Choosing the next token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray


def sample(
    logits: Float[Array, "vocabulary"], key: PRNGKeyArray, temperature: float = 0.0, top_p: float = 1.0
) -> Int[Array, ""]:
    """The best token at temperature 0; otherwise a draw from the fewest tokens that hold `top_p` of the mass.

    Each token gets the same noise from a key whatever the logits, so similar models tend to draw the same one.
    """

    def nucleus(logits: Float[Array, "vocabulary"]) -> Float[Array, "vocabulary"]:
        order = jnp.argsort(-logits)
        mass = jax.nn.softmax(logits[order])
        kept = (jnp.cumsum(mass) - mass < top_p).at[0].set(True)
        return logits.at[order].set(jnp.where(kept, logits[order], -jnp.inf))

    def draw() -> Int[Array, ""]:
        scaled = (logits - logits.max()) / temperature
        return jax.random.categorical(key, jax.lax.cond(top_p < 1, nucleus, lambda whole: whole, scaled))

    return jax.lax.cond(temperature < jnp.finfo(logits.dtype).tiny, lambda: jnp.argmax(logits), draw)
