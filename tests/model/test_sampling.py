import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import close

from kimi_k3 import sample

SHARES = np.array([0.1, 0.5, 0.15, 0.25])


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (0, 1, [0, 1, 0, 0]),
        (1, 1, SHARES),
        (0.5, 1, SHARES**2),
        (1, 0.7, [0, 2, 0, 1]),
        (1, 1e-60, [0, 1, 0, 0]),
        (1e-30, 1, [0, 1, 0, 0]),
    ],
)
def test_the_distribution(temperature, top_p, weights):
    keys = jax.random.split(jax.random.key(0), 20_000)
    draws = jax.jit(jax.vmap(lambda key: sample(jnp.log(SHARES), key, temperature, top_p)))(keys)
    close(np.bincount(draws, minlength=4) / len(keys), np.divide(weights, np.sum(weights)), 0.01)
