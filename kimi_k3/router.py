"""The router: it scores every expert, and a policy chooses among them."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.kernels import Matrix, matmul
from kimi_k3.ops import widen


@register_dataclass
@dataclass(frozen=True)
class RouterWeights:
    gate: Matrix
    bias: Float[Array, "experts"]


@register_dataclass
@dataclass(frozen=True)
class Scores:
    affinity: Float[Array, "tokens experts"]  # what a chosen expert is weighted by
    selection: Float[Array, "tokens experts"]  # affinity plus bias: what experts are ranked by


@register_dataclass
@dataclass(frozen=True)
class Routing:
    ids: Int[Array, "tokens k"]  # the best first
    weights: Float[Array, "tokens k"]
    scores: Scores


Policy = Callable[[Config, Scores], tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]]


@dataclass(frozen=True)
class TopK:
    """The k best experts, weighted as the model itself would with that k. None is the config's k."""

    k: int | None = None

    def count(self, config: Config) -> int:
        k = config.moe.top_k if self.k is None else self.k
        if not 1 <= k <= config.moe.experts:
            raise K3Error(f"top_k must be from 1 to {config.moe.experts}, this model's number of experts, not {k}.")
        return k

    def __call__(self, config: Config, scores: Scores) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        k = self.count(config)
        _, ids = jax.lax.top_k(scores.selection, k)
        weights = jnp.take_along_axis(scores.affinity, ids, axis=-1)
        if config.moe.renormalize and k > 1:
            weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
        return ids, config.moe.scaling * weights


@jax.named_scope("route")
def route(config: Config, policy: Policy, weights: RouterWeights, x: Float[Array, "tokens width"]) -> Routing:
    logits = matmul(widen(x), weights.gate)
    affinity = jax.nn.softmax(logits) if config.moe.softmax else jax.nn.sigmoid(logits)
    scores = Scores(affinity, _keep_best_groups(config, affinity + weights.bias))
    return Routing(*policy(config, scores), scores)


def _keep_best_groups(config: Config, selection: Float[Array, "tokens experts"]) -> Float[Array, "tokens experts"]:
    """Where experts form groups, rule out those outside the groups whose two best scores sum highest."""
    if config.moe.groups <= config.moe.top_groups:
        return selection
    grouped = selection.reshape(len(selection), config.moe.groups, -1)
    _, best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(axis=-1), config.moe.top_groups)
    eligible = (best[:, None, :] == jnp.arange(config.moe.groups)[:, None]).any(axis=-1, keepdims=True)
    return jnp.where(eligible, grouped, -jnp.inf).reshape(selection.shape)
