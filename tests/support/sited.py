"""Edits of every site, and `forward` as the truth for them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from tiny import DATA

from kimi_k3 import Edit, forward
from kimi_k3.offload import load_weights
from kimi_k3.site_table import site_table


@functools.cache
def in_memory(name="k3-tiny", kernels="jax"):
    return load_weights(DATA / name, kernels=kernels)


def sites(config, but=()):
    return [name for name, site in site_table(config).items() if site.layers and name not in but]


def nudge(value, at):
    """Not linear, and different for each layer, position and token."""
    shift = jnp.sin(at.layer + 0.7 * at.positions + at.tokens).reshape(-1, *[1] * (value.ndim - 1))
    return value * (1 + 0.05 * shift * jnp.tanh(value))


def every_edit(config):
    swap = Edit("expert_ids", lambda ids, at: jnp.where(at.positions[:, None] % 5 == 0, ids[:, ::-1], ids))
    return [
        swap,
        *(Edit(name, nudge) for name in sites(config, but=("mla_pattern", "kda_state", "expert_ids", "lens"))),
    ]


def assert_agree(actual, desired, tolerance=1e-4):
    """Each array within a share of its norm."""
    assert sorted(actual) == sorted(desired)
    for key, array in desired.items():
        assert actual[key].shape == array.shape, key
        assert np.linalg.norm(actual[key] - array) <= tolerance * np.linalg.norm(array) + 1e-9, key


def true_gradients(name, ids, metric, shapes, edits=(), **options):
    """By `jax.grad` of `forward`, with an edit that adds zeros at each site."""
    config, weights = in_memory(name)

    def run(zeros):
        probes = [Edit(key, lambda value, at, own=own: value + own) for key, own in zeros.items()]
        return metric(forward(config, weights, ids, edits=[*edits, *probes], **options).logits)

    return jax.value_and_grad(run)({key: jnp.zeros(shape) for key, shape in shapes.items()})
