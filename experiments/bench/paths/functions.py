"""A researcher's functions, in every layer. Each is so cheap that what it adds is the cost of having one at all."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimi_k3 import Capture, Config, Edit, Scores, weigh
from kimi_k3.sites import At


def nudge(value: Float[Array, "tokens width"], at: At) -> Float[Array, "tokens width"]:
    return value + 0.01


def norms(value: Float[Array, "tokens width"], at: At) -> Float[Array, "tokens"]:
    return jnp.linalg.norm(value, axis=-1)


def without_bias(config: Config, scores: Scores) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
    _, ids = jax.lax.top_k(scores.affinity, config.moe.top_k)
    return ids, weigh(config, scores, ids)


def last_logit(logits: Float[Array, "tokens vocabulary"]) -> Float[Array, ""]:
    return logits[-1, 0]


EDIT = Edit("mlp_out", nudge)

# By the last part of a path's name: the end of its title, and the call's options.
FUNCTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "edit": ("with an edit in every layer", {"edits": [EDIT]}),
    "capture": ("with a capture in every layer", {"capture": [Capture("mlp_out")]}),
    "reduce": ("with a reduced capture in every layer", {"capture": [Capture("mlp_out", reduce=norms)]}),
    "policy": ("with a policy function", {"policy": without_bias}),
}
