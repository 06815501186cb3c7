"""Users' functions, each beside some that differ a little. `data/evidence.json` has what jax 0.5.0 made of them."""

import jax
import jax.numpy as jnp
import numpy as np
from tiny import quiet

from kimi_k3 import Edit, TopK, weigh
from kimi_k3.offload.identity.functions import spec_evidence

VECTOR = np.linspace(-1, 1, 56, dtype=np.float32)
NUDGED = np.where(np.arange(56) == 9, np.nextafter(VECTOR, 2, dtype=np.float32), VECTOR)
TABLE = np.arange(9 * 32).reshape(9, 32) % 7 / 50


def policy(rank=lambda scores: scores.affinity, scale=0.9):
    def choose(config, scores):
        _, chosen = jax.lax.top_k(rank(scores), config.moe.top_k)
        return chosen, scale * weigh(config, scores, chosen)

    return choose


def without(layer):
    def choose(config, scores):
        chosen, weights = TopK()(config, scores)
        return chosen, jnp.where(scores.layer == layer, 0, weights.at[:, -1].set(0))

    return choose


def biased(table):
    return policy(lambda scores: jnp.log(scores.affinity) + jnp.asarray(table)[scores.layer])


def edit(function, site="mlp_out@2-3"):
    return Edit(site, function)


def steer(vector=VECTOR, test=lambda positions: positions > 5000):
    return edit(lambda value, at: jnp.where(test(at.positions)[:, None], value + vector, value))


def noise(seed):
    def draw(position):
        return jax.random.normal(jax.random.fold_in(jax.random.key(seed), position), (56,))

    return edit(lambda value, at: value + 0.1 * jax.vmap(draw)(at.positions))


def smooth(activation, epsilon):
    def function(value, at):
        normed = value / jnp.sqrt(jnp.mean(value**2, axis=-1, keepdims=True) + epsilon)
        return activation(normed) @ np.outer(VECTOR, VECTOR) + jax.nn.softmax(jnp.sort(value)[:, ::-1])

    return edit(jax.jit(function))


def looped(steps, rate):
    return edit(lambda value, at: jax.lax.fori_loop(0, steps, lambda _, x: x + rate * jnp.tanh(x), value))


# The first of each list is the one that was stored.
FAMILIES = {
    "policy": [policy(), policy(scale=0.900001), policy(lambda scores: scores.selection)],
    "layer": [without(2), without(3), without(1)],
    "table": [biased(TABLE), biased(TABLE[::-1])],
    "steer": [
        steer(),
        steer(NUDGED),
        steer(test=lambda positions: positions > 5001),
        steer(test=lambda positions: positions >= 5000),
        steer(test=lambda positions: (positions > 5000) | (positions == 777)),
    ],
    "sign": [edit(lambda value, at: value + 1e-4 * VECTOR), edit(lambda value, at: value - 1e-4 * VECTOR)],
    "column": [edit(lambda value, at: value.at[:, 0].set(0)), edit(lambda value, at: value.at[:, 1].set(0))],
    "clip": [edit(lambda value, at: jnp.clip(value, -500, 500)), edit(lambda value, at: jnp.clip(value, -600, 600))],
    "noise": [noise(7), noise(8)],
    "smooth": [smooth(jax.nn.gelu, 1e-6), smooth(jax.nn.silu, 1e-6), smooth(jax.nn.gelu, 1e-7)],
    "loop": [looped(3, 0.1), looped(4, 0.1), looped(3, 0.100001)],
    "ids": [edit(lambda ids, at: (ids + 1) % 32, "expert_ids"), edit(lambda ids, at: (ids - 1) % 32, "expert_ids")],
    "beside a ready one": [
        [edit(lambda value, at: value * (1 + 0.1 * at.layer)), Edit.add("final", vector)] for vector in (VECTOR, NUDGED)
    ],
}


def spec_of(runtime, function):
    if callable(function):
        return runtime.spec.with_policy(runtime.config, function)
    return runtime.spec.with_edits(runtime.config, function, runtime.settings.chunk_rows)


def evidence_of(function):
    runtime = quiet(kernels="jax", device="cpu").runtime
    return spec_evidence(runtime.config, spec_of(runtime, function))
