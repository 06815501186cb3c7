"""The router: it scores every expert, and a policy chooses among them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.fixed_shape import AS_THEY_ARE
from kimi_k3.kernels import Matrix, matmul
from kimi_k3.ops import top_k, widen
from kimi_k3.sites import NO_SITES, At, Sites
from kimi_k3.stages import Call, stage

ROUTER_SITES = ("router_affinity", "expert_ids", "expert_weights")
# A layer with fewer experts than another has its router filled up with rows of zeros and with this bias, so that all
# layers have one shape and share their programs. It is finite, and exact in bf16.
ABSENT_BIAS = -(2.0**127)


@register_dataclass
@dataclass(frozen=True)
class RouterWeights:
    gate: Matrix
    bias: Float[Array, "experts"]


@register_dataclass
@dataclass(frozen=True)
class Scores:
    """Where this layer has fewer experts than another, the last places have affinity 0 and selection -inf."""

    affinity: Float[Array, "tokens experts"]  # what a chosen expert is weighted by
    selection: Float[Array, "tokens experts"]  # affinity plus bias: what experts are ranked by
    layer: Int[Array, ""]
    tokens: Int[Array, "tokens"] | None = None  # their ids
    positions: Int[Array, "tokens"] | None = None
    input: Float[Array, "tokens width"] | None = None  # the router's, which is `mlp_in`

    @property
    def by_row(self) -> "Scores":
        """Without the layer, so that each of its arrays has a row for each token."""
        return replace(self, layer=cast(Array, None))


@register_dataclass
@dataclass(frozen=True)
class Routing:
    """What a policy made of one sequence's scores."""

    ids: Int[Array, "tokens k"]  # the best first
    weights: Float[Array, "tokens k"]
    scores: Scores
    states: Any = None  # of a policy that has them: each sequence's, after these tokens


class Routes(NamedTuple):
    """The experts of some rows, on a device or on the host. A place that a row does not use has a weight of 0."""

    ids: Any  # [rows, k]
    weights: Any  # likewise
    logits: Any = None  # [rows, experts], the router's


@register_dataclass
@dataclass(frozen=True)
class Chosen:
    """For a layer whose routes are known already."""

    routes: Routes

    def __call__(self, call: Call, config: Config, weights: RouterWeights, x: Array) -> Routes:
        return self.routes


# From the scores to each token's experts and their weights. An expert with a weight of 0 is not read.
Policy = Callable[[Config, Scores], tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]]


class InOrder(ABC):
    """A policy that takes each sequence's tokens in their order, from a state that it has been given."""

    @abstractmethod
    def run(self, config: Config, scores: Scores) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"], Any]:
        """Also returns the states after these tokens."""

    def __call__(self, config: Config, scores: Scores) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        ids, weights, _ = self.run(config, scores)
        return ids, weights


@dataclass(frozen=True)
class TopK:
    """The k best experts, weighted as the model itself would with that k. None is the config's k."""

    k: int | None = None

    def count(self, config: Config) -> int:
        k = config.moe.top_k if self.k is None else self.k
        if not isinstance(k, Integral) or not 1 <= k <= config.moe.fewest_experts:
            raise K3Error(f"top_k must be from 1 to {most_k(config)}, not {k!r}.")
        return int(k)

    def __call__(self, config: Config, scores: Scores) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        ids = top_k(scores.selection, self.count(config))
        return ids, weigh(config, scores, ids)


def most_k(config: Config) -> str:
    """For a refusal."""
    reason = "the fewest experts in a layer" if config.moe.experts_by_layer else "this model's number of experts"
    return f"{config.moe.fewest_experts}, {reason}"


def count_experts(config: Config, bias: Float[Array, "experts"]) -> Any:
    """Of the layer whose router has this bias. They are the first so many."""
    return jnp.sum(bias != ABSENT_BIAS, dtype=jnp.int32) if config.moe.experts_by_layer else config.moe.experts


def weigh(
    config: Config, scores: Scores, ids: Int[Array, "tokens k"], keep: Bool[Array, "tokens k"] | bool = True
) -> Float[Array, "tokens k"]:
    """The weights that the model gives to these experts, or to those of them that are kept; the rest get 0."""
    weights = jnp.where(keep, jnp.take_along_axis(scores.affinity, ids, axis=-1), 0)
    if config.moe.renormalize and ids.shape[-1] > 1:
        weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
    return config.moe.scaling * weights


def route(
    config: Config,
    policy: Policy,
    weights: RouterWeights,
    x: Float[Array, "tokens width"],
    layer: Int[Array, ""] | int,
    tokens: Int[Array, "tokens"] | None = None,
    positions: Int[Array, "tokens"] | None = None,
) -> Routing:
    """Score every expert for a layer's `mlp_in`, and let the policy choose."""
    if not callable(policy):
        raise K3Error(f"policy must be a function, such as TopK(4), not {policy!r:.60}.")
    at: Any = layer, positions, tokens
    return choose(config, policy, weights.bias, router_logits(weights, x), At(*at), x)


@stage()
@jax.named_scope("route")
def router_logits(weights: RouterWeights, x: Float[Array, "tokens width"]) -> Float[Array, "tokens experts"]:
    return matmul(widen(x), weights.gate)


@stage(sites=ROUTER_SITES, static=["policy"])
@jax.named_scope("route")
def choose(
    config: Config,
    policy: Policy,
    bias: Float[Array, "experts"],
    logits: Float[Array, "tokens experts"],
    at: At,
    x: Float[Array, "tokens width"] | None = None,
    by_token: Callable[..., Any] = AS_THEY_ARE.map,
    sites: Sites = NO_SITES,
) -> Routing:
    """`x` is the router's input, if the policy may read it. `by_token` runs what has sums; see `fixed_shape.py`."""
    experts = count_experts(config, bias)

    def without_absent(values: Float[Array, "tokens experts"]) -> Float[Array, "tokens experts"]:
        return jnp.where(jnp.arange(len(bias)) < experts, values, -jnp.inf) if config.moe.experts_by_layer else values

    logits = without_absent(logits)
    affinity = by_token(jax.nn.softmax, logits) if config.moe.softmax else jax.nn.sigmoid(logits)
    affinity = sites("router_affinity", affinity)
    selection = _keep_best_groups(config, without_absent(affinity + bias))
    layer: Any = np.int32(at.layer) if isinstance(at.layer, int) else jnp.asarray(at.layer, jnp.int32)

    scores = Scores(affinity, selection, layer, at.tokens, at.positions, None if x is None else widen(x))

    def ask(rows: Scores) -> tuple[Array, Array]:
        ids, weights = policy(config, replace(rows, layer=layer))
        return ids, weights

    states = None
    if isinstance(policy, InOrder):
        ids, weights, states = policy.run(config, scores)
    else:
        ids, weights = by_token(ask, scores.by_row)
    if "expert_weights" in sites.hooks.checked:
        has_other_cause = ~jnp.isfinite(affinity).all(axis=1) | ~_are_experts(experts, ids)
        is_sound = jnp.isfinite(weights).all(axis=1) | has_other_cause
        sites.require(is_sound, "A routing policy gave a weight that is NaN or infinite.")
    ids, weights = sites("expert_ids", ids), sites("expert_weights", weights)
    if sites.distrusts("expert_ids"):
        is_sound = _are_experts(experts, ids)
        which = "that layer {layer} does not have" if config.moe.experts_by_layer else f"outside 0 to {experts - 1}"
        sites.require(is_sound, f"A routing policy or an edit chose an expert {which}.")
        weights = jnp.where(is_sound[:, None], weights, jnp.nan)  # under a user's `jit`, nothing can be refused
    return Routing(ids, weights, scores, states)


def _are_experts(experts: Any, ids: Int[Array, "tokens k"]) -> Bool[Array, "tokens"]:
    wide = jnp.asarray(ids, jnp.int32)
    return ((wide >= 0) & (wide < experts)).all(axis=1)


def _keep_best_groups(config: Config, selection: Float[Array, "tokens experts"]) -> Float[Array, "tokens experts"]:
    """Where experts form groups, rule out those outside the groups whose two best scores sum highest."""
    if config.moe.groups <= config.moe.top_groups:
        return selection
    grouped = selection.reshape(len(selection), config.moe.groups, -1)
    best = top_k(jnp.take_along_axis(grouped, top_k(grouped, 2), axis=-1).sum(axis=-1), config.moe.top_groups)
    eligible = (best[:, None, :] == jnp.arange(config.moe.groups)[:, None]).any(axis=-1, keepdims=True)
    return jnp.where(eligible, grouped, -jnp.inf).reshape(selection.shape)
