"""The routing policy of the built-in ablations."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.ops import top_k
from kimi_k3.router import Scores, TopK, weigh


class Origin(NamedTuple):
    """Digests of samples of a checkpoint's weights, which a copy shares. None where the weights were not at hand."""

    backbone: str | None = None
    experts: str | None = None


class MaskModel(NamedTuple):
    """The model that a mask file says it was made for."""

    path: str
    layers: tuple[int, ...]  # that have routed experts
    experts: int
    origin: Origin

    def require_shape(self, config: Config) -> None:
        if (self.layers, self.experts) != (tuple(config.moe_layers), config.moe.experts):
            raise self.refusal(
                f"with {self.experts} experts in each of {len(self.layers)} layers, where this one has "
                f"{config.moe.experts} in each of {len(config.moe_layers)}"
            )

    def refusal(self, difference: str) -> K3Error:
        return K3Error(
            f"The mask {self.path} was made for another model, {difference}. Its numbers would name other experts "
            "here. Make a mask for this model with `kimi-k3 routing`."
        )


@dataclass(frozen=True)
class Ablation:
    """The model's routing with some things changed. With none changed, it is `TopK`."""

    k: int | None = None
    k_by_layers: tuple[tuple[int, int, int], ...] = ()  # first layer, last layer, k; a later range wins
    share: float | None = None  # keep the heaviest experts until they hold this much of the weight
    renormalize: bool = True  # if not, divide by the sum that the model's own choice would have had
    masked: tuple[tuple[int, int], ...] = ()  # layer, expert: never chosen
    random_seed: int | None = None  # choose at random, and weigh by the router's own scores
    kept: tuple[tuple[int, tuple[int, ...]], ...] = ()  # a layer, and the only experts that it may choose
    by_layers: tuple[tuple[int, int, str, Any], ...] = ()  # first layer, last layer, a field above and its value there
    made_for: tuple[MaskModel, ...] = field(default=(), compare=False, repr=False)

    def __call__(self, config: Config, scores: Scores) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        if self.by_layers:
            each = [self._with_fields_of(config, layer) for layer in range(config.layers)]
            distinct = list(dict.fromkeys(each))
            place = jnp.array([distinct.index(own) for own in each])[scores.layer]
            return jax.tree.map(lambda *arrays: jnp.stack(arrays)[place], *(own(config, scores) for own in distinct))
        ks, banned = self.tables(config)
        k, ranking = jnp.asarray(ks)[scores.layer], scores.selection
        if self.random_seed is not None:
            ranking = jax.vmap(self._draw)(scores.affinity)
        ids = top_k(jnp.where(jnp.asarray(banned)[scores.layer], -jnp.inf, ranking), int(ks.max()))
        affinity = jnp.take_along_axis(scores.affinity, ids, axis=-1)
        keep = jnp.broadcast_to(jnp.arange(ids.shape[-1]) < k, ids.shape)
        affinity = jnp.where(keep, affinity, 0)
        if self.share is not None and self.share < 1:
            heavier = jnp.sum(affinity[:, None] * (affinity[:, None] > affinity[..., None]), axis=-1)
            keep &= heavier < self.share * affinity.sum(axis=-1, keepdims=True)
        plain = config.moe.scaling * jnp.where(keep, affinity, 0)
        if self.renormalize:
            return ids, jnp.where(k > 1, weigh(config, scores, ids, keep), plain)  # a lone expert is not renormalised
        own_ids, own_weights = TopK()(config, scores)
        own_affinity = jnp.take_along_axis(scores.affinity, own_ids[:, :1], axis=-1)
        return ids, plain * own_weights[:, :1] / (config.moe.scaling * own_affinity + 1e-30)

    def each_layer(self, config: Config) -> list["TopK | Ablation"]:
        """For each layer, the plainest policy that does what this one does there."""
        policies: list[TopK | Ablation] = []
        for layer, (k, banned) in enumerate(zip(*self.tables(config), strict=True)):
            own = self._with_fields_of(config, layer)
            masked = tuple((layer, int(expert)) for expert in np.flatnonzero(banned[: config.moe.experts_in(layer)]))
            own = Ablation(int(k), (), None if own.share == 1 else own.share, own.renormalize, masked, own.random_seed)
            policies.append(TopK(own.k) if own == Ablation(own.k) else own)
        return policies

    def terms(self, config: Config) -> str:
        """What it does in each layer that has experts, as a text that is the same however it was written."""
        each = self.each_layer(config)
        by_layer = {layer: _terms_in_a_layer(each[layer]) for layer in config.moe_layers}
        if len(distinct := set(by_layer.values())) == 1:
            return distinct.pop()
        return ";".join(f"{layer}:{terms}" for layer, terms in by_layer.items())

    def idle_ranges(self, config: Config) -> list[tuple[int, int]]:
        """Those of its ranges that have no layer with experts."""
        ranges = [own[:2] for own in self.k_by_layers] + [own[:2] for own in self.by_layers]
        return [(first, last) for first, last in ranges if not any(first <= n <= last for n in config.moe_layers)]

    def _with_fields_of(self, config: Config, layer: int) -> "Ablation":
        changes = {name: value for first, last, name, value in self.by_layers if layer in _layers(config, first, last)}
        return replace(self, by_layers=(), **changes)

    def _draw(self, affinity: Float[Array, "experts"]) -> Float[Array, "experts"]:
        """Random scores, seeded by the token's own, so that they do not depend on the batch."""
        bits = jax.lax.bitcast_convert_type(affinity.astype(jnp.float32), jnp.uint32).sum(dtype=jnp.uint32)
        key = jax.random.fold_in(jax.random.key(self.random_seed or 0), bits)
        return jax.random.uniform(key, affinity.shape, jnp.float32)

    def tables(self, config: Config) -> tuple[np.ndarray, np.ndarray]:
        """Each layer's k, and the experts that it may not choose: masked, or not there."""
        for model in self.made_for:
            model.require_shape(config)
        ks = np.full(config.layers, TopK(self.k).count(config), np.int32)
        for first, last, k in self.k_by_layers:
            ks[_layers(config, first, last)] = TopK(k).count(config)
        banned = np.zeros((config.layers, config.moe.experts), bool)
        for layer, expert in (*self.masked, *((layer, expert) for layer, kept in self.kept for expert in kept or [0])):
            if layer not in config.moe_layers or not 0 <= expert < config.moe.experts_in(layer):
                what = f"expert {expert}" if layer in config.moe_layers else "routed experts"
                raise K3Error(f"The mask names {layer}:{expert}, but this model does not have {what} in layer {layer}.")
        for layer in config.moe_layers:
            banned[layer, config.moe.experts_in(layer) :] = True
        for layer, kept in self.kept:
            banned[layer] |= ~np.isin(np.arange(config.moe.experts), kept)
        for layer, expert in self.masked:
            banned[layer, expert] = True
        if (short := np.flatnonzero(config.moe.experts - banned.sum(axis=1) < ks)).size:
            raise K3Error(f"The mask leaves layer {short[0]} fewer than {ks[short[0]]} experts.")
        if self.share is not None and not 0 < self.share <= 1:
            raise K3Error(f"share must be above 0 and at most 1, not {self.share}.")
        return ks, banned


def _terms_in_a_layer(policy: TopK | Ablation) -> str:
    """Stored studies know a policy by this text. So a new term is left out where it has its default."""
    terms = [f"k={policy.k}"]
    if isinstance(policy, TopK):
        return terms[0]
    if policy.share is not None:
        terms.append(f"share={float(policy.share)}")
    if not policy.renormalize:
        terms.append("renormalize=off")
    if policy.masked:
        terms.append("mask=" + "+".join(str(expert) for _, expert in policy.masked))
    if policy.random_seed is not None:
        terms.append(f"random={policy.random_seed}")
    return ",".join(terms)


def _layers(config: Config, first: int, last: int) -> range:
    if not 0 <= first <= last < config.layers:
        raise K3Error(f"Layers {first}-{last} are not a range within 0-{config.layers - 1}.")
    return range(first, last + 1)
