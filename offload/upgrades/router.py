"""The built-in policies as commits 3db6198 and 20bc4ac traced them, since they stored digests of these programs.

They are never run. Leave their operations as they are, and `kimi_k3.router` and `kimi_k3.policies` are free to change.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kimi_k3.config import Config
from kimi_k3.kernels import target
from kimi_k3.policies import Ablation
from kimi_k3.router import Scores, TopK


@dataclass(frozen=True)
class AsReleased:
    policy: TopK | Ablation

    def __call__(self, config: Config, scores: Scores) -> Any:
        if isinstance(self.policy, TopK):
            return _top_k(config, scores, self.policy.count(config))
        if self.policy.by_layers:
            return _by_layers(self.policy, config, scores)
        return _ablation(self.policy, config, scores)


def weigh(config: Config, scores: Scores, ids: Array, keep: Array | bool = True) -> Array:
    weights = jnp.where(keep, jnp.take_along_axis(scores.affinity, ids, axis=-1), 0)
    if config.moe.renormalize and ids.shape[-1] > 1:
        weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
    return config.moe.scaling * weights


def _best(values: Array, k: int) -> Array:
    if target.platform() in target.FULL:
        return jax.lax.top_k(values, k)[1]
    return jnp.argsort(-values, axis=-1, stable=True)[..., :k].astype(jnp.int32)


def _top_k(config: Config, scores: Scores, k: int) -> tuple[Array, Array]:
    ids = _best(scores.selection, k)
    return ids, weigh(config, scores, ids)


def _by_layers(policy: Ablation, config: Config, scores: Scores) -> Any:
    each = []
    for layer in range(config.layers):
        changes = {name: value for first, last, name, value in policy.by_layers if first <= layer <= last}
        each.append(replace(policy, by_layers=(), **changes))
    distinct = list(dict.fromkeys(each))
    place = jnp.array([distinct.index(one) for one in each])[scores.layer]
    routes = [_ablation(one, config, scores) for one in distinct]
    return jax.tree.map(lambda *arrays: jnp.stack(arrays)[place], *routes)


def _ablation(policy: Ablation, config: Config, scores: Scores) -> tuple[Array, Array]:
    def draw(affinity: Array) -> Array:
        bits = jax.lax.bitcast_convert_type(affinity.astype(jnp.float32), jnp.uint32).sum(dtype=jnp.uint32)
        key = jax.random.fold_in(jax.random.key(policy.random_seed or 0), bits)
        return jax.random.uniform(key, affinity.shape, jnp.float32)

    ks, banned = policy.tables(config)
    k = jnp.asarray(ks)[scores.layer]
    ranking = scores.selection if policy.random_seed is None else jax.vmap(draw)(scores.affinity)
    ids = _best(jnp.where(jnp.asarray(banned)[scores.layer], -jnp.inf, ranking), int(ks.max()))
    affinity = jnp.take_along_axis(scores.affinity, ids, axis=-1)
    keep = jnp.broadcast_to(jnp.arange(ids.shape[-1]) < k, ids.shape)
    affinity = jnp.where(keep, affinity, 0)
    if policy.share is not None and policy.share < 1:
        heavier = jnp.sum(affinity[:, None] * (affinity[:, None] > affinity[..., None]), axis=-1)
        keep &= heavier < policy.share * affinity.sum(axis=-1, keepdims=True)
    plain = config.moe.scaling * jnp.where(keep, affinity, 0)
    if policy.renormalize:
        return ids, jnp.where(k > 1, weigh(config, scores, ids, keep), plain)
    model_ids, model_weights = _top_k(config, scores, config.moe.top_k)
    model_affinity = jnp.take_along_axis(scores.affinity, model_ids[:, :1], axis=-1)
    return ids, plain * model_weights[:, :1] / (config.moe.scaling * model_affinity + 1e-30)
