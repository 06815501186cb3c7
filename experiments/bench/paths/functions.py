"""A researcher's functions, in every layer. Each is so cheap that what it adds is the cost of having one at all."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kimi_k3 import Capture, Config, Edit, LowRank, Replay, Scores, StatefulPolicy, WeightEdit, weigh
from kimi_k3.experiments.training.lora import Lora
from kimi_k3.experiments.training.options import RANK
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


def by_input(config: Config, scores: Scores) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
    assert scores.input is not None
    _, ids = jax.lax.top_k(scores.selection + 1e-3 * scores.input[:, :1] * scores.affinity, config.moe.top_k)
    return ids, weigh(config, scores, ids)


def counting(config: Config, scores: Scores, uses: Float[Array, "experts"]) -> tuple[Array, Array, Array]:
    _, ids = jax.lax.top_k(scores.selection + 1e-6 * uses, config.moe.top_k)
    return ids, weigh(config, scores, ids), uses.at[ids[0]].add(1)


def with_input(value: Float[Array, "tokens width"], at: At) -> Float[Array, "tokens width"]:
    return value + 0.01 * at.values["mlp_in"]


def loss(logits: Float[Array, "vocabulary"], target: Array, position: Array) -> Float[Array, ""]:
    return jax.nn.logsumexp(logits) - logits[target]


@functools.lru_cache(1)
def adapter(config: Config) -> list[LowRank]:
    """Of rank 16, on every attention and shared-expert matrix."""
    lora = Lora(config, adapted_matrices(config), RANK, RANK)
    return lora.edits([{"a": stacks["a"], "b": stacks["b"] + 1e-4} for stacks in lora.initial(seed=0)])


def adapted_matrices(config: Config) -> tuple[str, ...]:
    return "layers.*.self_attn.*", *["layers.*.shared_experts.*"] * bool(config.moe.shared_experts)


def replay(config: Config, tokens: int = 4096) -> Replay:
    """Of routes that are drawn at random."""
    shape = len(config.moe_layers), tokens, config.moe.top_k
    firsts = np.random.default_rng(0).integers(config.moe.fewest_experts, size=(*shape[:2], 1))
    ids = (firsts + np.arange(shape[2])) % config.moe.fewest_experts
    return Replay(SimpleNamespace(expert_ids=ids, expert_weights=np.ones(shape)))


EDIT = Edit("mlp_out", nudge)

Options = Callable[[Config, int], dict[str, Any]]  # of a call, for a model and a number of prompts

# By the last part of a path's name: the end of its title, and the call's options.
FUNCTIONS: dict[str, tuple[str, Options]] = {
    "edit": ("with an edit in every layer", lambda *_: {"edits": [EDIT]}),
    "capture": ("with a capture in every layer", lambda *_: {"capture": [Capture("mlp_out")]}),
    "reduce": ("with a reduced capture in every layer", lambda *_: {"capture": [Capture("mlp_out", reduce=norms)]}),
    "policy": ("with a policy function", lambda *_: {"policy": without_bias}),
    "reads": ("with an edit that reads a site", lambda *_: {"edits": [Edit("mlp_out", with_input, reads=["mlp_in"])]}),
    "input": ("with a policy that reads the router's input", lambda *_: {"policy": by_input}),
    "stateful": (
        "with a policy that has a state",
        lambda config, _: {"policy": StatefulPolicy(counting, np.zeros(config.moe.experts, np.float32))},
    ),
    "replay": ("with replayed routes", lambda config, _: {"policy": replay(config)}),
    "adapter": ("with a LoRA", lambda config, _: {"edits": adapter(config)}),
    "weight_edit": (
        "with an edit of each layer's output projection",
        lambda *_: {"edits": [WeightEdit("layers.*.self_attn.o_proj", lambda weight, name: 0.99 * weight)]},
    ),
}
# Likewise for a batch.
FOR_EACH_PROMPT: dict[str, tuple[str, Options]] = {
    "own_edits": (
        "each with an edit of its own",
        lambda config, prompts: {
            "edits": [
                [Edit.add(f"mlp_out@{n % config.layers}", np.full(config.width, 0.01 * n))] for n in range(prompts)
            ]
        },
    )
}
